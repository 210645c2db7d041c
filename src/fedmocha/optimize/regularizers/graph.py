"""lam · tr(WᵀΩW) + ridge · ‖W‖², with Ω given by the user."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.job import Graph, Penalty
from fedmocha.core.relationships import DENSE_ROWS, Relationships
from fedmocha.optimize.regularizers.base import Regularizer
from fedmocha.optimize.regularizers.metric import Metric, Operator
from fedmocha.optimize.regularizers.quadratic import Quadratic

_RESIDUAL = 1e-8
_MOST_ITERATIONS = 2_000


def graph_regularizer(penalty: Penalty, names: Sequence[str], weights: int) -> Regularizer:
    return (SmallGraph if len(names) <= DENSE_ROWS else LargeGraph)(penalty, names, weights)


# The problems of a stage all ask for the same Ω.
@lru_cache(maxsize=1)
def _omega(graph: Graph, names: tuple[str, ...]) -> Relationships:
    """Ω over the tasks that are present. One that the graph does not name has no edges."""
    place = {name: row for row, name in enumerate(names)}
    rows = np.array([place.get(name, -1) for name in graph.names], np.int64)
    listed = np.array(graph.entries, np.float64).reshape(-1, 3).T
    pairs, entries = rows[listed[:2].astype(np.int64)], listed[2]
    present = (pairs >= 0).all(axis=0)
    pairs, entries = pairs[:, present], entries[present]
    diagonal = np.zeros(len(names))
    if graph.laplacian:
        pairs, entries = np.hstack([pairs, pairs[::-1]]), -np.tile(entries, 2)
        np.subtract.at(diagonal, pairs[0], entries)
    else:
        own = pairs[0] == pairs[1]
        diagonal[pairs[0, own]] = entries[own]
        pairs, entries = pairs[:, ~own], entries[~own]
    return Relationships(names, True, diagonal, pairs=pairs, entries=entries)


@lru_cache(maxsize=1)
def _eigen(omega: Relationships) -> tuple[Array, Array]:
    return np.linalg.eigh(omega.dense())


class SmallGraph(Quadratic):
    def __init__(self, penalty: Penalty, names: Sequence[str], weights: int) -> None:
        super().__init__(penalty, names, weights)
        assert penalty.graph is not None
        self._given = _omega(penalty.graph, self.names)
        self._use(*_eigen(self._given))

    def relationships(self, w: Array) -> Relationships:
        return self._given


class LargeGraph(Regularizer):
    """Solves by conjugate gradients, since the factors of a large graph can fill in."""

    def __init__(self, penalty: Penalty, names: Sequence[str], weights: int) -> None:
        super().__init__(penalty, names, weights)
        assert penalty.graph is not None
        self._given = _omega(penalty.graph, self.names)
        self._edges = 2 * self.lam * self._given.sparse_part()
        self._own = 2 * (self.lam * self._given.diagonal + self.ridge)
        self._last_prox = self._last_gradient = np.zeros((len(names), weights))

    def value(self, w: Array) -> float:
        return float(np.vdot(w, self._curve(w))) / 2

    def conjugate(self, v: Array) -> float:
        w = self.gradient(v)
        residual = v - self._curve(w)
        # The last term bounds what the inexact solve misses.
        return float(np.vdot(v + residual, w) / 2 + np.vdot(residual, residual) / (4 * self.ridge))

    def prox(self, s: Array, tau: float) -> Array:
        self._last_prox = self._solve(s / tau, 1 / tau, self._last_prox)
        return self._last_prox.copy()

    def gradient(self, v: Array) -> Array:
        self._last_gradient = self._solve(v, 0.0, self._last_gradient)
        return self._last_gradient.copy()

    def metric(self) -> Metric:
        # M's diagonal is known only from below, which changes σ′ but not τ.
        return Operator(self.gradient, 1 / self._own, np.full(len(self.names), 0.5 / self.ridge))

    def relationships(self, w: Array) -> Relationships:
        return self._given

    def _curve(self, w: Array, shift: float = 0.0) -> Array:
        return np.asarray(self._edges @ w + (self._own + shift)[:, None] * w)

    def _solve(self, right: Array, shift: float, start: Array) -> Array:
        from scipy.sparse.linalg import LinearOperator, cg

        shape, size = right.shape, (right.size, right.size)
        scale = np.repeat(1 / (self._own + shift), shape[1])
        solution, _ = cg(
            LinearOperator(size, lambda x: self._curve(x.reshape(shape), shift), dtype=float),
            right.ravel(),
            start.ravel() if start.shape == shape else None,
            rtol=_RESIDUAL,
            maxiter=_MOST_ITERATIONS,
            M=LinearOperator(size, lambda x: scale * x, dtype=float),
        )
        return np.array(solution).reshape(shape)
