"""Personal boosted trees as a model: the fleet shares the trees, and a device has its own values.

Trees are a list of leaves. A tree starts with one leaf that holds every row, and each further leaf
takes from an earlier one of the same tree the rows that lie above one of the bin edges.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmocha.core.arrays import Array, Floats, Indices, Singles
from fedmocha.core.errors import PeerError
from fedmocha.models.model import Model
from fedmocha.preprocessing.rows import Rows

MOST_LEAVES = 16
MOST_THRESHOLDS = 63
MOST_COLUMNS = 1024
ROOT = 255
"""The parent of a tree's first leaf."""
LEAF = np.dtype([("parent", "u1"), ("threshold", "u1"), ("column", "<u2")])
HALF = np.dtype("<f2")
"""The type of leaf values on the wire, which are leaves × outputs."""
_FREEDOM_A_LEAF = 0.05  # A leaf takes a tenth of a step, and is drawn to the fleet's.
_BLOCK_CELLS = 2**21

Leaves = NDArray[np.void]
Bins = NDArray[np.uint8]
"""Binned columns × rows: how many of the column's bin edges lie below the cell."""


@dataclass(frozen=True, slots=True)
class BinEdges:
    """Where the design matrix may be split."""

    columns: tuple[int, ...]
    counts: bytes
    """How many thresholds each has."""
    thresholds: Singles
    """Column by column, each rising."""
    scale: float
    """Of a regression's target on a typical device."""


def check_bin_edges(bin_edges: BinEdges, width: int) -> None:
    counts, thresholds = np.frombuffer(bin_edges.counts, np.uint8), bin_edges.thresholds
    if not (
        len(bin_edges.columns) == len(counts) <= MOST_COLUMNS
        and all(0 <= column < width for column in bin_edges.columns)
        and ((counts > 0) & (counts <= MOST_THRESHOLDS)).all()
        and thresholds.shape == (counts.sum(),)
        and np.isfinite(thresholds).all()
        and 0 < bin_edges.scale < 1e30
    ):
        raise PeerError("the bin edges are malformed")


def pack_bin_edges(bin_edges: BinEdges) -> dict[str, Any]:
    return {
        "grid_columns": np.array(bin_edges.columns, np.int64),
        "grid_counts": np.frombuffer(bin_edges.counts, np.uint8),
        "grid_thresholds": bin_edges.thresholds,
        "grid_scale": np.array(bin_edges.scale),
    }


def unpack_bin_edges(arrays: Mapping[str, Any]) -> BinEdges:
    return BinEdges(
        columns=tuple(arrays["grid_columns"].tolist()),
        counts=arrays["grid_counts"].tobytes(),
        thresholds=arrays["grid_thresholds"],
        scale=float(arrays["grid_scale"]),
    )


def read_trees(data: bytes, bin_edges: BinEdges, most: int) -> Leaves:
    """The leaves of at most `most` well-formed trees."""
    if len(data) % LEAF.itemsize == 0:
        leaves, counts = np.frombuffer(data, LEAF), np.frombuffer(bin_edges.counts, np.uint8)
        roots, index = leaves["parent"] == ROOT, np.arange(len(leaves))
        place = index - np.maximum.accumulate(np.where(roots, index, -MOST_LEAVES))
        splits = leaves[~roots]
        if (
            len(leaves) - len(splits) <= most
            and (place < MOST_LEAVES).all()
            and (splits["parent"] < place[~roots]).all()
            and (splits["column"] < len(counts)).all()
            and (splits["threshold"] < counts[splits["column"]]).all()
        ):
            return leaves
    raise PeerError("the trees are malformed")


def read_halves(data: bytes, shape: tuple[int, ...], largest: float) -> Singles:
    if len(data) == HALF.itemsize * np.prod(shape):
        values = np.frombuffer(data, HALF).astype(np.float32).reshape(shape)
        if np.abs(values).max(initial=0) <= largest:
            return values
    raise PeerError("the leaf values do not match the number of leaves, or are out of range")


