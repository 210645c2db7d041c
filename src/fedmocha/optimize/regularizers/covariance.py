"""lam · tr(WᵀΩ⁻¹W) + ridge · ‖W‖² over Ω ⪰ 0 of trace 1, which makes the trace ‖W‖²_nuclear."""

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.optimize.regularizers.spectral import Spectral, squared_spectrum


def _threshold(sigma: Array, softness: float) -> float:
    """The c at which Σ(σ − c)₊ = softness · c, for σ in falling order."""
    return float((sigma.cumsum() / (softness + np.arange(1, len(sigma) + 1))).max())


class Covariance(Spectral):
    @property
    def modulus(self) -> float:
        return self.lam + self.ridge

    def conjugate(self, v: Array) -> float:
        # R* is the least over c of c²/4lam + Σ(σ − c)₊²/4ridge, so any c errs upwards.
        sigma = np.sqrt(squared_spectrum(v))
        without_ridge = float(sigma[0]) ** 2 / (4 * self.lam)
        if self.ridge == 0:
            return without_ridge
        cut = _threshold(sigma, self.ridge / self.lam)
        excess = np.maximum(sigma - cut, 0)
        return min(without_ridge, (cut**2 / self.lam + float(excess @ excess) / self.ridge) / 4)

    def first_step(self, weights: int) -> float:
        # However many tasks there are, Ω's trace is shared by no more directions than W has.
        return float(self._metric_of(np.array(1 / min(len(self.names), weights))))

    def _of_spectrum(self, sigma: Array) -> float:
        return float(self.lam * sigma.sum() ** 2 + self.ridge * (sigma @ sigma))

    def _shrink(self, sigma: Array, tau: float) -> Array:
        divisor = 1 + 2 * tau * self.ridge
        cut = _threshold(sigma, divisor / (2 * tau * self.lam))
        if cut == 0:
            return np.full(len(sigma), 1 / divisor)
        return (1 - cut / np.maximum(sigma, cut)) / divisor

    def _best_omega(self, sigma: Array) -> Array:
        return sigma / float(sigma.sum())

    def _metric_of(self, omega: Array) -> Array:
        return omega / (2 * (self.lam + self.ridge * omega))
