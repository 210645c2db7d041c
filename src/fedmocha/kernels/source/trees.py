"""What boosting calls: the loops over a device's rows.

Trees are as in `models/forest.py`.
A guess is rows × outputs: a quantity, the odds of two classes, or the chances of several.
"""

import cython
import numpy as np
from cython import (
    bint,
    cast,
    cfunc,
    declare,
    double,
    exceptval,
    nogil,
    p_double,
    p_int,
    p_longlong,
    p_uchar,
    pointer,
    struct,
    uchar,
    void,
)
from cython.cimports.libc.math import exp

from fedmocha.kernels.source.arrays import Index, doubles, int32s, int64s, octets, written_doubles

_BINS = declare(Index, 64)
# With fewer rows the best threshold fits their noise, and one drawn at random does better.
_ROWS_TO_SEARCH = declare(Index, 128)
_OUTSIDE = declare(Index, 255)
_LEAST_GUESS = declare(double, 1e-100)
_GREATEST_GUESS = declare(double, 1e100)

Leaf = struct(parent=cython.int, threshold=cython.int, column=cython.int)
Guesses = struct(
    count=Index, outputs=Index, classes=bint, target=p_double, weight=p_double, guess=p_double
)
# The rows that a tree is grown on.
Sample = struct(
    outputs=Index,
    slopes=p_double,  # Each row's gradient for each output, and then its curvature.
    least=Index,  # Rows of a leaf.
    total=p_double,  # Of the slopes in the leaf at hand.
    histogram=p_double,  # Of the slopes in each bin, and last their running sums.
    counts=p_longlong,
    leaf_of=p_uchar,  # Each row's, and `_OUTSIDE` for one that is not in the sample.
)


def route(
    bins: object, parents: object, thresholds: object, columns: object, edges: object, found: object
) -> None:
    """Write each row's leaf into `found`, trees × rows of zeros. Trees lie between `edges`."""
    trees, starts, table, places = len(found), int64s(edges), octets(bins), octets(found)
    parent_of, threshold_of, column_of = octets(parents), octets(thresholds), int32s(columns)
    count: Index = found.shape[1]
    with nogil:
        for tree in range(trees):
            own = places + tree * count
            for leaf in range(starts[tree] + 1, starts[tree + 1]):
                parent, threshold = parent_of[leaf], threshold_of[leaf]
                cells, place = table + column_of[leaf] * count, cast(uchar, leaf - starts[tree])
                for i in range(count):
                    here = own[i]
                    own[i] = place if (here == parent) & (cells[i] > threshold) else here


def add_trees(found: object, edges: object, values: object, scores: object) -> None:
    trees, count = len(found), len(scores)
    places, starts, worth, sums = (
        octets(found),
        int64s(edges),
        doubles(values),
        written_doubles(scores),
    )
    outputs: Index = scores.shape[1]
    with nogil:
        for tree in range(trees):
            own, leaves = places + tree * count, worth + starts[tree] * outputs
            for k in range(outputs):
                for i in range(count):
                    sums[i * outputs + k] += leaves[own[i] * outputs + k]


@cfunc
@nogil
@exceptval(check=False)
def _sum_leaves(found: p_uchar, rows: Guesses, sums: p_double, counts: p_longlong) -> void:
    outputs, target, guess, weight = rows.outputs, rows.target, rows.guess, rows.weight
    if outputs == 1:
        for i in range(rows.count):
            leaf: Index = found[i]
            chance = guess[i] / (1 + guess[i]) if rows.classes else guess[i]
            gradient = weight[i] * (target[i] - chance)
            hessian = weight[i] * chance * (1 - chance) if rows.classes else weight[i]
            if weight[i] != 0:
                counts[leaf] += 1
                sums[2 * leaf] += gradient
                sums[2 * leaf + 1] += hessian
        return
    for i in range(rows.count):
        leaf, own = found[i], weight[i]
        if own != 0:
            counts[leaf] += 1
            for k in range(outputs):
                chance = guess[i * outputs + k]
                sums[2 * leaf * outputs + k] += own * (target[i * outputs + k] - chance)
                sums[(2 * leaf + 1) * outputs + k] += own * chance * (1 - chance)


@cfunc
@nogil
@exceptval(check=False)
def _move_guesses(found: p_uchar, steps: p_double, rows: Guesses) -> void:
    """For classes the steps are factors, which spares every row an exponential."""
    if not rows.classes:
        for i in range(rows.count):
            rows.guess[i] += steps[found[i]]
    elif rows.outputs == 1:
        for i in range(rows.count):
            rows.guess[i] = min(max(rows.guess[i] * steps[found[i]], _LEAST_GUESS), _GREATEST_GUESS)
    else:
        for i in range(rows.count):
            guess, step = rows.guess + i * rows.outputs, steps + found[i] * rows.outputs
            total = 0.0
            for k in range(rows.outputs):
                guess[k] = max(guess[k] * step[k], _LEAST_GUESS)
                total += guess[k]
            factor = 1 / total
            for k in range(rows.outputs):
                guess[k] *= factor


