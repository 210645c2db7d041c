"""lam · m · ‖w̄‖² + ridge · Σ(b_t − b̄)²: one model for all, but for each task's intercept b_t."""

import math

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.relationships import Relationships
from fedmocha.optimize.regularizers.base import Regularizer
from fedmocha.optimize.regularizers.metric import Metric, Operator


class Intercepts(Regularizer):
    """It is infinite unless the tasks agree on every other weight, as those of `prox` do."""

    def value(self, w: Array) -> float:
        mean = w.mean(axis=0)
        return float(
            len(w)
            * (self.lam * (mean @ mean) + self.ridge * w[:, self.intercepts].var(axis=0).sum())
        )

    @property
    def modulus(self) -> float:
        return min(self.lam, self.ridge)

    def conjugate(self, v: Array) -> float:
        return float(np.vdot(v, self.gradient(v))) / 2

    def prox(self, s: Array, tau: float) -> Array:
        return self._divide(s, 1 + 2 * tau * self.lam, 1 + 2 * tau * self.ridge)

    def gradient(self, v: Array) -> Array:
        return self._divide(v, 2 * self.lam, 2 * self.ridge)

    def metric(self) -> Metric:
        ones = np.ones(len(self.names))
        return Operator(self.gradient, ones / (2 * self.lam), ones / 2 / min(self.lam, self.ridge))

    def first_step(self, weights: int) -> float:
        return 0.5 / self.lam / math.sqrt(len(self.names))

    def relationships(self, w: Array) -> Relationships:
        return Relationships(self.names, True, np.ones(len(w)), groups=np.zeros(len(w), np.int64))

    def _divide(self, w: Array, shared: float, own: float) -> Array:
        mean = w.mean(axis=0)
        divided = np.tile(mean / shared, (len(w), 1))
        divided[:, self.intercepts] += (w - mean)[:, self.intercepts] / own
        return divided
