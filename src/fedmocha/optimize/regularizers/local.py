"""lam · ‖W‖²: every task for itself."""

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.relationships import Relationships
from fedmocha.optimize.regularizers.base import Regularizer
from fedmocha.optimize.regularizers.metric import LowRank, Metric


class Local(Regularizer):
    def value(self, w: Array) -> float:
        return self.lam * float(np.vdot(w, w))

    @property
    def modulus(self) -> float:
        return self.lam

    def conjugate(self, v: Array) -> float:
        return float(np.vdot(v, v)) / (4 * self.lam)

    def prox(self, s: Array, tau: float) -> Array:
        return s / (1 + 2 * tau * self.lam)

    def metric(self) -> Metric:
        return LowRank(0.5 / self.lam, np.empty((len(self.names), 0)), np.empty(0))

    def relationships(self, w: Array) -> Relationships:
        return Relationships(self.names, True, np.ones(len(self.names)))
