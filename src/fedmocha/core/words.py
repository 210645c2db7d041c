"""When two spellings are the same column, level or class, and how to list them in a message."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_LONGEST_QUOTE = 40


def tidy(text: str) -> str:
    """One spelling for text that looks the same: composed accents and single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip()) is not None


def spell(number: float) -> str:
    """A number as a label. Fractions get single precision, which every source can hold."""
    return str(int(number)) if number.is_integer() else str(np.float32(number))


@lru_cache(maxsize=4096)
def key(text: str) -> str:
    """Equal for `Walk` and `walk`, and for `1` and `1.0`."""
    return spell(float(text)) if is_number(text) else tidy(text).casefold()


def in_order(words: Iterable[str]) -> tuple[str, ...]:
    """Each word once, in its first spelling: numbers by value, then the others by letter."""
    first: dict[str, str] = {}
    for word in words:
        first.setdefault(key(word), word)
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
