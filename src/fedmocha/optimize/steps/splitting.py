"""Douglas–Rachford splitting between the devices' losses and the regularizer."""

import math
from collections.abc import Mapping
from typing import Self

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.job import Stepping
from fedmocha.optimize.steps.anderson import Anderson
from fedmocha.optimize.steps.base import Step, take_rows
from fedmocha.optimize.steps.stand_ins import StandIns
from fedmocha.optimize.tasks import Tasks

_RELAXATION = 1.6
# An update with at most this θ is as good as exact, and is never damped.
_EXACT = 0.1
_LEAST_DAMPING = 0.1
_SWEEPS_TO_STALL = 50
_QUORUM, _QUORUM_IN_TURNS = 0.75, 0.2  # A few whole turns show τ well, and a lap takes long.
# After this many rounds, a sweep no longer waits for devices that have not replied at all.
_PATIENCE = 50
# τ stays within this factor of M_tt, which keeps it finite in single precision.
_TAU_RANGE = 1e9
# A smaller change of τ is not worth the acceleration's history.
_WORTH_CHANGING = math.log(1.4)
_MOST_LAG = math.log(5)
# Rounds with stand-ins for each reply from the whole fleet, and at most for one real round.
_GUESSED_ROUNDS, _MOST_GUESSED_ROUNDS = 60, 4
_MATRICES = ("s", "z", "z_mark", "v_mark")
_NUMBERS = ("metric", "tau", "sweeps", "next_balance", "last_error", "damping")


