"""The loops over a device's rows. Importing this compiles them, or loads them from numba's cache.

Trees are as in `models/forest.py`, with a leaf's parent, threshold and column in a row of integers.
A guess is rows × outputs: a quantity, the odds of two classes, or the chances of several.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.models.forest import Bins

_BINS = 64
# With fewer rows the best threshold fits their noise, and one drawn at random does better.
_ROWS_TO_SEARCH = 128
_TINY, _HUGE = 1e-100, 1e100


def _compiled(signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    options: dict[str, Any] = {"cache": True, "nogil": True, "error_model": "numpy"}
    return njit(signature, **options)


@_compiled("void(u1[:, ::1], i4[:, ::1], i8[::1], u1[:, ::1])")
def route(bins: Bins, leaves: Indices, edges: Indices, found: Bins) -> None:
    """Write each row's leaf into `found`, trees × rows of zeros. Trees lie between `edges`."""
    for tree in range(len(found)):
        own = found[tree]
        for leaf in range(edges[tree] + 1, edges[tree + 1]):
            parent, threshold = np.uint8(leaves[leaf, 0]), np.uint8(leaves[leaf, 1])
            cells, place = bins[leaves[leaf, 2]], np.uint8(leaf - edges[tree])
            for i in range(len(own)):
                own[i] = place if (own[i] == parent) & (cells[i] > threshold) else own[i]


@_compiled("void(u1[:, ::1], i8[::1], f8[:, ::1], f8[:, ::1])")
def add(found: Bins, edges: Indices, values: Array, scores: Array) -> None:
    for tree in range(len(found)):
        for k in range(scores.shape[1]):
            for i in range(len(scores)):
                scores[i, k] += values[edges[tree] + found[tree, i], k]


@_compiled("void(u1[::1], f8[:, ::1], f8[::1], f8[:, ::1], b1, f8[:, :, ::1], i8[::1])")
def _total(
    found: Bins,
    target: Array,
    weight: Array,
    guess: Array,
    classes: bool,
    sums: Array,
    counts: Indices,
) -> None:
    single = target.shape[1] == 1
    for i in range(len(found)):
        leaf, own = found[i], weight[i]
        if own == 0:
            continue
        counts[leaf] += 1
        if single:
            chance = guess[i, 0] / (1 + guess[i, 0]) if classes else guess[i, 0]
            sums[leaf, 0, 0] += own * (target[i, 0] - chance)
            sums[leaf, 1, 0] += own * chance * (1 - chance) if classes else own
        else:
            for k in range(target.shape[1]):
                chance = guess[i, k]
                sums[leaf, 0, k] += own * (target[i, k] - chance)
                sums[leaf, 1, k] += own * chance * (1 - chance)


@_compiled("void(u1[::1], f8[:, ::1], f8[:, ::1], b1)")
def _move(found: Bins, steps: Array, guess: Array, classes: bool) -> None:
    """For classes the steps are factors, which spares every row an exponential."""
    if not classes:
        for i in range(len(found)):
            guess[i, 0] += steps[found[i], 0]
    elif guess.shape[1] == 1:
        for i in range(len(found)):
            guess[i, 0] = min(max(guess[i, 0] * steps[found[i], 0], _TINY), _HUGE)
    else:
        for i in range(len(found)):
            total = 0.0
            for k in range(guess.shape[1]):
                guess[i, k] = max(guess[i, k] * steps[found[i], k], _TINY)
                total += guess[i, k]
            factor = 1 / total
            for k in range(guess.shape[1]):
                guess[i, k] *= factor


@_compiled(
    "void(u1[:, ::1], i8[::1], f8[:, ::1], f8[::1], f8[:, ::1], b1, b1[::1], f8, f8, f8, i8, "
    "f8[:, ::1], f8[:, :, ::1], i8[::1])"
)
def boost(
    found: Bins,
    edges: Indices,
    target: Array,
    weight: Array,
    guess: Array,
    classes: bool,
    personal: Mask,
    shrinkage: float,
    rate: float,
    largest: float,
    least: int,
    values: Array,
    sums: Array,
    counts: Indices,
) -> None:
    """Apply trees to `guess` one after another, and turn `values` from the fleet's into the
    device's in the outputs that are `personal`. `sums` (leaves × gradient and curvature × outputs)
    and `counts` come as zeros. A tree's leaves with under `least` rows count as one, and have no
    sums; if together they still have too few, they keep the fleet's values."""
    outputs, any_personal = target.shape[1], False
    for k in range(outputs):
        any_personal |= personal[k]
    for tree in range(len(found)):
        first, end = edges[tree], edges[tree + 1]
        if any_personal:
            _total(found[tree], target, weight, guess, classes, sums[first:end], counts[first:end])
        steps = np.empty((end - first, outputs))
        for k in range(outputs):
            gradient, hessian, rows = 0.0, 0.0, 0
            for leaf in range(first, end):
                if counts[leaf] < least:
                    gradient += sums[leaf, 0, k] - sums[leaf, 1, k] * values[leaf, k]
                    hessian, rows = hessian + sums[leaf, 1, k], rows + counts[leaf]
                    sums[leaf, 0, k] = sums[leaf, 1, k] = 0
            for leaf in range(first, end):
                value = values[leaf, k]
                if personal[k] and counts[leaf] >= least:
                    value += (sums[leaf, 0, k] - sums[leaf, 1, k] * value) / (
                        sums[leaf, 1, k] + shrinkage
                    )
                elif personal[k] and counts[leaf] > 0 and rows >= least:
                    value += gradient / (hessian + shrinkage)
                value = values[leaf, k] = rate * min(max(value, -largest), largest)
                steps[leaf - first, k] = np.exp(value) if classes else value
        _move(found[tree], steps, guess, classes)


