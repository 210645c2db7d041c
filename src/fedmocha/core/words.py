"""When two spellings are the same column, level or class, and how to list them in a message."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_INVISIBLE = dict.fromkeys(map(ord, "\0\u200b\ufeff"))
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_LONGEST_QUOTE = 40

GAPS = frozenset(
    {"none", "unknown", "unavailable", "undefined", "missing", "n.a.", "-", "–", "—", "---", "."}
)
"""Fair words in a text column, and marks for an empty cell among numbers or dates."""
TRUTH = {"false": "0", "true": "1"}


def tidy(text: str) -> str:
    """One spelling for text that looks the same: composed accents and single spaces."""
    if not text.isascii() or "\0" in text:
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    return " ".join(text.split())


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip()) is not None


def spell(number: float) -> str:
    """A number as a label. Fractions get single precision, which every source can hold."""
    if not number.is_integer():
        number = float(str(np.float32(number)))
    return str(int(number)) if number.is_integer() else repr(number)


@lru_cache(maxsize=4096)
def key(text: str) -> str:
    """Equal for `Walk`, `walk` and `walk.`, and for `1`, `01`, `1.0` and `True`."""
    text = tidy(text)
    text = (text if text.isascii() else text.translate(_FULL_WIDTH)).casefold()
    if is_number(text):
        return spell(float(text))
    text = text.removesuffix(".") if text[-3:-1].isalpha() else text
    return TRUTH.get(text, text)


def name_parts(name: str) -> str:
    """A column's name as plain words: `PatientID` and `patient_id` are both `patient id`."""
    return " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def in_order(words: Iterable[str]) -> tuple[str, ...]:
    """Each word once, in its commonest spelling: numbers by value, then the others by letter."""
    first: dict[str, str] = {}
    for word, _ in Counter(words).most_common():
        first.setdefault(key(word), word)
    if not all(map(is_number, first)):  # Among other words, `true` is a word too.
        first = {w.casefold() if w.casefold() in TRUTH else k: w for k, w in first.items()}
    numbers = sorted(filter(is_number, first), key=float)
    others = sorted(each for each in first if not is_number(each))
    return tuple(first[each] for each in numbers + others)


def natural(name: str) -> tuple[list[str | tuple[int, str]], str]:
    """A sort key under which `phone2` comes before `phone10`."""
    parts = re.split(r"0*([0-9]+)", name.casefold())
    return [(len(part), part) if i % 2 else part for i, part in enumerate(parts)], name


def quote(text: str) -> str:
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "…")


def listing(words: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(map(quote, words[:most]))
    return shown if len(words) <= most else f"{shown} and {len(words) - most} more"