class Splitting(Step):
    """Keeps S, its prox Z, and one τ for all devices."""

    def __init__(self, stepping: Stepping, tasks: Tasks, shape: tuple[int, int]) -> None:
        super().__init__(stepping, tasks, shape)
        self.s, self.z, self.z_mark, self.v_mark = (np.zeros(shape) for _ in _MATRICES)
        self.metric = tasks.regularizer.first_step(shape[1])
        self.tau = self.metric / float(tasks.sharers.mean())
        self.sweeps = self.last_error = 0.0
        self.next_balance = 2.0
        self.damping = 1.0
        self._gap_mark = math.inf
        self._work, self._closes = np.zeros(shape[0]), 0
        self._anderson = Anderson()
        self._whole: tuple[Array, Array] | None = None
        """This round's change in S, and U, if every device has just answered as good as exactly."""
        self._stand_ins: StandIns | None = None
        self._guesses_due = 0.0

    def stand_in(self, memory: int) -> None:
        if not memory:
            self._stand_ins = None
        elif self._stand_ins is None:
            self._stand_ins = StandIns(len(self.s), self.s.shape[1], memory)

    def reset_row(self, row: int) -> None:
        if self._stand_ins:
            self._stand_ins.known[row] = False

    def queries(self, v: Array) -> tuple[Array, Array, Array]:
        sharers = self.tasks.sharers
        w = 2 * self.z
        w -= self.s
        w += (self.tau * sharers)[:, None] * v
        return w, self.tau / self.metric * sharers, np.full(len(v), self.metric)

    def shared_model(self, v: Array) -> Array:
        return self.z

    def absorb(
        self, rows: Indices | slice, u: Array, v: Array, passes: Array, theta: Array
    ) -> None:
        # Trusting a little work as much as an exact solve stalls the run.
        trust = np.maximum(passes / (passes + 1), 1 - theta)
        self._work[rows] += trust
        trust *= np.where(theta <= _EXACT, 1.0, self.damping)
        # Unlike the textbook's S += ρ·(u − Z), this holds for a late update too.
        step = (self.tau * self.tasks.sharers[rows])[:, None] * v
        step += u
        step -= self.s[rows]
        step *= (_RELAXATION / 2 * trust)[:, None]
        self.s[rows] += step
        whole = isinstance(rows, slice) and self._whole is None and theta.max() <= _EXACT
        self._whole = (step, u) if whole else None
        if self._stand_ins:
            self._stand_ins.learn(np.arange(len(self.s))[rows], u, v, theta <= _EXACT)
            self._guesses_due += _GUESSED_ROUNDS * len(u) / len(self.s)

    def close(self, v: Array, gap: float | None) -> None:
        whole, self._whole = self._whole, None
        if whole and not self.tasks.regularizer.alternates:
            self._anderson.mix(whole[0], self.s)
        else:
            self._anderson.forget()
        self._shrink()
        self._guess_rounds()
        if not self._swept():
            return
        self.sweeps += 1
        if self.sweeps >= self.next_balance:
            self._balance(v, whole and whole[1])
        if gap is not None and self.sweeps % _SWEEPS_TO_STALL == 0:
            factor = 0.7 if gap > 0.98 * self._gap_mark else 1.2
            self.damping, self._gap_mark = min(max(self.damping * factor, _LEAST_DAMPING), 1.0), gap

    def _guess_rounds(self) -> None:
        if self._stand_ins is None:
            return
        rounds, self._guesses_due = divmod(self._guesses_due, 1)
        shares = _RELAXATION / 2 * self._stand_ins.known[:, None]
        for _ in range(min(int(rounds), _MOST_GUESSED_ROUNDS)):
            replies = self._stand_ins.replies(2 * self.z - self.s, self.tau * self.tasks.sharers)
            self.s += shares * (replies - self.s)
            self._shrink()

    def rest(self) -> None:
        self._anderson.forget()

    def _swept(self) -> bool:
        """Whether most devices have done half a pass or more since this last held.

        τ is judged by such sweeps. Rounds would mislead it: there may be many between a slow
        device's updates, and a sliver of work moves v far more than it is let to move Z.
        """
        self._closes += 1
        counted = np.count_nonzero(self._work) if self._closes >= _PATIENCE else len(self._work)
        quorum = _QUORUM_IN_TURNS if self._stand_ins else _QUORUM
        if np.count_nonzero(self._work >= 1 / 3) < quorum * max(counted, 1):
            return False
        self._work[:], self._closes = 0, 0
        return True

    def _shrink(self) -> None:
        tasks = self.tasks
        self.z = tasks.spread(tasks.regularizer.prox(tasks.average(self.s), self.tau))
        self.s[~tasks.members] = self.z[~tasks.members]

    def _balance(self, v: Array, u: Array | None) -> None:
        """Move τ towards the ratio of the two sides' movements, at widening intervals."""
        moved_z = float(np.linalg.norm(self.z - self.z_mark))
        moved_v = float(np.linalg.norm((v - self.v_mark) * self.tasks.sharers[:, None]))
        if moved_z > 0 and moved_v > 0:
            error = math.log(moved_z / moved_v / self.tau)
            # Half way there, or further while τ stays far off on the same side.
            share = 0.9 if error * self.last_error > 0 and abs(error) > math.log(2) else 0.5
            change, self.last_error = share * error, error
            if u is not None and (lag := self._dual_lag(u, v)) is not None:
                change = (change + min(max(lag / 3, -_MOST_LAG), _MOST_LAG)) / 2
            if u is None or abs(change) > _WORTH_CHANGING:
                tau = self.tau * math.exp(change)
                tau = min(max(tau, self.metric / _TAU_RANGE), self.metric * _TAU_RANGE)
                self.s, self.tau = self.z + (self.s - self.z) * (tau / self.tau), tau
                self._anderson.forget()
        self.z_mark, self.v_mark = self.z, v.copy()
        self.next_balance = self.sweeps + max(2, 0.3 * self.sweeps)

    def _dual_lag(self, u: Array, v: Array) -> float | None:
        """The log of how much more of the gap is V's than U's. A larger τ helps V, and harms U."""
        if self.tasks.tied or not self.tasks.members.all():
            return None
        regularizer, slope = self.tasks.regularizer, (self.s - self.z) / self.tau
        at_z = regularizer.value(self.z)
        primal = regularizer.value(u) - at_z - float(np.vdot(u - self.z, slope))
        dual = at_z + regularizer.conjugate(v) - float(np.vdot(self.z, v))
        return math.log(dual / primal) if min(primal, dual) > 0 else None

    def regroup(self, tasks: Tasks, source: Indices) -> None:
        centre = self.z.mean(axis=0)
        self.s, self.z_mark = (take_rows(each, source, centre) for each in (self.s, self.z_mark))
        self.v_mark = take_rows(self.v_mark, source, 0)
        self._work = take_rows(self._work, source, 0)
        if self._stand_ins:
            self._stand_ins.regroup(source)
        self.tasks, self._gap_mark, self._whole = tasks, math.inf, None
        self._anderson.forget()
        self._shrink()

    def inherit(self, parent: Self) -> None:
        self.s, self.tau = parent.s.copy(), parent.tau * self.metric / parent.metric
        self._stand_ins = parent._stand_ins and parent._stand_ins.for_similar_losses()
        self._shrink()

    def state(self) -> dict[str, Array]:
        return {name: np.array(getattr(self, name)) for name in _MATRICES + _NUMBERS}

    def restore(self, state: Mapping[str, Array]) -> None:
        for name in _MATRICES + _NUMBERS:
            setattr(self, name, state[name].copy() if name in _MATRICES else float(state[name]))
