"""Regularizers that depend on W's singular values alone, and learn a covariance Ω.

Everything goes through the Gram matrix of W's shorter side, so the cost is linear in the longer.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.job import Penalty
from fedmocha.core.relationships import Relationships
from fedmocha.optimize.regularizers.base import Regularizer
from fedmocha.optimize.regularizers.metric import LowRank, Metric

# Below this share of the largest, an eigenvalue of a Gram matrix has lost most of its digits.
_FAINT = 1e-12
_FIRST_SMOOTHING = 0.3
_SMOOTHING_DECAY = 0.7
# The smoothing shrinks once it causes this share of the gap.
_SMOOTHING_SHARE = 0.6
_LEAST_SMOOTHING = 1e-9


def _wide(w: Array) -> Array:
    return w if w.shape[0] <= w.shape[1] else w.T


def squared_spectrum(w: Array) -> Array:
    """The squares of W's singular values, largest first."""
    wide = _wide(w)
    return np.asarray(np.maximum(np.linalg.eigvalsh(wide @ wide.T)[::-1], 0))


def _decompose(wide: Array) -> tuple[Array, Array]:
    """Singular values, largest first, and the left singular vectors."""
    squares, basis = np.linalg.eigh(wide @ wide.T)
    return np.sqrt(np.maximum(squares[::-1], 0)), np.ascontiguousarray(basis[:, ::-1])


def _task_directions(w: Array) -> tuple[Array, Array]:
    """The singular values that stand clear of rounding, and their vectors over the tasks."""
    wide = _wide(w)
    sigma, basis = _decompose(wide)
    clear = sigma**2 > _FAINT * sigma[0] ** 2
    sigma, basis = sigma[clear], basis[:, clear]
    return sigma, basis if wide is w else w @ (basis / sigma)


class Spectral(Regularizer):
    def __init__(self, penalty: Penalty, names: Sequence[str], weights: int) -> None:
        super().__init__(penalty, names, weights)
        # The Ω of the paper's step: its leading eigenvectors, and all of its eigenvalues.
        self._basis = np.empty((len(names), 0))
        self._omega = self._best_omega(np.ones(len(names)))
        self._smoothing = _FIRST_SMOOTHING

    @abstractmethod
    def _of_spectrum(self, sigma: Array) -> float:
        """R at these singular values."""

    @abstractmethod
    def _shrink(self, sigma: Array, tau: float) -> Array:
        """The factors by which the prox multiplies these singular values."""

    @abstractmethod
    def _best_omega(self, sigma: Array) -> Array:
        """The eigenvalues of the best Ω, given one singular value a task."""

    @abstractmethod
    def _metric_of(self, omega: Array) -> Array:
        """The eigenvalues of M, given those of Ω."""

    def value(self, w: Array) -> float:
        sigma, basis = _decompose(wide := _wide(w))
        # Roots of rounding errors would add up to a floor under the duality gap.
        faint = sigma**2 < _FAINT * sigma[0] ** 2
        along = basis[:, faint].T @ wide
        sigma[faint] = np.sqrt(np.vecdot(along, along))
        return self._of_spectrum(sigma)

    def prox(self, s: Array, tau: float) -> Array:
        wide = _wide(s)
        sigma, basis = _decompose(wide)
        shrink: Array = (basis * self._shrink(sigma, tau)) @ basis.T
        return shrink @ s if wide is s else s @ shrink

    def metric(self) -> Metric:
        values = self._metric_of(self._omega)
        return LowRank(values[-1], self._basis, values[: self._basis.shape[1]] - values[-1])

    def refit(self, w: Array, v: Array | None = None, tol: float = 1e-3) -> None:
        sigma, basis = _task_directions(w)
        if not sigma.size:
            return
        # A direction that Ω drops can hardly come back, so Ω is smoothed: by as much as the
        # progress so far can hide, and by less as the gap closes.
        self._basis, self._omega = basis, self._smoothed(sigma)
        if v is None:
            return
        pull = sigma / self._metric_of(self._omega)[: len(sigma)]
        caused = self._of_spectrum(sigma) + self.conjugate(np.diag(pull)) - sigma @ pull
        if caused > _SMOOTHING_SHARE * (self.value(w) + self.conjugate(v) - np.vdot(w, v)):
            self._smoothing = max(self._smoothing * _SMOOTHING_DECAY, _LEAST_SMOOTHING)
            self._omega = self._smoothed(sigma)

    def relationships(self, w: Array) -> Relationships:
        sigma, basis = _task_directions(w)
        omega = self._best_omega(self._padded(sigma) if sigma.size else np.ones(len(w)))
        floor = omega[-1] if len(sigma) < len(w) else 0.0
        gains = omega[: len(sigma)] - floor
        factor = basis[:, gains > 0] * np.sqrt(gains[gains > 0])
        return Relationships(self.names, False, np.full(len(w), floor), factor)

    def state(self) -> dict[str, Array]:
        return {"basis": self._basis, "omega": self._omega, "smoothing": np.array(self._smoothing)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self._basis, self._omega = state["basis"], state["omega"]
        self._smoothing = float(state["smoothing"])

    def _smoothed(self, sigma: Array) -> Array:
        return self._best_omega(np.hypot(self._padded(sigma), self._smoothing * sigma[0]))

    def _padded(self, sigma: Array) -> Array:
        return np.pad(sigma, (0, len(self.names) - len(sigma)))
