"""A device's coarse range for each column, within which later cells are believed."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Floats, Singles
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.data.table import Declaration
from fedmocha.preprocessing.reach import reach, sample_of
from fedmocha.preprocessing.wild import BLOCK_CELLS, extremes_of, spans
from fedmocha.protocol.outline import UNBOUNDED

OPEN_RANGE = np.array([[-UNBOUNDED], [UNBOUNDED]], np.float32)
_SIDES = np.array([[-1.0], [1.0]])
_TREND_REACH = 32.0  # Times the usual, in the direction that a column is going in.
_RARE_FLAG = 64.0  # The range of any, so that it tells nothing of its few cells.
ROUNDING = 2e-7  # A spread that is this small beside its mean is that of a constant column.


def ranges_of(numbers: Any, targets: Array, times: Array | None) -> Singles:
    """The low ends and the high ends, for each column of `numbers` and then of `targets`. Both are
    0 where it does not vary, or has under five cells other than 0 and is no flag.
    `times` put the rows in order, if the file's order is not theirs."""
    rows, width = numbers.shape
    sample = sample_of(rows)
    when = _in_file_order(len(sample)) if times is None else _standardised(times[sample])
    if not isinstance(numbers, np.ndarray):
        parts = [_sparse_ranges(numbers)]
    elif len(sample) == rows and rows * width <= BLOCK_CELLS:
        return _ranges(np.concatenate([numbers, targets], axis=1), when, None)
    else:
        extremes = extremes_of(numbers)
        parts = [_ranges(numbers[sample, at], when, extremes[:, at]) for at in spans(rows, width)]
    return np.hstack([*parts, _ranges(targets[sample], when, extremes_of(targets))])


def declared_range(said: Declaration) -> tuple[float, float] | None:
    """A column that the user calls a number, and gives no range, is believed whatever it holds."""
    return said.range or ((-UNBOUNDED, UNBOUNDED) if said.kind == "number" else None)


def widest(pieces: Sequence[Mapping[str, tuple[float, float]]]) -> dict[str, tuple[float, float]]:
    """Each column's range over all the pieces of a stream."""
    ranges: dict[str, tuple[float, float]] = {}
    for name, (low, high) in (each for piece in pieces for each in piece.items()):
        if low < high:
            before = ranges.get(name, (low, high))
            ranges[name] = min(low, before[0]), max(high, before[1])
    return ranges


def in_singles(ranges: Array) -> Singles:
    """Low ends and high ends, none of them rounded inwards."""
    singles = ranges.clip(-UNBOUNDED, UNBOUNDED).astype(np.float32)
    inward = ((singles - ranges) * _SIDES < 0) & (abs(singles) < UNBOUNDED)
    outward = np.nextafter(singles, (_SIDES * np.inf).astype(np.float32))
    return np.where(inward, outward, singles)


def coarse(centres: Floats, reaches: Array) -> Singles:
    """So far below and above each centre, rounded outwards by up to a half."""
    grain = np.ldexp(0.25, np.frexp(reaches)[1])
    outwards = np.minimum(np.ceil((_SIDES * centres + reaches) / grain) * grain, UNBOUNDED)
    return np.where(reaches > 0, _SIDES * outwards + 0.0, 0.0).astype(np.float32)


@lru_cache(maxsize=64)
def _in_file_order(rows: int) -> Array:
    return _standardised(np.arange(rows))


def _standardised(values: Any) -> Array:
    """With a length of 1, and 0 for an empty cell."""
    values = values - np.fmin.reduce(values)
    filled = values == values
    deviations = np.where(filled, values - values[filled].sum() / max(filled.sum(), 1), 0.0)
    return np.asarray(deviations / (np.sqrt(deviations @ deviations) or 1.0))


def _ranges(sample: Floats, when: Array, extremes: Floats | None) -> Singles:
    """`extremes` are each column's least and greatest cell, if the sample may lack them."""
    rows = len(sample)
    cells = sample if extremes is None else np.concatenate([sample, extremes])
    counts: Any = len(cells)
    means = cells.sum(axis=0, dtype=np.float64) / counts
    if math.isnan(means.sum()):
        counts = np.maximum((~np.isnan(cells)).sum(axis=0), 1)
        means = np.nansum(cells, axis=0, dtype=np.float64) / counts
        cells = np.where(np.isnan(cells), means, cells)
    deviations = cells - means
    sides = np.maximum(_SIDES[:, None] * deviations, 0)
    squares = sides * sides
    total = squares.sum(axis=(0, 1))
    spreads = np.sqrt(total / counts)
    reaches = reach(spreads, np.einsum("sij,sij->sj", squares, squares) / counts, sides.max(axis=1))
    onward = _SIDES * (when @ deviations[:rows]) > _least_trend(rows) * np.sqrt(total)
    np.multiply(reaches, _TREND_REACH, out=reaches, where=onward)
    enough = (abs(sample) > 0).sum(axis=0) >= FEWEST_ROWS
    varies = spreads > ROUNDING * abs(means)
    ranges = coarse(means, reaches * (enough & varies))
    if (rare := varies & ~enough).any():
        ranges[:, rare & (abs(cells).max(axis=0) <= 1)] = _SIDES * _RARE_FLAG
    return ranges


def _sparse_ranges(matrix: Any) -> Singles:
    rows, width = matrix.shape
    filled = ~np.isnan(matrix.data)
    columns, cells = matrix.indices[filled], matrix.data[filled].astype(np.float64)
    counts = np.maximum(rows - np.bincount(matrix.indices[~filled], minlength=width), 1)
    means = np.bincount(columns, cells, width) / counts
    zeros = counts - np.bincount(columns, minlength=width)
    deviations = cells - means[columns]
    spreads = np.sqrt((np.bincount(columns, deviations**2, width) + zeros * means**2) / counts)
    reaches = np.empty((2, width))
    for side, sign in enumerate((-1, 1)):
        own, of_zeros = np.maximum(sign * deviations, 0), np.maximum(-sign * means, 0) * (zeros > 0)
        fourth_powers = (np.bincount(columns, own**4, width) + zeros * of_zeros**4) / counts
        outermost = of_zeros.copy()
        np.maximum.at(outermost, columns, own)
        reaches[side] = reach(spreads, fourth_powers, outermost)
    when = np.repeat(_standardised(np.arange(rows)), np.diff(matrix.indptr))[filled]
    drift = np.bincount(columns, cells * when, width)
    reaches[_SIDES * drift > _least_trend(rows) * spreads * counts**0.5] *= _TREND_REACH
    enough = np.bincount(columns[cells != 0], minlength=width) >= FEWEST_ROWS
    return coarse(means, reaches * (enough & (spreads > ROUNDING * abs(means))))


def _least_trend(rows: int) -> float:
    """The correlation with time that makes a trend, and that chance would not give so few rows."""
    return min(max(5 / math.sqrt(rows), 0.7), 0.95) if rows >= 10 else 2.0
