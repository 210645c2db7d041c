"""A shared model, and small departures from it. With w̄ the mean of W's rows and D = W − w̄:

    shared · m · ‖w̄‖² + lam · ‖D‖²_nuclear + ridge · ‖D‖² + intercept_ridge · ‖D's intercepts‖²

The intercepts are left out of the two middle terms. The three parts are orthogonal, so each of
R's operations is the sum of theirs.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.job import Penalty
from fedmocha.core.relationships import Relationships
from fedmocha.optimize.regularizers.base import Regularizer
from fedmocha.optimize.regularizers.covariance import Covariance
from fedmocha.optimize.regularizers.metric import Metric, Operator


class Mixed(Regularizer):
    def __init__(self, penalty: Penalty, names: Sequence[str], weights: int) -> None:
        super().__init__(penalty, names, weights)
        self._shared = penalty.shared or self.lam
        self._level = penalty.intercept_ridge or self.lam
        self._departures = Covariance(penalty, names, weights)

    def _parts(self, w: Array) -> tuple[Array, Array, Array]:
        """The mean, the departures with no intercepts, and those of the intercepts."""
        mean = w.mean(axis=0)
        departures = w - mean
        levels = departures[:, self.intercepts].copy()
        departures[:, self.intercepts] = 0
        return mean, departures, levels

    def _whole(self, mean: Array, departures: Array, levels: Array) -> Array:
        departures[:, self.intercepts] = levels
        departures += mean
        return departures

    def value(self, w: Array) -> float:
        mean, departures, levels = self._parts(w)
        plain = self._shared * len(w) * (mean @ mean) + self._level * np.vdot(levels, levels)
        return float(plain) + self._departures.value(departures)

    @property
    def modulus(self) -> float:
        return min(self._shared, self._level, self._departures.modulus)

    def conjugate(self, v: Array) -> float:
        mean, departures, levels = self._parts(v)
        plain = len(v) * (mean @ mean) / self._shared + np.vdot(levels, levels) / self._level
        return float(plain) / 4 + self._departures.conjugate(departures)

    def prox(self, s: Array, tau: float) -> Array:
        mean, departures, levels = self._parts(s)
        shared, level = 1 + 2 * tau * self._shared, 1 + 2 * tau * self._level
        return self._whole(mean / shared, self._departures.prox(departures, tau), levels / level)

    def gradient(self, v: Array) -> Array:
        mean, departures, levels = self._parts(v)
        moved = self._departures.gradient(departures)
        return self._whole(mean / (2 * self._shared), moved, levels / (2 * self._level))

    def metric(self) -> Metric:
        inner, shared = self._departures.metric(), 0.5 / self._shared
        sums = np.maximum(inner.row_sums(), 0.5 / self._level) + shared
        return Operator(self.gradient, inner.diagonal() + shared / len(self.names), sums)

    def first_step(self, weights: int) -> float:
        return self._departures.first_step(weights) + 0.5 / self._shared / len(self.names)

    def refit(self, w: Array, v: Array | None = None, tol: float = 1e-3) -> None:
        self._departures.refit(self._parts(w)[1], None if v is None else self._parts(v)[1])

    def relationships(self, w: Array) -> Relationships:
        return self._departures.relationships(self._parts(w)[1])

    def state(self) -> dict[str, Array]:
        return self._departures.state()

    def restore(self, state: Mapping[str, Array]) -> None:
        self._departures.restore(state)