@_compiled("Tuple((f8, i8))(u1[::1], u4[::1], f8[:, ::1], f8[::1], i8, f8, f8[:, ::1], i8[::1])")
def _best_split(
    cells: Bins,
    rows: Indices,
    slopes: Array,
    total: Array,
    least: int,
    chance: float,
    histogram: Array,
    counts: Indices,
) -> tuple[float, int]:
    """One column's score and threshold. The last column of `slopes` is the curvature, and the last
    row of `histogram` is for running sums."""
    last = slopes.shape[1] - 1
    counts.fill(0)
    histogram.fill(0)
    if last == 1:
        for j in range(len(rows)):
            cell, gradient, hessian = cells[rows[j]], slopes[rows[j], 0], slopes[rows[j], 1]
            counts[cell] += 1
            histogram[cell, 0] += gradient
            histogram[cell, 1] += hessian
    else:
        for j in range(len(rows)):
            i, cell = rows[j], cells[rows[j]]
            counts[cell] += 1
            for k in range(last + 1):
                histogram[cell, k] += slopes[i, k]
    searches = len(rows) >= _ROWS_TO_SEARCH
    wanted = least if searches else least + int(chance * (len(rows) - 2 * least + 1))
    best, threshold, below, before = 0.0, 0, 0, 0
    for b in range(_BINS):
        if counts[b] == 0:
            continue
        if len(rows) - below < least:
            break
        # A column with few distinct values may have no threshold beyond the one drawn.
        if below >= wanted or (below >= least and len(rows) - below - counts[b] < least):
            low, high = 0.0, 0.0
            for k in range(last):
                low += histogram[_BINS, k] ** 2
                high += (total[k] - histogram[_BINS, k]) ** 2
            hessian = histogram[_BINS, last]
            score = low / (hessian + 1) + high / (total[last] - hessian + 1)
            if score > best:
                best, threshold = score, (before + b - 1) // 2
            if not searches:
                break
        before, below = b, below + counts[b]
        for k in range(last + 1):
            histogram[_BINS, k] += histogram[b, k]
    return best, threshold


@_compiled("i8(u1[:, ::1], u4[::1], i8[::1], f8[:, ::1], i8, f8[:, ::1], i4[:, ::1])")
def grow(
    bins: Bins,
    rows: Indices,
    columns: Indices,
    slopes: Array,
    least: int,
    chances: Array,
    leaves: Indices,
) -> int:
    """Write a tree into all but the first of `leaves`, best split first, and return its size.
    `rows` are reordered. `chances` are uniform, and two for each leaf × `columns`."""
    most, last = len(leaves), slopes.shape[1] - 1
    # For each leaf: where its rows start and end, and its best threshold and column.
    spans, gains = np.empty((most, 4), np.int64), np.empty(most)
    histogram, counts = np.empty((_BINS + 1, last + 1)), np.empty(_BINS + 1, np.int64)
    total, parent = np.empty(last + 1), 0
    spans[0, 0], spans[0, 1] = 0, len(rows)
    for size in range(1, most):
        for side in range(min(size, 2)):
            leaf = size - 1 if side else parent
            own, gains[leaf] = rows[spans[leaf, 0] : spans[leaf, 1]], 0
            if len(own) < 2 * least:
                continue
            whole = 0.0
            for k in range(last + 1):
                total[k] = 0
                for i in own:
                    total[k] += slopes[i, k]
                whole = whole + total[k] ** 2 if k < last else whole / (total[k] + 1)
            for j in range(len(columns)):
                cells, chance = bins[columns[j]], chances[2 * size + side - 2, j]
                score, cut = _best_split(
                    cells, own, slopes, total, least, chance, histogram, counts
                )
                if score - whole > gains[leaf]:
                    gains[leaf], spans[leaf, 2], spans[leaf, 3] = score - whole, cut, columns[j]
        for leaf in range(size):
            parent = leaf if gains[leaf] > gains[parent] else parent
        if gains[parent] <= 0:
            return size
        cells, low, high = bins[spans[parent, 3]], spans[parent, 0], spans[parent, 1]
        while low < high:
            if cells[rows[low]] > spans[parent, 2]:
                high -= 1
                rows[low], rows[high] = rows[high], rows[low]
            else:
                low += 1
        spans[size, 0], spans[size, 1], spans[parent, 1] = low, spans[parent, 1], low
        leaves[size, 0], leaves[size, 1] = parent, spans[parent, 2]
        leaves[size, 2] = spans[parent, 3]
    return most
