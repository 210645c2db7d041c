"""Wild cells: the few of a column that lie far beyond all the rest, with nothing to explain them.

The rest start as the middle nine tenths of the column, and take in every cell within their reach,
again and again. A heavy tail is so taken in step by step, and a glitch is left beyond a gap.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices, Mask
from fedmocha.preprocessing.counters import in_one_direction
from fedmocha.preprocessing.reach import LEAST_REACH, reach, sample_of

Witness = Callable[[Indices, Floats], bool]
"""Given some rows and their far cells, whether something else in those rows bears them out."""

_FEWEST_CELLS = 6
_LEAST_GAP = 2.0  # Widths of the middle nine tenths.
_BEYOND_BELIEF = 300.0  # Reaches. No witness bears out a cell this far away.
_PAST_THE_OUTERMOST = 6.0  # Times its distance. However heavy a tail, it reaches no further.
_HEAVIEST_TAIL = 1.2  # The power by which cells grow as they get rarer. Cauchy's is 1.
_FEWEST_FOR_A_CROWD = 5
_FLAG_REACH = 100.0  # Times the least step away from a value that nearly all cells have.
_LARGEST_FLAG = 1e5
_ONWARD = 10.0  # Reaches, by which the last rows of an ordered column may have moved on.
_PAUSE = 0.04  # Of an ordered column's level. For a clock that counts from 1970, about two years.
BLOCK_CELLS = 2**16
_FOLD = 128
NO_ROWS = np.empty(0, np.intp)


def most_wild(cells: Any) -> Any:
    """How many of so many cells may be wild, on each side."""
    return 1 + cells // 20


def wild_rows(
    column: Floats, witness: Witness | None = None, *, leniency: float = 1.0, clock: bool = False
) -> Indices:
    """The rows of a column's wild cells. `leniency` multiplies the reach."""
    ordered = np.sort(column)
    ordered = ordered[: ordered.searchsorted(np.nan)]
    if len(ordered) < _FEWEST_CELLS:
        return NO_ROWS
    floor, ceiling = _thinning_out(ordered, leniency)
    low, high = _unbroken(ordered)
    low, high = max(low, floor), min(high, ceiling)
    if low == ordered[0] and high == ordered[-1]:
        return NO_ROWS
    filled = np.flatnonzero(~np.isnan(column))
    cells = column[filled].astype(np.float64)
    believed = (cells >= low) & (cells <= high)
    while not believed.all():
        mean, below, above = _reach_of(cells[believed])
        distance = np.where(cells > mean, cells - mean, mean - cells)
        reaches = distance / np.where(cells > mean, above, below) / leniency
        taken = ~believed & (reaches <= 1) & (cells >= floor) & (cells <= ceiling)
        if not taken.any():
            near = distance < _PAUSE * abs(mean)
            onward = near if clock else near | (reaches < _ONWARD)
            taken = ~believed & _carry_on(cells, believed, near, onward)
        if witness and not taken.any():
            for side in (cells < mean, cells > mean):
                far = ~believed & side & (reaches < _BEYOND_BELIEF)
                if far.any() and witness(filled[far], cells[far]):
                    taken |= far
        if not taken.any():
            break
        believed |= taken
    return np.asarray(filled[~believed])


