"""A device's rows, with the products and caches that the solver needs of them."""

from typing import Any

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.rows import Rows
from fedmocha.device_agent.solver.kernels import entries
from fedmocha.device_agent.solver.state import DOUBLES, GRAM, SINGLES, SPARSE, Layout

_MOST_GRAM_ROWS = 3000  # 72 MB.
_GRAM_BLOCK_ROWS = 256
# Below this many models at once, a matrix product gains nothing on the kernels.
_BATCH = 6


def frozen(array: Any, dtype: type = np.float64) -> Any:
    """A read-only view, so that kernels see one type whether or not the array can be written."""
    view: Any = np.ascontiguousarray(array, dtype).view()
    view.setflags(write=False)
    return view


_EMPTY = Layout(
    DOUBLES,
    0.0,
    0.0,
    frozen(np.empty((0, 0))),
    frozen(np.empty((0, 0)), np.float32),
    frozen(np.empty(0)),
    frozen(np.empty(0), np.int32),
    frozen(np.empty(0), np.int64),
    frozen(np.empty(0)),
)


class Design:
    """Products with the rows, and their Gram matrix once it has earned its cost."""

    __slots__ = (
        "_gram",
        "_gram_rows",
        "_stored",
        "count",
        "flops",
        "layout",
        "norms",
        "rows",
        "size",
    )

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        matrix = rows.matrix
        self.count: int = matrix.shape[0]
        self.size: int = matrix.shape[1]
        if rows.sparse:
            self._stored, norms = _lay_out_sparse(rows)
        else:
            width = 2.0 * self.size
            if matrix.dtype == np.float32:
                singles = frozen(matrix, np.float32)
                self._stored = Layout(SINGLES, width, width, _EMPTY.doubles, singles, *_EMPTY[5:])
            else:
                self._stored = Layout(DOUBLES, width, width, frozen(matrix), *_EMPTY[4:])
            norms = np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64)
        self.norms: Array = frozen(norms)
        self.layout = self._stored
        """The quickest layout to work in."""
        self.flops = max(self.count * self._stored.dot_flops, 1.0)
        """The cost of one product."""
        self._gram = _EMPTY.doubles
        self._gram_rows = 0

    def scores(self, models: Array) -> Array:
        if len(models) >= _BATCH or self._stored.kind == SPARSE:
            return self.rows.scores(models)
        scores = np.empty((len(models), self.count))
        entries.score(self._stored, np.ascontiguousarray(models, np.float64), scores)
        return scores

    def combine(self, alpha: Array) -> Array:
        # The kernel skips rows whose alpha is zero, as most are under the hinge.
        many = len(alpha) >= _BATCH and np.count_nonzero(alpha) * 4 > alpha.size
        if many or self._stored.kind == SPARSE:
            return self.rows.combine(alpha)
        sums = np.zeros((len(alpha), self.size))
        entries.combine(self._stored, np.ascontiguousarray(alpha, np.float64), sums)
        return sums

    def held(self, models: Array, scores: Array) -> Array:
        """The models in the form that `layout` works on."""
        if self.layout.kind == GRAM:
            return scores
        if self.layout.kind != SPARSE:
            return models
        held = np.zeros((len(models), self.size + 2))
        held[:, :-2] = models
        if self.rows.offset is not None:
            held[:, -1] = models @ self.rows.offset
        return held

    @property
    def gram_flops(self) -> float:
        """The cost of the rest of the Gram matrix; infinite if it is built, or no use."""
        useful = self.count <= min(self._stored.dot_flops, _MOST_GRAM_ROWS)
        if not useful or self.layout.kind == GRAM or self._stored.kind == SPARSE:
            return np.inf
        return (self.count**2 - self._gram_rows**2) * self._stored.dot_flops / 2

    def extend_gram(self) -> float:
        """Compute some more rows of the Gram matrix, and return the flops that it took."""
        if self._gram_rows == 0:
            self._gram = np.empty((self.count, self.count))
        start = self._gram_rows
        stop = min(start + _GRAM_BLOCK_ROWS, self.count)
        block = self.rows.dense(slice(start, stop))
        self._gram[start:stop, start:stop] = block @ block.T
        earlier = Rows(self.rows.matrix[:start], self.rows.offset).scores(block)
        self._gram[start:stop, :start] = earlier
        self._gram[:start, start:stop] = earlier.T
        self._gram_rows = stop
        if stop == self.count:
            self.layout = Layout(GRAM, 0.0, 2.0 * self.count, frozen(self._gram), *_EMPTY[4:])
        return (stop**2 - start**2) * self._stored.dot_flops / 2


def _lay_out_sparse(rows: Rows) -> tuple[Layout, Array]:
    matrix = rows.matrix.astype(np.float64, copy=False)
    count, size = matrix.shape
    offset = np.zeros(size) if rows.offset is None else rows.offset
    leans = np.append(matrix @ offset, offset @ offset)
    squares = np.asarray(matrix.multiply(matrix).sum(axis=1)).ravel()
    # The sum cancels for a row near the offset; too large a norm only shortens its steps.
    norms = np.maximum(squares - 2 * leans[:-1] + leans[-1], 0) + 1e-14 * (squares + leans[-1])
    width = 2.0 * matrix.nnz / max(count, 1) + 4
    layout = _EMPTY._replace(
        kind=SPARSE,
        dot_flops=width,
        add_flops=width,
        values=frozen(matrix.data),
        columns=frozen(matrix.indices, np.int32),
        starts=frozen(matrix.indptr, np.int64),
        leans=frozen(leans),
    )
    return layout, norms