def columns_of(rows: Rows, columns: Indices) -> Iterator[tuple[slice, Floats]]:
    """The design's `columns` × rows, a few columns at a time."""
    matrix = rows.matrix[:, columns].tocsc() if rows.sparse else rows.matrix
    step = max(_BLOCK_CELLS // max(matrix.shape[0], 1), 1)
    for start in range(0, len(columns), step):
        span = slice(start, start + step)
        block = matrix[:, span].toarray() if rows.sparse else matrix[:, columns[span]]
        if rows.offset is not None:
            block = block - rows.offset[columns[span]]
        yield span, np.ascontiguousarray(block.T)


def bins_of(rows: Rows, bin_edges: BinEdges) -> Bins:
    bins = np.empty((len(bin_edges.columns), rows.matrix.shape[0]), np.uint8)
    thresholds = np.split(bin_edges.thresholds, np.frombuffer(bin_edges.counts, np.uint8).cumsum())
    for span, block in columns_of(rows, np.array(bin_edges.columns, np.intp)):
        for own, edges, cells in zip(bins[span], thresholds[span], block, strict=False):
            own[:] = edges.searchsorted(cells)
    return bins


def as_weights(values: Floats, start: Floats, scale: float) -> Any:
    """Leaf values as a model's outputs × weights. The last weight is the initial score."""
    return np.column_stack([values.T * np.float32(scale), start.astype(np.float32)])


@dataclass(frozen=True, eq=False, kw_only=True)
class TreeModel(Model):
    """Its `weights` are for the leaves and then a constant: a row's score is the sum of those that
    it falls in."""

    bin_edges: BinEdges
    leaves: Leaves
    shared: Singles
    """Leaves × outputs: the fleet's values, which a newcomer's are drawn to. A device's own copy
    of its model has none."""
    shrinkage: float

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.transform.input_names()

    @property
    def has_coef(self) -> bool:
        return False

    @property
    def degrees_of_freedom(self) -> float:
        return super().degrees_of_freedom * _FREEDOM_A_LEAF

    def is_like(self, other: Model) -> bool:
        if not (isinstance(other, TreeModel) and super().is_like(other)):
            return False
        return other.bin_edges is self.bin_edges and np.array_equal(other.leaves, self.leaves)

    @cached_property
    def roots(self) -> Indices:
        """Where each tree starts."""
        return np.flatnonzero(self.leaves["parent"] == ROOT)

    @cached_property
    def _steps(self) -> list[tuple[Indices, Leaves]]:
        """For each place in a tree but the first, the trees with a leaf there, and those leaves."""
        sizes = np.diff(self.roots, append=len(self.leaves))
        having = (np.flatnonzero(sizes > place) for place in range(1, MOST_LEAVES))
        return [(trees, self.leaves[self.roots[trees] + i]) for i, trees in enumerate(having, 1)]

    def score_rows(self, rows: Rows, weights: Array) -> Array:
        bins, roots = bins_of(rows, self.bin_edges), self.roots
        scores = np.empty((len(weights), bins.shape[1]))
        step = _BLOCK_CELLS // 4 // max(len(roots), 1)
        for start in range(0, bins.shape[1], step):
            block = bins[:, start : start + step]
            found = np.zeros((len(roots), block.shape[1]), np.uint8)
            for place, (trees, leaves) in enumerate(self._steps, 1):
                own = found[trees]
                moves = own == leaves["parent"][:, None]
                moves &= block[leaves["column"]] > leaves["threshold"][:, None]
                found[trees] = np.maximum(own, moves * np.uint8(place))
            where = found + roots[:, None]
            for output, own in zip(scores, weights, strict=True):
                output[start : start + step] = own[where].sum(axis=0, dtype=np.float64) + own[-1]
        return scores
