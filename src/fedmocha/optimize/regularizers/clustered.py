"""lam · tr(Wᵀ(eta·I + Ω)⁻¹W) over 0 ⪯ Ω ⪯ I of trace `clusters`."""

from collections.abc import Sequence

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.job import Penalty
from fedmocha.optimize.regularizers.spectral import Spectral, squared_spectrum


class Clustered(Spectral):
    def __init__(self, penalty: Penalty, names: Sequence[str], weights: int) -> None:
        self.eta = penalty.eta
        self.clusters = min(penalty.clusters, len(names))
        super().__init__(penalty, names, weights)

    @property
    def modulus(self) -> float:
        return self.lam / (self.eta + 1)

    def conjugate(self, v: Array) -> float:
        squares = squared_spectrum(v)
        return float(self.eta * squares.sum() + squares[: self.clusters].sum()) / (4 * self.lam)

    def _of_spectrum(self, sigma: Array) -> float:
        return self.lam * float((sigma**2 / (self.eta + self._best_omega(sigma))).sum())

    def _shrink(self, sigma: Array, tau: float) -> Array:
        pull = 2 * tau * self.lam
        variance = self.eta + self._fill(sigma, self.eta + pull)
        return variance / (variance + pull)

    def _best_omega(self, sigma: Array) -> Array:
        return self._fill(sigma, self.eta)

    def _metric_of(self, omega: Array) -> Array:
        return (self.eta + omega) / (2 * self.lam)

    def _fill(self, sigma: Array, floor: float) -> Array:
        """The ω in [0, 1] that sum to `clusters` and minimise Σ σ²/(floor + ω)."""
        used = sigma > 1e-12 * sigma.max()
        count = int(used.sum())
        if count <= self.clusters:
            return np.where(used, 1.0, (self.clusters - count) / max(len(sigma) - count, 1))
        # ω = clip(scale · σ − floor), whose sum is linear in the scale between these corners.
        # Equal values are taken together: a large fleet has few distinct ones.
        levels, repeats = sigma[used], np.ones(count)
        if sigma[-1] == sigma[-2]:
            levels, counts = np.unique(levels, return_counts=True)
            repeats = counts.astype(np.float64)
        corners = np.sort(np.concatenate([floor / levels, (floor + 1) / levels]))
        sums = np.clip(corners[:, None] * levels - floor, 0, 1) @ repeats
        return np.clip(float(np.interp(self.clusters, sums, corners)) * sigma - floor, 0, 1)
