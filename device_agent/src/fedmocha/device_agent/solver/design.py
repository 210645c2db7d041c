"""A device's rows, with the products that the solver needs of them."""

import math
from collections.abc import Generator
from typing import TypeAlias, TypeVar

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices
from fedmocha.kernels import compiled
from fedmocha.kernels.state import DOUBLES, GRAM, SINGLES, SPARSE, RowLayout
from fedmocha.preprocessing.rows import Rows

Result = TypeVar("Result")
Task: TypeAlias = Generator[float, None, Result]
"""Long work that can be put down: it yields the flops of each piece as it finishes it."""

MATRIX_SPEEDUP = 4
"""How many times more flops a second a matrix product does than the kernels."""

_MOST_GRAM_ROWS = 3000  # 72 MB.
_LEAST_GRAM_FLOPS = 2e4  # With a cheaper product than this, the memory would buy nothing.
_TALL = 50
_BLOCK, _THIN_BLOCK = 512, 128
_BLOCK_CELLS = 2**17
# Below this many models at once, a matrix product gains nothing on the kernels.
_BATCH = 24


def doubles(array: Array) -> Array:
    """The array as kernels need it; not a copy if it is so already."""
    return np.ascontiguousarray(array, np.float64)


class Design:
    """Products with the rows, each by the quickest means."""

    __slots__ = ("_rows", "count", "dense", "flops", "layout", "norms", "size", "tall", "width")

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        matrix = rows.matrix
        self.count: int = matrix.shape[0]
        self.size: int = matrix.shape[1]
        if rows.sparse:
            self.dense = None
            layout, self.norms = _lay_out_sparse(rows)
        else:
            width = 2.0 * self.size
            if matrix.dtype == np.float32:
                self.dense = np.ascontiguousarray(matrix)
                layout = RowLayout(SINGLES, width, width, singles=self.dense)
            else:
                self.dense = doubles(matrix)
                layout = RowLayout(DOUBLES, width, width, self.dense)
            self.norms = rows.norms()
        self.layout = layout
        """The layout to work in: the Gram matrix, once there is one."""
        self.width = layout.dot_flops
        """The flops of a product with one row."""
        self.flops = max(self.count, 1) * self.width
        self.tall = self.count > _TALL * self.size
        """Whether rows so outnumber weights that even the hinge's sum is all but smooth."""

    def scores(self, models: Array) -> Array:
        if len(models) >= _BATCH or self.dense is None:
            return self._rows.scores(models)
        scores = np.empty((len(models), self.count))
        compiled.score(self.dense, _shaped(models, self.size), scores)
        return scores

    def combine(self, alpha: Array) -> Array:
        return self._rows.combine(alpha) if self.dense is None else _combine(self.dense, alpha)

    def held(self, models: Array) -> Array:
        """The models in the form that `layout` works on, if that is not the Gram matrix."""
        if self.layout.kind != SPARSE:
            return doubles(models)
        held = np.zeros((len(models), self.size + 2))
        held[:, :-2] = models
        if self._rows.offset is not None:
            held[:, -1] = models @ self._rows.offset
        return held

    def effect(self, alpha: Array) -> tuple[Array, Array]:
        """The model X'alpha, as `layout` holds it, and its scores."""
        if self.layout.kind == GRAM:
            scores = _combine(self.layout.doubles, alpha)
            return scores, scores
        models = self.combine(alpha)
        return self.held(models), self.scores(models)

    @property
    def effect_flops(self) -> float:
        return self.count * (self.layout.dot_flops + self.layout.add_flops)

    def gram_flops(self, count: int) -> float:
        """The cost of `gram` for this many rows."""
        return count**2 * (8.0 if self.layout.kind == GRAM else self.width / 2)

    def gram(self, which: Indices) -> Task[Array]:
        """The products of these rows with each other."""
        matrix, offset = self._rows.matrix, self._rows.offset
        gram: Array
        if self.layout.kind == GRAM:
            gram = self.layout.doubles[which[:, None], which]
        elif self.layout.kind == SPARSE:
            chosen = matrix[which].astype(np.float64)
            gram = (chosen @ chosen.T).toarray()
            if offset is not None:
                leans = self.layout.leans[which]
                gram += self.layout.leans[-1] - leans - leans[:, None]
        else:
            gram = np.zeros((len(which), len(which)))
            # A piece cannot be interrupted, but adding thin ones to a large matrix is slow.
            most = _THIN_BLOCK if len(which) <= _BLOCK else _BLOCK
            columns = self.size // max(self.size // most, 1) + 1
            for start in range(0, self.size, columns):
                block = doubles(matrix[which, start : start + columns])
                gram += block @ block.T
                yield float(len(which) * block.size)
            return gram
        yield self.gram_flops(len(which))
        return gram

    def moment_flops(self, count: int) -> float:
        """The cost of `moment` for this many rows."""
        is_plain = self.layout.kind == SPARSE and self._rows.offset is None
        by_cells = MATRIX_SPEEDUP * self.width**2 / 2 if is_plain else math.inf
        return count * min(by_cells, float(self.size**2))

    def moment(self, which: Indices, weights: Array) -> Task[Array]:
        """The sum of weight · x x' over these rows."""
        moment, layout = np.zeros((self.size, self.size)), self.layout
        by_cells = self.moment_flops(1) < self.size**2
        height = max(_BLOCK_CELLS // int(self.width if by_cells else self.size), _BLOCK)
        for start in range(0, len(which), height):
            chosen = which[start : start + height]
            if by_cells:
                compiled.moment(layout, chosen.astype(np.int64), doubles(weights), moment)
            else:
                block = self._rows.dense(chosen)
                block *= np.sqrt(weights[chosen])[:, None]
                moment += block.T @ block
            yield self.moment_flops(len(chosen))
        return moment + np.triu(moment, 1).T if by_cells else moment

    @property
    def switch_flops(self) -> float:
        """The cost of `switch_to_gram`; infinite if that is done, or of no use."""
        few = self.count <= self.width and self.count <= _MOST_GRAM_ROWS
        useful = few and self.flops >= _LEAST_GRAM_FLOPS and self.layout.kind != GRAM
        return self.gram_flops(self.count) if useful else math.inf

    def switch_to_gram(self) -> Task[None]:
        gram = yield from self.gram(np.arange(self.count))
        self.layout = RowLayout(GRAM, 0.0, 2.0 * self.count, doubles(gram))


def _combine(matrix: Floats, alpha: Array) -> Array:
    # The kernel skips rows whose alpha is zero, as most are under the hinge.
    if len(alpha) >= _BATCH and np.count_nonzero(alpha) * MATRIX_SPEEDUP > alpha.size:
        return Rows(matrix).combine(alpha)
    sums = np.zeros((len(alpha), matrix.shape[1]))
    compiled.combine(matrix, _shaped(alpha, len(matrix)), sums)
    return sums


def _shaped(array: Array, length: int) -> Array:
    """Kernels check no index, so an array of the wrong shape must not reach one."""
    if array.ndim != 2 or array.shape[1] != length:
        raise ValueError(f"expected rows of length {length}, not an array of shape {array.shape}")
    return doubles(array)


def _lay_out_sparse(rows: Rows) -> tuple[RowLayout, Array]:
    matrix = rows.matrix.astype(np.float64, copy=False)
    matrix.sum_duplicates()  # Which also puts each row's columns in order.
    count, size = matrix.shape
    offset = np.zeros(size) if rows.offset is None else rows.offset
    leans = np.append(matrix @ offset, offset @ offset)
    squares = np.asarray(matrix.multiply(matrix).sum(axis=1)).ravel()
    # The sum cancels for a row near the offset; too large a norm only shortens its steps.
    norms = np.maximum(squares - 2 * leans[:-1] + leans[-1], 0) + 1e-14 * (squares + leans[-1])
    width = 2.0 * matrix.nnz / max(count, 1) + 4
    layout = RowLayout(
        SPARSE,
        width,
        width,
        values=doubles(matrix.data),
        columns=np.ascontiguousarray(matrix.indices, np.int32),
        starts=np.ascontiguousarray(matrix.indptr, np.int64),
        leans=leans,
    )
    return layout, norms
