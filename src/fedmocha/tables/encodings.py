"""Which encoding a text file is in. UTF-8 needs no telling, and chardet tells the others."""

import codecs
import logging
import re
from functools import lru_cache

from fedmocha.core.words import quote

log = logging.getLogger(__name__)

ASK_ENCODING = 'save it as "CSV UTF-8", or start `columns=` with a line such as `encoding = "gbk"`'

_WESTERN = "cp1252"
_WORD = re.compile(rb"[\x40-\xff]+")  # The second byte of an Asian character may be a letter's.
_LEAST_CONFIDENCE = 0.02  # A few words give little. Below this, chardet's answers are arbitrary.
_RUN = re.compile(rb"[\x80-\x9f\xa1-\xff]{2}")


def is_wide(start: bytes) -> bool:
    """Whether a file that starts so takes two or four bytes for a plain letter."""
    return start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in start[:2]


def encoding_of(sample: bytes, named: str, source: str) -> str | None:
    """The encoding of these lines, which start at the first non-ASCII one. None if unclear."""
    if is_wide(sample):
        return named if named.startswith(("utf-16", "utf-32")) else _detected(sample)[0]
    # A table's numbers and repeats would drown the little text that it has.
    words = [word for word in dict.fromkeys(_WORD.findall(sample)) if not word.isascii()]
    valid = sum(word.decode(errors="ignore").encode() == word for word in words)
    if valid < len(words) and named:
        return named
    if 2 * valid >= len(words):  # If it is damaged, its bad bytes are found when they are reached.
        return "utf-8-sig"
    return None if b"\0" in sample else _legacy(b" ".join(words), source)


@lru_cache(maxsize=4)
def _legacy(words: bytes, source: str) -> str | None:
    found, confidence = _detected(words)
    if found and words.decode(found, "replace") == words.decode(_WESTERN, "replace"):
        found = _WESTERN
    elif confidence < _LEAST_CONFIDENCE:
        # A lone accent or sign, as in µg/m³, is no language's, and most often Windows-1252.
        found = None if _RUN.search(words) else _WESTERN
    if found:
        _report(source, found, words.partition(b" ")[0].decode(found, "replace"))
    return found


@lru_cache(maxsize=64)  # A growing file is looked at again and again, and named once.
def _report(source: str, encoding: str, word: str) -> None:
    """A few words can be sound text in several encodings, and only their reader can tell."""
    log.warning(
        "%s is read as %s, which gives %s; if that is wrong, %s",
        source,
        encoding,
        quote(word),
        ASK_ENCODING,
    )


def _detected(sample: bytes) -> tuple[str | None, float]:
    import chardet

    found = chardet.detect(
        sample,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        no_match_encoding=None,
    )
    return found["encoding"], found["confidence"]
