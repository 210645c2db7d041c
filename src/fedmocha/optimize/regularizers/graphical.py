"""lam · (tr(WᵀΩW) − d · log det Ω) + ridge · ‖W‖² + l1 · ‖W‖₁ + omega_l1 · ‖Ω‖₁.

This is not jointly convex, so W and the sparse precision Ω take turns. `value`, `conjugate` and
`prox` are those of the terms in W, for the current Ω.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.job import Penalty
from fedmocha.core.relationships import DENSE_ROWS, Relationships
from fedmocha.optimize.regularizers.lasso import graphical_lasso, lasso, precision_cost
from fedmocha.optimize.regularizers.quadratic import Quadratic

MAX_TASKS = DENSE_ROWS


class Graphical(Quadratic):
    alternates = True

    def __init__(self, penalty: Penalty, names: Sequence[str], weights: int) -> None:
        super().__init__(penalty, names, weights)
        self.l1 = penalty.l1
        self.omega_l1 = penalty.omega_l1
        """Unless it is given, it is set at the first refit, from the size of the weights."""
        self.settled = False
        self._last_prox = self._last_gradient = np.zeros((len(names), weights))
        self._adopt(np.eye(len(names)))

    def value(self, w: Array) -> float:
        return super().value(w) + self.l1 * float(np.abs(w).sum())

    def conjugate(self, v: Array) -> float:
        if self.l1:
            # R* is the least of the quadratic's conjugate at V − B over |B| ≤ l1: any B is safe.
            v = v - np.clip(v - self._hessian @ self.gradient(v), -self.l1, self.l1)
        return super().conjugate(v)

    def prox(self, s: Array, tau: float) -> Array:
        if not self.l1:
            return super().prox(s, tau)
        hessian = self._hessian + np.eye(len(s)) / tau
        self._last_prox = lasso(hessian, s / tau, self.l1, self._last_prox)
        return self._last_prox.copy()

    def gradient(self, v: Array) -> Array:
        if not self.l1:
            return super().gradient(v)
        self._last_gradient = lasso(self._hessian, v, self.l1, self._last_gradient)
        return self._last_gradient.copy()

    def refit(self, w: Array, v: Array | None = None, tol: float = 1e-3) -> None:
        tasks, weights = w.shape
        scatter, strength = w @ w.T / weights, self.lam * weights
        if self.omega_l1 is None:
            if not scatter.any():
                self.settled = True
                return
            # The size that chance alone gives to the larger entries of the scatter matrix.
            chance = min(math.sqrt(2 * math.log(tasks + 1) / weights), 0.5)
            self.omega_l1 = strength * chance * float(scatter.diagonal().mean())
        penalty = self.omega_l1 / strength
        omega = graphical_lasso(scatter, penalty, self._omega)
        before, after = (precision_cost(each, scatter, penalty) for each in (self._omega, omega))
        self.settled = strength * (before - after) <= tol * max(self.value(w), strength)
        if after < before:
            self._adopt(omega)

    def relationships(self, w: Array) -> Relationships:
        diagonal = self._omega.diagonal().copy()
        pairs = np.array(np.nonzero(self._omega - np.diag(diagonal)))
        entries = self._omega[pairs[0], pairs[1]]
        return Relationships(self.names, True, diagonal, pairs=pairs, entries=entries)

    def state(self) -> dict[str, Array]:
        return {"omega": self._omega, "omega_l1": np.array(self.omega_l1 or 0.0)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.omega_l1 = self.omega_l1 or float(state["omega_l1"]) or None
        self._adopt(state["omega"])

    def _adopt(self, omega: Array) -> None:
        self._omega = omega
        self._hessian = 2 * (self.lam * omega + self.ridge * np.eye(len(omega)))
        self._use(*np.linalg.eigh(omega))
