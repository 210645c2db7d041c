"""The fleet's quantiles of each column, from sketches that hold no single cell.

A device sorts a column and cuts it into groups of five rows or more. Its sketch has one point for
each group: the mean or, where half of the group or more are equal, the value that they share.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices, Singles
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.preprocessing.cover import NO_COVER, Cover

_INNER_GROUPS = 62
# Off the middle, which in a column of whole numbers is often a value itself.
_BETWEEN = 0.4637


def group_sizes(rows: int) -> Indices:
    """The outermost groups are as small as they may be, so that rare values show."""
    if rows < 3 * FEWEST_ROWS:
        count = rows // FEWEST_ROWS
        return np.diff(np.arange(count + 1) * rows // max(count, 1))
    inner = rows - 2 * FEWEST_ROWS
    count = min(inner // FEWEST_ROWS, _INNER_GROUPS)
    return np.array([FEWEST_ROWS, *np.diff(np.arange(count + 1) * inner // count), FEWEST_ROWS])


def sketch(values: Floats, cover: Cover = NO_COVER) -> Singles:
    """From columns × rows, with no NaN, to columns × groups."""
    if (weights := cover.weights(values.shape[1])) is None:
        weights = np.ones(values.shape[1])
    ordered, sizes = np.sort(values, axis=1), group_sizes(values.shape[1])
    points = np.empty((len(values), len(sizes)), np.float32)
    for i, (size, end) in enumerate(zip(sizes, sizes.cumsum(), strict=True)):
        group = ordered[:, end - size : end]
        median = group[:, size // 2]
        # The mean of four zeros and one other cell would give that cell away.
        tied = 2 * (group == median[:, None]).sum(axis=1) >= size
        shares = weights[end - size : end]
        points[:, i] = np.where(tied, median, group @ shares / shares.sum())
    return points


def _pooled(sketches: Sequence[Floats], rows: Sequence[int]) -> Iterator[tuple[Array, Array]]:
    """Each column's distinct points, and the share of the fleet that each stands for. Every device
    counts equally, and NaN marks a column that it has not sketched."""
    weights = np.concatenate([group_sizes(count) / max(count, 1) for count in rows])
    for column in np.concatenate(sketches, axis=1):
        known = ~np.isnan(column)
        points, which = np.unique(column[known], return_inverse=True)
        yield points.astype(np.float64), np.bincount(which, weights[known]) / weights[known].sum()


def quantiles(sketches: Sequence[Floats], rows: Sequence[int], count: int) -> Array:
    """Columns × `count`, at even steps from the least point to the greatest; 0 where none is."""
    found = np.zeros((len(sketches[0]), count))
    for own, (points, shares) in zip(found, _pooled(sketches, rows), strict=True):
        if len(points):
            own[:] = np.interp(np.linspace(0, 1, count), shares.cumsum() - shares / 2, points)
    return found


def thresholds(sketches: Sequence[Floats], rows: Sequence[int], most: int) -> Singles:
    """Columns × `most`, rising and padded with infinity. Each lies between two of the points."""
    found = np.full((len(sketches[0]), most), np.inf, np.float32)
    for own, (points, shares) in zip(found, _pooled(sketches, rows), strict=True):
        gaps = np.arange(len(points) - 1)
        if len(gaps) > most:
            # A value that many rows share needs no more than a threshold on each side.
            ranks = np.minimum(shares, 1 / most).cumsum()
            levels = np.arange(1, most + 1) / (most + 1) * ranks[-1]
            gaps = np.unique(np.minimum(ranks.searchsorted(levels), gaps[-1]))
        own[: len(gaps)] = points[gaps] + _BETWEEN * (points[gaps + 1] - points[gaps])
    return found
