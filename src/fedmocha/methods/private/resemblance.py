"""Whether rows that a private device does not recognise may be old ones after all.

Different people can have equal cells, so each test asks for more than chance would give.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedmocha.core.arrays import Indices, Mask, Singles
from fedmocha.data.row_hashes import RowHashes, cell_hashes, pairing

_MOST_DECIMALS = 6
_RUN_LENGTHS = (8, 64)
_SPARE_BITS = 20  # A run is no accident if chance would give one in a million tables.


def look_alikes(missing: Singles, candidates: Singles) -> Indices:
    """For each missing row, a candidate of its own that differs in few cells but for rounding, or
    -1. Few is a quarter, or one or two if they are under half."""
    found, width = np.full(len(missing), -1), missing.shape[1]
    allowed = max(width // 4, min(2, (width - 1) // 2))
    rounding, taken = _rounding(candidates), np.zeros(len(candidates), bool)
    for i, (row, own_rounding) in enumerate(zip(missing, _rounding(missing), strict=True)):
        same = abs(candidates - row) <= np.maximum(rounding, own_rounding)
        same |= np.isnan(candidates) & np.isnan(row)
        differences = np.where(taken, width, width - same.sum(axis=1))
        if differences.min(initial=width) <= allowed:
            found[i] = differences.argmin()
            taken[found[i]] = True
    return found


def repeats(old: Singles, rows: Singles) -> Mask:
    """The rows that repeat old ones, to any number of decimals, as an overlapping export does."""
    found = np.zeros(len(rows), bool)
    if len(old) and len(rows):
        for decimals in range(_MOST_DECIMALS + 1):
            earlier, later = (cell_hashes(_rounded(each, decimals)) for each in (old, rows))
            found |= _too_many_copies(earlier, later)
        found |= _in_runs(cell_hashes(old), cell_hashes(rows))
    return found


def _too_many_copies(old: RowHashes, rows: RowHashes) -> Mask:
    """A new row equals an old one about as often as the old ones equal each other."""
    alone = np.count_nonzero(np.unique(old, return_counts=True)[1] == 1)
    expected = len(rows) * (1 - alone / (len(old) + 1))
    copies = pairing(old, rows) >= 0
    return copies & (int(copies.sum()) > 2 * expected + 4 * math.sqrt(expected + 1))


def _in_runs(old: RowHashes, rows: RowHashes) -> Mask:
    """Where rows take few values, a repeat shows only as many of them in the same order."""
    _, kinds, counts = np.unique(np.append(old, rows), return_inverse=True, return_counts=True)
    bits = -np.log2(counts / len(kinds))[kinds[len(old) :]]
    found = np.zeros(len(rows), bool)
    for length in _RUN_LENGTHS:
        if length <= min(len(old), len(rows)):
            salts = cell_hashes(np.arange(length)[:, None]) | np.uint64(1)
            earlier, later = (sliding_window_view(each, length) @ salts for each in (old, rows))
            # Neighbours are often alike, so a row tells nothing that the one before it has told.
            telling = bits * np.append(True, rows[1:] != rows[:-1])
            enough = math.log2(len(old) * len(rows)) + _SPARE_BITS
            runs = np.isin(later, earlier) & (sliding_window_view(telling, length).sum(1) > enough)
            found |= np.convolve(runs, np.ones(length)) > 0
    return found


def _rounded(cells: Singles, decimals: int) -> Singles:
    return cells.astype(np.float64).round(decimals).astype(np.float32)


def _rounding(cells: Singles) -> Singles:
    """Half of each cell's last decimal place."""
    half = np.zeros_like(cells)
    for decimals in range(_MOST_DECIMALS, -1, -1):
        half[_rounded(cells, decimals) == cells] = 0.5001 * 10.0**-decimals
    return half
