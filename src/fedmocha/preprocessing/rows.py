"""The design matrix that a device's solver works on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices

# Cells widened to float64 at a time: they stay in the processor's cache.
_BLOCK_CELLS = 2**17
_LEAST_BLOCK_ROWS = 128
_SPARE_ROOM = 1.125


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Rows:
    """Row i is `matrix[i] - offset`. The last column is the constant 1.

    Every product is taken in float64, and none copies the matrix.
    """

    matrix: Any
    """A C-ordered float32 or float64 array, or a SciPy CSR array."""
    offset: Array | None = None
    """Centres a sparse matrix without filling it in."""
    room: Floats | None = None
    """Once rows have been appended: a longer array, of which the matrix is the start."""
    known_norms: Array | None = None

    @property
    def sparse(self) -> bool:
        return not isinstance(self.matrix, np.ndarray)

    def norms(self) -> Array:
        """Each dense row's squared length."""
        if self.known_norms is not None:
            return self.known_norms
        return np.asarray(np.einsum("ij,ij->i", self.matrix, self.matrix, dtype=np.float64))

    def plus(self, more: "Rows") -> "Rows":
        """Dense rows with more after them. These are copied only if there is no room behind them,
        so a second call overwrites the rows of the first."""
        start, end, room = len(self.matrix), len(self.matrix) + len(more.matrix), self.room
        if room is None or len(room) < end:
            room = np.empty((int(_SPARE_ROOM * end), self.matrix.shape[1]), self.matrix.dtype)
            room[:start] = self.matrix
        room[start:end] = more.matrix
        norms = np.concatenate([self.norms(), Rows(room[start:end]).norms()])
        return Rows(room[:end], room=room, known_norms=norms)

    def scores(self, models: Array) -> Array:
        """Each model's score of each row: k × D to k × n."""
        scores = np.empty((len(models), self.matrix.shape[0]))
        for span, block in self._widened():
            scores[:, span] = (block @ models.T).T if self.sparse else models @ block.T
        if self.offset is not None:
            scores -= (models @ self.offset)[:, None]
        return scores

    def combine(self, alpha: Array) -> Array:
        """Weighted sums of the rows: k × n to k × D."""
        sums = np.zeros((len(alpha), self.matrix.shape[1]))
        for span, block in self._widened():
            sums += alpha[:, span] @ block
        if self.offset is not None:
            sums -= np.outer(alpha.sum(axis=1), self.offset)
        return sums

    def dense(self, which: Indices | slice) -> Array:
        """A few rows, written out. A slice may give a view of the matrix."""
        block = self.matrix[which]
        rows = np.asarray(block.toarray() if self.sparse else block, dtype=np.float64)
        return rows if self.offset is None else rows - self.offset

    def _widened(self) -> Iterator[tuple[slice, Any]]:
        if self.sparse or self.matrix.dtype == np.float64:
            yield slice(None), self.matrix
            return
        count, size = self.matrix.shape
        height = max(_BLOCK_CELLS // size, _LEAST_BLOCK_ROWS)
        for start in range(0, count, height):
            span = slice(start, start + height)
            yield span, self.matrix[span].astype(np.float64)