def boost(
    found: object,
    edges: object,
    target: object,
    weight: object,
    guess: object,
    classes: bint,
    personal: object,
    shrinkage: float,
    rate: float,
    largest: float,
    least: Index,
    values: object,
    sums: object,
    counts: object,
) -> None:
    """Apply trees to `guess` one after another, and turn `values` from the fleet's into the
    device's in the outputs that are `personal`. `sums` (leaves × gradient and curvature × outputs)
    and `counts` come as zeros. A tree's leaves with under `least` rows count as one, and have no
    sums; if together they still have too few, they keep the fleet's values."""
    trees, outputs, all_steps = len(found), len(personal), np.empty_like(values)
    rows = Guesses(
        len(target), outputs, classes, doubles(target), doubles(weight), written_doubles(guess)
    )
    places, starts, is_personal, sizes = (
        octets(found),
        int64s(edges),
        octets(personal),
        int64s(counts),
    )
    worth, totals, steps = written_doubles(values), written_doubles(sums), doubles(all_steps)
    any_personal: bint = any(personal)
    with nogil:
        for tree in range(trees):
            first, end, own = starts[tree], starts[tree + 1], places + tree * rows.count
            if any_personal:
                _sum_leaves(own, rows, totals + 2 * outputs * first, sizes + first)
            for k in range(outputs):
                gradient, hessian = 0.0, 0.0
                pooled: Index = 0
                for leaf in range(first, end):
                    if sizes[leaf] < least:
                        slope, bend = 2 * leaf * outputs + k, (2 * leaf + 1) * outputs + k
                        gradient += totals[slope] - totals[bend] * worth[leaf * outputs + k]
                        hessian, pooled = hessian + totals[bend], pooled + sizes[leaf]
                        totals[slope] = totals[bend] = 0
                for leaf in range(first, end):
                    slope, bend = 2 * leaf * outputs + k, (2 * leaf + 1) * outputs + k
                    value = worth[leaf * outputs + k]
                    if is_personal[k] and sizes[leaf] >= least:
                        value += (totals[slope] - totals[bend] * value) / (totals[bend] + shrinkage)
                    elif is_personal[k] and sizes[leaf] > 0 and pooled >= least:
                        value += gradient / (hessian + shrinkage)
                    value = worth[leaf * outputs + k] = rate * min(max(value, -largest), largest)
                    steps[leaf * outputs + k] = exp(value) if classes else value
            _move_guesses(own, steps + first * outputs, rows)


@cfunc
@nogil
@exceptval(check=False)
def _fill_histogram(sample: Sample, cells: p_uchar, rows: p_int, count: Index) -> void:
    width, histogram, counts = sample.outputs + 1, sample.histogram, sample.counts
    for b in range(_BINS):
        counts[b] = 0
    for at in range((_BINS + 1) * width):
        histogram[at] = 0
    if width == 2:
        for j in range(count):
            cell: Index = cells[rows[j]]
            slopes = sample.slopes + 2 * cast(Index, rows[j])
            gradient, hessian = slopes[0], slopes[1]
            counts[cell] += 1
            histogram[2 * cell] += gradient
            histogram[2 * cell + 1] += hessian
    else:
        for j in range(count):
            cell, slopes = cells[rows[j]], sample.slopes + width * rows[j]
            counts[cell] += 1
            for k in range(width):
                histogram[cell * width + k] += slopes[k]


@cfunc
@nogil
@exceptval(check=False)
def _fill_from_few(
    sample: Sample, cells: p_uchar, raised: p_int, many: Index, leaf: Index, held: Index, own: p_int
) -> void:
    """Of a leaf of `held` rows, where only the `many` rows `raised` are above the lowest bin. That
    bin has what the others leave of the total. `own` is room for those rows."""
    width: Index = sample.outputs + 1
    count: Index = 0
    for j in range(many):
        own[count] = raised[j]
        count += sample.leaf_of[raised[j]] == leaf
    _fill_histogram(sample, cells, own, count)
    sample.counts[0] = held - count
    for k in range(width):
        rest = sample.total[k]
        for b in range(1, _BINS):
            rest -= sample.histogram[b * width + k]
        sample.histogram[k] = rest


