"""What a cell's text means: nothing, a word, or a column's name."""

from collections.abc import Sequence

import numpy as np

from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_TEXT_LENGTH
from fedmocha.core.table import Text
from fedmocha.core.words import key, quote, tidy

_EMPTY = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "?"})


def is_empty(cell: str) -> bool:
    return cell.strip().casefold() in _EMPTY


def as_text(cells: Sequence[str]) -> Text:
    """Words that differ only in letter case or spacing are one level, in its first spelling."""
    levels: list[str] = []
    by_key: dict[str, int] = {}
    codes = dict.fromkeys(cells, -1)
    for cell in codes:
        if not is_empty(cell):
            codes[cell] = by_key.setdefault(key(cell), len(levels))
            if codes[cell] == len(levels):
                levels.append(tidy(cell))
    return Text(tuple(levels), np.fromiter(map(codes.__getitem__, cells), np.int32, len(cells)))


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
