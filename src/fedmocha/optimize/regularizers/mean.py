"""lam · Σ‖w_t − w̄‖² + ridge · ‖W‖², where w̄ is the mean of the fleet or of the task's group."""

from collections.abc import Sequence

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.job import Penalty
from fedmocha.core.relationships import Relationships
from fedmocha.optimize.regularizers.base import Regularizer
from fedmocha.optimize.regularizers.metric import Metric, Operator


class Mean(Regularizer):
    def __init__(self, penalty: Penalty, names: Sequence[str], weights: int) -> None:
        super().__init__(penalty, names, weights)
        self._groups = np.zeros(len(names), np.int64)
        if penalty.groups is not None:
            # A late joiner that the list does not know is a group of its own.
            numbers: dict[str | int, int] = {}
            labels = (penalty.groups.get(name, place) for place, name in enumerate(names))
            self._groups[:] = [numbers.setdefault(label, len(numbers)) for label in labels]
        self._sizes = np.bincount(self._groups)
        self._order = np.argsort(self._groups, kind="stable")
        self._starts = self._sizes.cumsum() - self._sizes

    def value(self, w: Array) -> float:
        apart = w - self._means(w)
        return float(self.lam * np.vdot(apart, apart) + self.ridge * np.vdot(w, w))

    def conjugate(self, v: Array) -> float:
        return float(np.vdot(v, self.gradient(v))) / 2

    def prox(self, s: Array, tau: float) -> Array:
        return self._divide(s, 1 + 2 * tau * self.ridge, 1 + 2 * tau * (self.ridge + self.lam))

    def gradient(self, v: Array) -> Array:
        return self._divide(v, 2 * self.ridge, 2 * (self.ridge + self.lam))

    def metric(self) -> Metric:
        shared, own = 0.5 / self.ridge, 0.5 / (self.ridge + self.lam)
        diagonal = own + (shared - own) / self._sizes[self._groups]
        return Operator(self.gradient, diagonal, np.full(len(self.names), shared))

    def relationships(self, w: Array) -> Relationships:
        return Relationships(self.names, True, np.ones(len(self.names)), groups=self._groups)

    def _means(self, w: Array) -> Array:
        if len(self._sizes) == 1:
            return np.asarray(w.sum(axis=0) / len(w))
        means = np.add.reduceat(w[self._order], self._starts) / self._sizes[:, None]
        return np.asarray(means[self._groups])

    def _divide(self, w: Array, shared: float, own: float) -> Array:
        """Divide the groups' means by one number, and what is left by another."""
        return w / own + self._means(w) * (1 / shared - 1 / own)
