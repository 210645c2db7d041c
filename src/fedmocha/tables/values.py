"""What a cell's text means: nothing, a word, or a column's name."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_TEXT_LENGTH
from fedmocha.core.words import is_number, key, quote, tidy
from fedmocha.data.stamps import stamp_pattern
from fedmocha.data.table import Text
from fedmocha.preprocessing.kinds.moments import looks_like_date

_EMPTY = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "?"})
_FORMULA = re.compile(r"'*[=+\-@].")
UNCOMPUTED = "=?"
"""Stands for a workbook's formula that has no stored value."""

Spelling = Callable[[str], str]


def is_empty(cell: str) -> bool:
    return cell.strip().casefold() in _EMPTY


def is_blank(cell: str) -> bool:
    return not cell.strip()


def guard(text: str) -> str:
    """Text as a CSV cell that neither a spreadsheet nor a terminal will act on."""
    if not text.isprintable():
        text = "".join(c if c >= "\xa0" or c.isprintable() else "\ufffd" for c in text)
    return f"'{text}" if _FORMULA.match(text) and not is_number(text) else text


def unguard(cell: str) -> str:
    text = tidy(cell)
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def exact_key(cell: str) -> str:
    """The cell's `key`, except that a fraction keeps every digit: it may yet be read as one."""
    return repr(float(cell)) if "." in cell and is_number(cell) and float(cell) % 1 else key(cell)


def as_text(
    cells: Sequence[str],
    spelling: Spelling = unguard,
    same: Spelling = exact_key,
    empty: Callable[[str], bool] = is_empty,
) -> Text:
    levels = [cell for cell in dict.fromkeys(cells) if not empty(cell)]
    codes = {level: i for i, level in enumerate(levels)}
    column = np.fromiter((codes.get(cell, -1) for cell in cells), np.int32, len(cells))
    return merge_spellings(Text(tuple(levels), column), spelling, same)


def clock_pattern(cells: Sequence[str]) -> bytes:
    """That of the first cell, if it is a date with a time of day and needs no tidying."""
    first = next(filter(None, cells), "")
    pattern = stamp_pattern(first)
    return pattern if pattern and unguard(first) == first and looks_like_date(first) else b""


def as_names(cells: Sequence[str]) -> Text:
    """Names are not words or numbers: `aB3` is not `Ab3`, and 007 is not 7."""
    return as_text(cells, as_name, str, is_blank)


def as_name(cell: str) -> str:
    """A spreadsheet may write 7 as 7.0."""
    return re.sub(r"^([0-9]+)\.0+$", r"\1", tidy(cell))


def numbers_as_text(values: Any) -> Text:
    """Numbers as names, which lose no digit. NaN is an empty cell."""
    distinct, codes = np.unique(values, return_inverse=True)
    spelled = [str(int(each) if each.is_integer() else each) for each in distinct]
    return as_text(spelled, str, str)[codes]


def merge_spellings(column: Text, spelling: Spelling = unguard, same: Spelling = exact_key) -> Text:
    """Make one level of those that are the `same`, spelled as most of its rows spell it."""
    counts = np.bincount(column.codes + 1, minlength=len(column.levels) + 1)[1:]
    merged: dict[str, tuple[int, str]] = {}
    codes = np.full(len(column.levels) + 1, -1, np.int32)  # The last is for empty cells.
    for old in np.argsort(-counts, kind="stable").tolist():
        level = spelling(column.levels[old])
        codes[old] = merged.setdefault(same(level), (len(merged), level))[0]
    return Text(tuple(level for _, level in merged.values()), codes[column.codes])


def check_names(names: Sequence[str], source: str) -> None:
    prefix = f"{source}: " if source else ""
    seen = set()
    for name in names:
        if len(name) > MAX_TEXT_LENGTH:
            raise InputError(
                f"{prefix}the name {quote(name)} is longer than {MAX_TEXT_LENGTH:,} characters"
            )
        if key(name) in seen:
            raise InputError(f"{prefix}two columns are called {quote(name)}: rename one")
        seen.add(key(name))
