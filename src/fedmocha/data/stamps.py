"""A clock's cells in one array. A year of minutes would take four times as much as strings, and
seconds to go through one by one."""

import string
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

Cells = NDArray[Any]
"""Bytes that are all of one pattern, or `datetime64`. An empty cell has no bytes, or is NaT."""

FEWEST_STAMPS = 1_000
"""Fewer are held as any other words are."""

_BLOCK = 256
_PATTERN = bytes.maketrans(
    (string.digits + string.ascii_lowercase + string.ascii_uppercase).encode(),
    b"0" * 10 + b"a" * 26 + b"A" * 26,
)


def stamp_pattern(cell: str) -> bytes:
    """Its digits and letters, each as the first of its kind: `0000-00-00A00:00`. Empty unless it
    has a time of day."""
    pattern = cell.encode().translate(_PATTERN) if cell.isascii() else b""
    return pattern if b"0:00" in pattern else b""


def packed(cells: Sequence[str], pattern: bytes) -> Cells | None:
    """None unless each cell is empty or has the pattern."""
    if isinstance(cells, Stamps):
        fits = stamp_pattern(cells[0]) == pattern
        return cells.cells.astype(f"S{len(pattern)}", copy=False) if fits else None
    joined = "".join(cells)
    if not (joined.isascii() and set(map(len, cells)) <= {0, len(pattern)}):
        return None
    fits = joined.encode().translate(_PATTERN) == pattern * (len(joined) // len(pattern))
    return np.array(cells, f"S{len(pattern)}") if fits else None


class Stamps(Sequence[str]):
    """The levels of a `Text`, each spelled only when it is asked for."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells

    def moments(self) -> Cells:
        """As `datetime64[us]`. Raises ValueError unless they are in ISO 8601."""
        if self.cells.dtype.kind == "M":
            return self.cells
        # NumPy's cast from bytes ends the whole process over a cell such as February 31.
        return np.fromiter(self, "datetime64[us]", len(self))

    def __len__(self) -> int:
        return len(self.cells)

    @overload
    def __getitem__(self, which: int) -> str: ...
    @overload
    def __getitem__(self, which: slice) -> tuple[str, ...]: ...
    def __getitem__(self, which: int | slice) -> str | tuple[str, ...]:
        if isinstance(which, slice):
            return tuple(self.cells[which].astype(np.str_).tolist())
        return str(self.cells[[which]].astype(np.str_)[0])

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _BLOCK):
            yield from self[start : start + _BLOCK]

    def __repr__(self) -> str:
        """As a tuple's, since stored rows are known by a hash of it."""
        blocks = (self[start : start + _BLOCK] for start in range(0, len(self), _BLOCK))
        return f"({', '.join(', '.join(map(repr, block)) for block in blocks)})"


def distinct(cells: Cells) -> tuple[Sequence[str], NDArray[Any]]:
    """The levels, the commonest first and then as they came, and each cell's code."""
    filled = ~np.isnat(cells) if cells.dtype.kind == "M" else cells != b""
    levels, codes = cells if filled.all() else cells[filled], np.full(len(cells), -1, np.int32)
    codes[filled] = np.arange(len(levels), dtype=np.int32)
    if not (levels[1:] > levels[:-1]).all():
        _, firsts, which, counts = np.unique(
            levels, return_index=True, return_inverse=True, return_counts=True
        )
        order = np.lexsort((firsts, -counts))
        levels, codes[filled] = levels[firsts[order]], order.argsort()[which]
    return levels_of(levels), codes


def levels_of(cells: Cells) -> Sequence[str]:
    return Stamps(cells) if len(cells) >= FEWEST_STAMPS else Stamps(cells)[:]


def held(levels: Sequence[str]) -> Sequence[str]:
    """Levels that are distinct and tidy already, in whichever form suits them."""
    pattern = len(levels) >= FEWEST_STAMPS and stamp_pattern(levels[0])
    cells = packed(levels, pattern) if pattern else None
    return tuple(levels) if cells is None else Stamps(cells)
