"""The paper's matrix M, as the three things that a step needs of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.relationships import DENSE_ROWS


class Metric(Protocol):
    def apply(self, v: Array) -> Array:
        """M · V."""

    def diagonal(self) -> Array: ...

    def row_sums(self) -> Array:
        """Σ|M_tt′| over t′ or, for a large fleet, another diagonal that is no less than M."""


@dataclass(frozen=True, eq=False)
class Operator:
    """An M whose diagonal and row sums are known beforehand."""

    times: Callable[[Array], Array]
    own: Array
    sums: Array

    def apply(self, v: Array) -> Array:
        return self.times(v)

    def diagonal(self) -> Array:
        return self.own

    def row_sums(self) -> Array:
        return self.sums


@dataclass(frozen=True, eq=False)
class LowRank:
    """M = floor · I + basis · diag(gains) · basisᵀ, for orthonormal columns and gains ≥ 0."""

    floor: float
    basis: Array
    gains: Array

    def apply(self, v: Array) -> Array:
        return self.floor * v + self.basis @ (self.gains[:, None] * (self.basis.T @ v))

    def diagonal(self) -> Array:
        return self.floor + self.basis**2 @ self.gains

    def row_sums(self) -> Array:
        if len(self.basis) <= DENSE_ROWS:
            sums: Array = np.abs((self.basis * self.gains) @ self.basis.T).sum(axis=1)
            return self.floor + sums
        sizes = np.abs(self.basis)
        bound, largest = sizes @ (self.gains * sizes.sum(axis=0)), self.gains.max(initial=0)
        # Either is safe, but a mixture of the two is not.
        sums = bound if bound.mean() < largest else np.full(len(bound), largest)
        return self.floor + sums