@cfunc
@nogil
@exceptval(check=False)
def _best_split(sample: Sample, count: Index, chance: float) -> tuple[float, Index]:
    """The score and threshold of the column whose histogram is filled."""
    last, least, counts, total = sample.outputs, sample.least, sample.counts, sample.total
    running = sample.histogram + _BINS * (last + 1)
    searches: bint = count >= _ROWS_TO_SEARCH
    wanted = least if searches else least + cast(Index, chance * (count - 2 * least + 1))
    best = 0.0
    threshold: Index = 0
    below: Index = 0
    before: Index = 0
    for b in range(_BINS):
        if counts[b] == 0:
            continue
        if count - below < least:
            break
        # A column with few distinct values may have no threshold beyond the one drawn.
        if below >= wanted or (below >= least and count - below - counts[b] < least):
            low, high = 0.0, 0.0
            for k in range(last):
                low += running[k] ** 2
                high += (total[k] - running[k]) ** 2
            score = low / (running[last] + 1) + high / (total[last] - running[last] + 1)
            if score > best:
                best, threshold = score, (before + b - 1) // 2
            if not searches:
                break
        before, below = b, below + counts[b]
        for k in range(last + 1):
            running[k] += sample.histogram[b * (last + 1) + k]
    return best, threshold


@cfunc
@nogil
@exceptval(check=False)
def _unsplit_score(sample: Sample, rows: p_int, count: Index) -> float:
    """Also sums the rows' slopes into `total`."""
    width, squares = sample.outputs + 1, 0.0
    for k in range(width):
        total = 0.0
        for j in range(count):
            total += sample.slopes[rows[j] * width + k]
        sample.total[k] = total
    for k in range(sample.outputs):
        squares += sample.total[k] ** 2
    return squares / (sample.total[sample.outputs] + 1)


@cfunc
@nogil
@exceptval(check=False)
def _partition(rows: p_int, low: Index, high: Index, cells: p_uchar, threshold: Index) -> Index:
    """Move the rows that are above the threshold to the end, and return where they start."""
    while low < high:
        if cells[rows[low]] > threshold:
            high -= 1
            rows[low], rows[high] = rows[high], rows[low]
        else:
            low += 1
    return low


def grow(
    bins: object,
    raised: object,
    rows: object,
    columns: object,
    slopes: object,
    least: Index,
    chances: object,
    leaves: object,
) -> int:
    """Write a tree into all but the first row of `leaves`, each a `Leaf`, best split first, and
    return its size. `rows` are reordered. `chances` are uniform, two for each leaf × `columns`.
    `raised` is as `Raised` in `methods/trees/booster.py`."""
    most, tried, count = len(leaves), len(columns), len(slopes)
    width: Index = slopes.shape[1]
    sums, sizes = np.empty((_BINS + 2, width)), np.empty(_BINS, np.int64)
    places, room = np.full(count, _OUTSIDE, np.uint8), np.empty(count, np.int32)
    places[rows] = 0
    totals, leaf_of, spare = doubles(sums), octets(places), int32s(room)
    sample = Sample(
        width - 1, doubles(slopes), least, totals, totals + width, int64s(sizes), leaf_of
    )
    is_listed, listed, edges = octets(raised.is_listed), int32s(raised.rows), int64s(raised.edges)
    # For each leaf: where its rows start and end, and its best split and what that gains.
    spans, splits, all_gains = np.empty(2 * most, np.int64), np.empty_like(leaves), np.empty(most)
    starts, ends, gains = int64s(spans), int64s(spans) + most, doubles(all_gains)
    best, table = cast(pointer[Leaf], int32s(splits)), cast(pointer[Leaf], int32s(leaves))
    cells, order, among, draws = octets(bins), int32s(rows), int64s(columns), doubles(chances)
    starts[0], ends[0] = 0, len(rows)
    parent: Index = 0
    size: Index = 1
    with nogil:
        while size < most:
            for side in range(min(size, 2)):
                leaf = size - 1 if side else parent
                own, held, gains[leaf] = order + starts[leaf], ends[leaf] - starts[leaf], 0
                if held < 2 * least:
                    continue
                whole = _unsplit_score(sample, own, held)
                for j in range(tried):
                    column, first = cells + among[j] * count, edges[among[j]]
                    many = edges[among[j] + 1] - first
                    if is_listed[among[j]] and many < held:
                        _fill_from_few(sample, column, listed + first, many, leaf, held, spare)
                    else:
                        _fill_histogram(sample, column, own, held)
                    chance = draws[(2 * size + side - 2) * tried + j]
                    score, threshold = _best_split(sample, held, chance)
                    if score - whole > gains[leaf]:
                        gains[leaf], best[leaf] = score - whole, Leaf(leaf, threshold, among[j])
            for leaf in range(size):
                parent = leaf if gains[leaf] > gains[parent] else parent
            if gains[parent] <= 0:
                break
            split = table[size] = best[parent]
            middle = _partition(
                order, starts[parent], ends[parent], cells + split.column * count, split.threshold
            )
            starts[size], ends[size], ends[parent] = middle, ends[parent], middle
            for at in range(middle, ends[size]):
                leaf_of[order[at]] = cast(uchar, size)
            size += 1
    return size
