"""lam · tr(WᵀΩW) + ridge · ‖W‖², for an Ω that is small enough to diagonalise."""

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.optimize.regularizers.base import Regularizer
from fedmocha.optimize.regularizers.metric import LowRank, Metric


class Quadratic(Regularizer):
    def _use(self, eigenvalues: Array, basis: Array) -> None:
        """Take Ω as its eigendecomposition."""
        self._basis = basis
        self._curvature = 2 * (self.lam * np.maximum(eigenvalues, 0) + self.ridge)

    def value(self, w: Array) -> float:
        return float(self._curvature @ self._energies(w)) / 2

    def conjugate(self, v: Array) -> float:
        return float((self._energies(v) / self._curvature).sum()) / 2

    def prox(self, s: Array, tau: float) -> Array:
        return self._basis @ ((self._basis.T @ s) / (1 + tau * self._curvature)[:, None])

    def metric(self) -> Metric:
        return LowRank(0.0, self._basis, 1 / self._curvature)

    def _energies(self, w: Array) -> Array:
        return np.asarray(((self._basis.T @ w) ** 2).sum(axis=1))
