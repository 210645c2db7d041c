"""Whether cells are numbers or words. Every route asks here, from a CSV file to a dict."""

import math
from collections.abc import Collection, Iterable
from contextlib import suppress

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.limits import MAX_NUMBERED_CLASSES
from fedmocha.core.words import GAPS, TRUTH, key
from fedmocha.data.table import Declaration, Text
from fedmocha.preprocessing.kinds.dates import declared_seconds
from fedmocha.tables.numbers import Number, parse_number

TYPED_GAPS = frozenset({"--", "unk"})
"""Typed into a file for an empty cell, besides what programs write."""

_LONG_CODE = 5  # Digits.
_CLOSE = 2  # The usual step from one value to the next.


def number_in(cell: str, mark: str = ".") -> float | None:
    """A cell's value among numbers: NaN for a mark of absence, and None for any other word."""
    # Python reads 1_2 as twelve.
    if "_" not in cell and (mark == "." or "." not in cell or isinstance(cell, Number)):
        with suppress(ValueError):
            return float(cell.replace(mark, "."))
    if (word := key(cell)) in GAPS or word in TYPED_GAPS:
        return math.nan
    truth = TRUTH.get(cell.strip().casefold())
    return parse_number(cell, mark) if truth is None else float(truth)


def number_or_empty(cell: str, said: Declaration, mark: str = ".") -> float:
    """A cell under a lenient declaration: a number, a time in seconds, or NaN for anything else."""
    if said.missing and key(cell) in map(key, said.missing):
        return math.nan
    value = None if said.format else number_in(cell, mark)
    if value is None and said.kind == "time":
        return declared_seconds(" ".join(cell.split()), said)
    return math.nan if value is None else value


def lenient_numbers(column: Text, said: Declaration) -> Array:
    return np.array([*(number_or_empty(c, said) for c in column.levels), np.nan])[column.codes]


def numbers_of(column: Text) -> Array:
    """The column as numbers, with NaN for each word."""
    return np.array([*map(number_in, column.levels), None], np.float64)[column.codes]


def are_truths(words: Iterable[str]) -> bool:
    """Whether they say true or false, and nothing else but 1, 0 or that a cell is empty."""
    found = False
    for word in words:
        if key(word) not in TRUTH.values() and key(word) not in GAPS:
            return False
        found = found or word.strip().casefold() in TRUTH
    return found


def are_written_numbers(words: Collection[str]) -> bool:
    """Whether cells that are stored as text hold measurements. Whole numbers are taken for codes,
    unless a mark of absence among many of them explains why they are text."""
    if not all(number_in(word) is not None for word in words):
        return False
    filled = [word for word in words if not math.isnan(number_in(word) or 0)]
    if any("." in word or ":" in word for word in filled):
        return True
    return MAX_NUMBERED_CLASSES < len(filled) < len(words) and not any(map(is_padded, filled))


def is_padded(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == "0" and cell.isdigit()


def are_codes(values: Array, width: int) -> bool:
    """Whether numbers that are zero-padded to `width` digits are codes. A logger may pad its
    readings too, but those take many values, which lie close together or seldom recur."""
    distinct = np.unique(values)
    if (distinct < 0).any() or not all(each.is_integer() for each in distinct.tolist()):
        return False
    long, recurring = width >= _LONG_CODE, 2 * len(distinct) <= len(values)
    if len(distinct) <= MAX_NUMBERED_CLASSES:
        return long or recurring
    return long and recurring and bool(np.median(np.diff(distinct)) > _CLOSE)


def as_codes(column: Text, width: int) -> Text:
    return Text(tuple(c.zfill(width) if c.isdigit() else c for c in column.levels), column.codes)