def _thinning_out(ordered: Floats, leniency: float) -> tuple[float, float]:
    """The last cell on each side that could be part of a tail. Glitches of many sizes leave no gap,
    but there are more of them far out than even the heaviest tail would have."""
    outer, middle = most_wild(len(ordered)), float(ordered[len(ordered) // 2])
    # A column that mostly has one value has its own spread among its few other cells.
    if outer < _FEWEST_FOR_A_CROWD or 2 * np.count_nonzero(ordered == middle) > len(ordered):
        return float(ordered[0]), float(ordered[-1])
    width, ends = float(ordered[-1 - outer] - ordered[outer]), []
    further_out = np.arange(outer + 1, 0, -1)
    allowance = 2 * leniency * ((outer + 1) / further_out) ** _HEAVIEST_TAIL
    for tail in (ordered[outer::-1], ordered[-1 - outer :]):
        distances = abs(tail.astype(np.float64) - middle)
        crowded = distances > np.maximum(allowance * distances[0], 3 * leniency * width)
        first = np.flatnonzero(crowded & (further_out >= _FEWEST_FOR_A_CROWD))
        ends.append(float(tail[first[0] - 1 if len(first) else -1]))
    return ends[0], ends[1]


def _unbroken(ordered: Floats) -> tuple[float, float]:
    """The ends of the middle nine tenths, with the cells that no gap parts from them."""
    outer = most_wild(len(ordered))
    low, high = float(ordered[outer]), float(ordered[-1 - outer])
    near = _LEAST_GAP * (high - low) if high > low else _flag_reach(ordered, low)
    ends = []
    for tail in (ordered[outer::-1], ordered[-1 - outer :]):
        beyond = abs(tail.astype(np.float64) - tail[0])
        # A cell at less than twice the distance of the one before it is sure to be within reach.
        gaps = np.flatnonzero((beyond[1:] > near) & (beyond[1:] > 2 * beyond[:-1]))
        ends.append(float(tail[gaps[0] if len(gaps) else -1]))
    return ends[0], ends[1]


def _flag_reach(cells: Floats, usual: float) -> float:
    """A column that nearly always has one value has no spread to judge by, as with a rare flag."""
    steps = abs(cells[cells != usual] - usual)
    if len(steps) and steps.min() < steps.max():
        return _FLAG_REACH * max(float(steps.min()), 1.0)
    # One other value is all that there is to go by, and it may be the glitch.
    return _FLAG_REACH * _LARGEST_FLAG * max(abs(usual), 1.0)


def _reach_of(cells: Array) -> tuple[float, float, float]:
    """Their mean, and their reach below it and above it."""
    mean = float(cells.mean())
    sides = np.maximum(np.outer([-1, 1], cells - mean), 0)
    squares = sides * sides
    spread = np.sqrt(squares.sum() / len(cells))
    outermost = sides.max(axis=1)
    reaches = reach(spread, np.vecdot(squares, squares) / len(cells), outermost)
    reaches = np.minimum(reaches, np.maximum(_PAST_THE_OUTERMOST * outermost, LEAST_REACH * spread))
    # The spread of a few cells may be far too small: ten have their reach doubled.
    doubt = 1 + 6 / max(len(cells) - 4, 0.5)
    below, above = np.maximum(reaches * doubt, 1e-60).tolist()
    return mean, below, above


def _carry_on(cells: Array, believed: Mask, near: Mask, onward: Mask) -> Mask:
    """The far cells at the ends of an ordered column that keep its order, as a trend's do, or a
    clock's after a pause."""
    kept, rest = np.zeros(len(cells), bool), cells[believed]
    if in_one_direction(rest):
        first, last = np.flatnonzero(believed)[[0, -1]]
        ahead = (cells > rest.mean()) == (rest[-1] > rest[0])
        kept[:first] = (~ahead & near)[:first]
        kept[last:] = (ahead & onward)[last:]
    return kept


def suspects(numbers: Any) -> list[int]:
    """The columns that may have wild cells. It is quick, and for most tables finds none."""
    if numbers.shape[0] < _FEWEST_CELLS:
        return []
    if not isinstance(numbers, np.ndarray):
        return _sparse_suspects(numbers)
    rows, width = numbers.shape
    sample = sample_of(rows)
    if len(sample) == rows and numbers.size <= BLOCK_CELLS:
        return list(np.flatnonzero(_have_gaps(numbers, None)).tolist())
    extremes = extremes_of(numbers)
    found = [_have_gaps(numbers[sample, span], extremes[:, span]) for span in spans(rows, width)]
    return list(np.flatnonzero(np.concatenate(found)).tolist()) if found else []


def extremes_of(numbers: Floats) -> Floats:
    """Each column's least and greatest cell."""
    rows, width = numbers.shape
    if rows > _FOLD and 0 < width < _FOLD and numbers.flags.c_contiguous:
        # NumPy is slow down a narrow matrix, so many rows are first laid side by side.
        spare = rows % _FOLD
        folded = extremes_of(numbers[spare:].reshape(-1, _FOLD * width))
        numbers = np.vstack([numbers[:spare], folded.reshape(-1, width)])
    return np.array([np.fmin.reduce(numbers), np.fmax.reduce(numbers)])


def spans(rows: int, width: int) -> Iterator[slice]:
    """Runs of columns, of which a sample of the rows is small enough to copy."""
    step = BLOCK_CELLS // len(sample_of(rows))
    return (slice(start, start + step) for start in range(0, width, step))


def _have_gaps(sample: Floats, extremes: Floats | None) -> Mask:
    """Whether each column has a cell far from its middle. `extremes` are its least and greatest
    cell, if the sample may lack them."""
    ordered, count = np.sort(sample, axis=0), len(sample)
    # A sample may have more than its share of the wild cells.
    spare = 1 if extremes is None else 2
    if np.isnan(ordered[-1]).any():
        counts = count - np.isnan(ordered).sum(axis=0)
        outer, last = np.minimum(spare * most_wild(counts), counts // 2), counts - 1
        places = np.array([0 * outer, outer, last - outer, last])
        least, low, high, most = np.take_along_axis(ordered, places, axis=0)
    else:
        trim = spare * most_wild(count)
        least, low, high, most = ordered[0], ordered[trim], ordered[-1 - trim], ordered[-1]
    if extremes is not None:
        least, most = extremes
    gap = np.where(high > low, _LEAST_GAP * (high - low), _FLAG_REACH)
    return np.asarray(np.maximum(most - high, low - least) > gap)


def _sparse_suspects(matrix: Any) -> list[int]:
    """A column that is mostly zero has no wild cell unless one is many times the next in size."""
    rows, width = matrix.shape
    stored = ~np.isnan(matrix.data) & (matrix.data != 0)
    columns, sizes = matrix.indices[stored], abs(matrix.data[stored])
    counts = np.bincount(columns, minlength=width)
    least, most = np.full(width, _LARGEST_FLAG, sizes.dtype), np.zeros(width, sizes.dtype)
    np.minimum.at(least, columns, sizes)
    np.maximum.at(most, columns, sizes)
    found = np.flatnonzero(most > _FLAG_REACH * np.maximum(least, 1))
    common = np.flatnonzero(counts > most_wild(rows))
    by_column, step = matrix[:, common].tocsc(), max(BLOCK_CELLS // rows, 1)
    gaps = [
        common[start + i]
        for start in range(0, len(common), step)
        for i in suspects(by_column[:, start : start + step].toarray())
    ]
    return sorted({*found.tolist(), *map(int, gaps)})
