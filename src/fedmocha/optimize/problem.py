"""One convex problem's primal and dual points, and the gap that they prove."""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.core.job import Penalty, Stepping
from fedmocha.core.relationships import Relationships
from fedmocha.core.snapshot import nest, unnest
from fedmocha.optimize.steps.base import Step, take_rows
from fedmocha.optimize.tasks import Tasks

log = logging.getLogger(__name__)

_ROUNDING = 1e-6
_ARRAYS = ("v", "u", "loss", "share", "best")
_NUMBERS = ("best_loss", "primal", "dual", "since_refit")


def relative_gap(primal: float, dual: float) -> float | None:
    if not math.isfinite(primal - dual):
        return None
    return max(primal - dual, 0.0) / primal if primal > 0 else 0.0


class Problem:
    """However stale a row of U or V is, it is a point whose loss or dual share is known."""

    def __init__(
        self,
        penalty: Penalty,
        stepping: Stepping,
        step: type[Step],
        names: Sequence[str],
        members: Mask,
        weights: int,
        classes: int,
    ) -> None:
        self.penalty, self._stepping, self._classes = penalty, stepping, classes
        shape = (len(names), weights)
        self.step = step(stepping, Tasks(penalty, names, members, weights, classes), shape)
        self.tied = self.step.tasks.tied
        self.v, self.u, self.best = np.zeros(shape), np.zeros(shape), np.zeros(shape)
        self.loss = np.full(len(names), np.nan)
        """Each device's loss at its row of `u`; NaN until it is known."""
        self.share = np.zeros(len(names))
        """Each device's share of the dual value; NaN where it starts from a point of its own."""
        self.residual = np.zeros(len(names))
        """How far each row of `v` is from the one that its share is of."""
        self.best_loss = self.primal = math.inf
        self.dual = -math.inf
        self.allowance = 0.0
        """What the last dual value gave up for those residuals."""
        self.since_refit = 0.0

    @property
    def gap(self) -> float | None:
        return relative_gap(self.primal, self.dual)

    @property
    def proven(self) -> bool:
        gap = self.gap
        return gap is not None and gap <= self._stepping.tol and self.step.tasks.regularizer.settled

    def relationships(self) -> Relationships:
        tasks = self.step.tasks
        return tasks.regularizer.relationships(tasks.average(self.model()))

    def model(self) -> Array:
        """The best U so far, or the latest guess while none has been scored by every member."""
        if math.isfinite(self.primal):
            return self.best
        guess = self.step.shared_model(self.v)
        return guess if self.tied else np.where(np.isnan(self.loss)[:, None], guess, self.u)

    def inherit(self, parent: "Problem") -> None:
        self.step.inherit(parent.step)
        self.share[:] = np.nan

    def forget_bounds(self) -> None:
        self.best_loss = self.primal = math.inf
        self.dual = -math.inf

    def distrust(self, rows: int | slice | Mask) -> None:
        """Some figure of these devices' was false. The bounds wait for their next ones."""
        self.share[rows] = self.loss[rows] = np.nan
        self.forget_bounds()

    def _check_bounds(self) -> None:
        excess = self.dual - self.primal
        if excess > 0 and excess > _ROUNDING * (self.primal + np.vdot(abs(self.best), abs(self.v))):
            log.warning("the dual bound is above the primal, so a result was false: resetting both")
            self.distrust(slice(None))

    def reset_row(self, row: int) -> None:
        """The device's rows have changed, and it starts again from a point of its own."""
        self.v[row], self.share[row], self.loss[row] = 0, np.nan, np.nan
        self.residual[row] = 0
        self.step.reset_row(row)
        self.forget_bounds()

    def regroup(self, names: Sequence[str], members: Mask, source: Indices) -> None:
        self.v, self.u, self.best = (take_rows(a, source, 0) for a in (self.v, self.u, self.best))
        self.loss = take_rows(self.loss, source, np.nan)
        self.share = take_rows(self.share, source, 0)
        self.residual = take_rows(self.residual, source, 0)
        tasks = Tasks(self.penalty, names, members, self.v.shape[1], self._classes)
        self.step.regroup(tasks, source)
        self.forget_bounds()

    def propose(self, precision: DTypeLike) -> None:
        """Devices that share a task disagree on u, so have them all score one feasible model."""
        self.u = self.step.shared_model(self.v).astype(precision).astype(np.float64)
        self.loss[:] = np.nan

    def close(self) -> None:
        """Tighten the bounds with this round's updates, and take the coordinator's step."""
        tasks = self.step.tasks
        regularizer = tasks.regularizer
        loss = float(self.loss[tasks.members].sum())
        if math.isfinite(loss):
            primal = loss + regularizer.value(tasks.average(self.u))
            if primal < self.primal:
                self.primal, self.best_loss, self.best = primal, loss, self.u.copy()
        share = float(self.share[tasks.members].sum())
        if math.isfinite(share) and self.step.has_dual:
            self.dual = max(self.dual, share - self._conjugate())
        self._check_bounds()
        if regularizer.alternates:
            self._alternate()
        self.step.close(self.v, self.gap)

    def _conjugate(self) -> float:
        """At least R* of the unquantised V: the root of R* obeys the triangle inequality."""
        tasks, self.allowance = self.step.tasks, 0.0
        value = tasks.regularizer.conjugate(tasks.total(self.v))
        if (lengths := tasks.total(self.residual)).any():
            modulus = tasks.regularizer.modulus
            rest = math.sqrt(lengths @ lengths / (4 * modulus)) if modulus else math.inf
            self.allowance = rest * (2 * math.sqrt(max(value, 0)) + rest) if modulus else rest
        return value + self.allowance

    def _alternate(self) -> None:
        """Refit Ω to the best W, which lowers the joint objective and voids the dual bound."""
        self.since_refit += 1
        gap, tol = self.gap, self._stepping.tol
        due = self.since_refit >= self._stepping.omega_every or (gap is not None and gap <= tol)
        if due and math.isfinite(self.primal) and not self.proven:
            tasks = self.step.tasks
            best = tasks.average(self.best)
            tasks.regularizer.refit(best, tol=tol)
            self.primal = self.best_loss + tasks.regularizer.value(best)
            self.dual, self.since_refit = -math.inf, 0

    def state(self) -> dict[str, Array]:
        state = {name: np.array(getattr(self, name)) for name in _ARRAYS + _NUMBERS}
        state["remainder"] = self.residual.copy()
        state |= nest("step", self.step.state())
        return state | nest("omega", self.step.tasks.regularizer.state())

    def restore(self, state: Mapping[str, Array]) -> None:
        self.residual = state.get("remainder", self.residual).copy()
        for name in _ARRAYS + _NUMBERS:
            setattr(self, name, state[name].copy() if name in _ARRAYS else float(state[name]))
        self.step.tasks.regularizer.restore(unnest("omega", state))
        self.step.restore(unnest("step", state))
        self._check_bounds()
