"""Several problems over the same rows, solved by asking and telling.

Row t of every matrix stands for one holder of data. A round is `ask`, `tell` for whichever answers
there are, however late, and `step`. `certificate` then bounds the distance to the optimum.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fedmocha.core.arrays import Array, Floats, Indices, Mask
from fedmocha.core.job import Penalty, Stepping
from fedmocha.core.snapshot import nest, unnest
from fedmocha.optimize.problem import Problem, relative_gap
from fedmocha.optimize.screening import Known, Move, Products, Queries, Rejections, Updates, screen
from fedmocha.optimize.steps import STEPS, Step, take_rows

# The share of the tolerance that the unfinished subproblems may use up between them. It is small
# because u is off by the root of its local gap, and a regularizer with a corner feels that in full.
_LOCAL_SHARE = 1e-5
# A consensus model doubles a query's size.
_ROUNDS_BETWEEN_CONSENSUS = 3
_MOST_REPLIES_REMEMBERED, _MOST_WEIGHTS_REMEMBERED = 16, 2**23
# Less work than this, in passes, may move nothing by chance. Any round counts for the second.
_TELLING_WORK, _LEAST_WORK = 0.5, 0.01


class Certificate(NamedTuple):
    """The optimum lies between the two values. None is not known yet, or was contradicted."""

    primal: float | None
    dual: float | None
    gap: float | None


def _with_rows(matrix: Array, rows: Indices | slice, values: Array) -> Array:
    if isinstance(rows, slice):
        return values
    matrix[rows] = values
    return matrix


class Optimizer:
    """A row enters the problems with its first update. Until one has, all count as in them."""

    def __init__(
        self,
        penalties: Sequence[Penalty],
        names: Sequence[str],
        weights: int,
        stepping: Stepping | None = None,
        *,
        classes: int = 1,
        step: type[Step] | None = None,
        entered: Mask | None = None,
        precision: DTypeLike = np.float64,
    ) -> None:
        """One problem for each penalty. A row's `weights` are those of its `classes` in turn.
        `precision` is what the queries are rounded to."""
        self._penalties, self._weights, self._precision = penalties, weights, precision
        self._stepping, self._classes = stepping or Stepping(), classes
        self.step_type = step or STEPS[self._stepping.method]
        self.names = list(names)
        self.entered = np.zeros(len(names), bool) if entered is None else entered
        self.problems = self._new_problems()
        self.active = tuple(range(len(penalties)))
        """The problems that are still asked about."""
        self.movement = math.inf
        """How far the last round's updates moved their models, relative to their size. Of rounds
        that did only slivers of work, it is the furthest of several."""
        self._round_work = self._recent_work = self._recent_movement = 0.0
        self.consensus_id, self._consensus_age, self._patience = 0, math.inf, 20.0
        self._moved = self._size = 0.0
        self._newcomers: list[Indices] = []

    def ask(self, rows: Indices) -> Queries:
        problems = [self.problems[number] for number in self.active]
        place = self._place(rows)
        queries = (each.step.queries(each.v) for each in problems)
        w, sigma_prime, metric = (
            np.stack(part, axis=1, dtype=self._precision)[place]
            for part in zip(*queries, strict=True)
        )
        share = (
            0 if self.step_type.exact_work else _LOCAL_SHARE * self._stepping.tol / len(self.names)
        )
        tolerance = np.array([share * max(each.dual, 0) for each in problems], self._precision)
        return Queries(
            rows, self.active, w, sigma_prime, metric, np.broadcast_to(tolerance, metric.shape)
        )

    def v(self, rows: Indices, problems: Iterable[int]) -> Array:
        """Rows × problems × weights."""
        place = self._place(rows)
        return np.stack([self.problems[number].v[place] for number in problems], axis=1)

    def consensus(self) -> tuple[Floats, Mask] | None:
        """Rows that share a model disagree on u, so the primal needs one feasible model that all
        score: rows × problems × weights, and who has yet to. Once a round. It stays the same until
        every member has scored it, or has had long enough to."""
        problems = [self.problems[number] for number in self.active]
        if not problems[0].tied:
            return None
        self._consensus_age += 1
        scored = not np.isnan(problems[0].loss[self._members()]).any()
        if self._consensus_age >= (_ROUNDS_BETWEEN_CONSENSUS if scored else self._patience):
            if not scored and math.isfinite(self._consensus_age):
                self._patience *= 2
            self.consensus_id, self._consensus_age = self.consensus_id + 1, 0
            for problem in problems:
                problem.propose(self._precision)
        models = np.stack([each.u for each in problems], axis=1, dtype=self._precision)
        return models, np.isnan(problems[0].loss)

    def tell(self, updates: Updates) -> Rejections:
        asked, step, tau = updates.asked, self.step_type, updates.asked.tau
        problems, place = [self.problems[n] for n in asked.problems], self._place(asked.rows)
        moves = [
            Move.of(asked.w[:, j], tau[:, j], updates.delta_v[:, j], each.u[place], each.v[place])
            for j, each in enumerate(problems)
        ]
        said = ([getattr(each, name)[place] for each in problems] for name in Known._fields)
        known = Known(*(np.array(part).T for part in said))
        of = Products(*np.array([each.products for each in moves]).transpose(1, 2, 0))
        rejections = screen(updates, known, of, ascends=step.ascends, has_dual=step.has_dual)
        for position, column in np.argwhere(rejections.doubted).tolist():
            problems[column].distrust(asked.rows[position])
        good: Any = slice(None)
        if rejections.reasons:
            good = np.setdiff1d(np.arange(len(asked.rows)), list(rejections.reasons))
        rows, share, loss = asked.rows[good], updates.share[good], updates.loss[good]
        passes, theta, residual = (
            np.broadcast_to(each, tau.shape)[good]
            for each in (updates.passes, updates.theta, updates.residual)
        )
        # A row with nothing to gain has a θ of 1, and is as good as exact.
        local_gap = loss - share + of.uv[good] + np.sqrt(of.uu[good]) * residual
        theta = np.where(local_gap <= 2 * asked.gap_tolerance[good], 0.0, theta)
        taken = self._place(rows)
        for j, (problem, move) in enumerate(zip(problems, moves, strict=True)):
            u, v = move.u[good], move.v[good]
            problem.share[taken], problem.residual[taken] = share[:, j], residual[:, j]
            problem.v = _with_rows(problem.v, taken, v)
            problem.step.absorb(taken, u, v, passes[:, j], theta[:, j])
            if not problem.tied:
                change = u - problem.u[taken]
                self._moved += float(np.vdot(change, change))
                problem.u, problem.loss[taken] = _with_rows(problem.u, taken, u), loss[:, j]
                continue
            self._moved += float(tau[good, j] ** 2 @ of.dd[good, j])
            if updates.consensus_loss is not None:
                scores = updates.consensus_loss[good, j]
                problem.loss[rows[~np.isnan(scores)]] = scores[~np.isnan(scores)]
        self._size += float(of.uu[good].sum())
        self._round_work = float(np.maximum(passes, 1 - theta).max(initial=self._round_work))
        self._newcomers.append(rows)
        return rejections

    def _place(self, rows: Indices) -> Indices | slice:
        """All rows in order are a slice, which copies nothing."""
        return slice(None) if np.array_equal(rows, np.arange(len(self.names))) else rows

    def tell_whole(self, row: int, v: Array) -> None:
        """Take a row's whole v, for every problem. Its share comes with its next update."""
        for problem, own in zip(self.problems, v, strict=True):
            problem.v[row], problem.share[row], problem.residual[row] = own, np.nan, 0
        self._newcomers.append(np.array([row]))

    def step(self) -> None:
        """Tighten the bounds with what was told, and move the models towards each other."""
        members, self.entered = self._members(), self.entered.copy()
        for rows in self._newcomers:
            self.entered[rows] = True
        if (members != self._members()).any():
            self._regroup(np.arange(len(members)))
        if self._size > 0:
            self._note_movement(math.sqrt(self._moved / self._size))
        self._moved, self._size, self._round_work, self._newcomers = 0.0, 0.0, 0.0, []
        for number in self.active:
            self.problems[number].close()

    def _note_movement(self, movement: float) -> None:
        self._recent_movement = max(self._recent_movement, movement)
        self._recent_work += max(self._round_work, _LEAST_WORK)
        if self._recent_work < _TELLING_WORK:
            self.movement = max(self.movement, movement)
        else:
            self.movement = self._recent_movement
            self._recent_work = self._recent_movement = 0.0

    def take_turns(self, in_turns: bool) -> None:
        """Whether most rows are away in any one round."""
        weights = len(self.problems) * len(self.names) * self._weights
        memory = min(_MOST_WEIGHTS_REMEMBERED // max(weights, 1), _MOST_REPLIES_REMEMBERED)
        for number in self.active:
            self.problems[number].step.stand_in(memory if in_turns else 0)

    def keep_to(self, numbers: Iterable[int]) -> None:
        """From now on, ask only about these problems."""
        before, self.active = self.active, tuple(numbers)
        for number in set(before) - set(self.active):
            self.problems[number].step.rest()

    def certificate(self, numbers: Iterable[int] | None = None) -> Certificate:
        """The bounds for the sum of these problems, or of all, over the rows that have entered."""
        problems = self.problems if numbers is None else [self.problems[n] for n in numbers]
        primal, dual = sum(p.primal for p in problems), sum(p.dual for p in problems)
        bounds = (value if math.isfinite(value) else None for value in (primal, dual))
        return Certificate(next(bounds), next(bounds), relative_gap(primal, dual))

    def models(self, numbers: Iterable[int] | None = None) -> Array:
        """The best so far: rows × problems × weights."""
        problems = self.problems if numbers is None else [self.problems[n] for n in numbers]
        return np.stack([problem.model() for problem in problems], axis=1)

    def adaptation(self, number: int) -> float:
        """The τ at which the members' v would take them as far from their mean model as they are:
        how far a newcomer's data should be let to take it."""
        problem = self.problems[number]
        w, v = problem.model()[self.entered], problem.v[self.entered]
        spread, pull = np.linalg.norm(w - w.mean(axis=0)), np.linalg.norm(v - v.mean(axis=0))
        alone = problem.penalty.regularizer == "local" or len(w) == 1 or pull == 0
        assert problem.penalty.lam is not None
        return 1 / (2 * problem.penalty.lam) if alone else float(spread / pull)

    def regroup(self, names: Sequence[str], source: Indices) -> None:
        """Row i was row `source[i]`, or is new where that is -1. Any other row is erased."""
        self.names, self.entered = list(names), take_rows(self.entered, source, 0) > 0
        self._regroup(source)

    def reset_row(self, row: int) -> None:
        """Its data has changed, and its next update is the whole of its v."""
        for problem in self.problems:
            problem.reset_row(row)
        self._consensus_age = self.movement = math.inf

    def _regroup(self, source: Indices) -> None:
        if (source >= 0).any():
            for problem in self.problems:
                problem.regroup(self.names, self._members(), source)
        else:
            self.problems = self._new_problems()
        self._consensus_age = self.movement = math.inf

    def _members(self) -> Mask:
        return self.entered if self.entered.any() else ~self.entered

    def _new_problems(self) -> list[Problem]:
        penalties, names, members = self._penalties, self.names, self._members()
        if not names:  # A regularizer needs a task, even while there is none.
            penalties = [
                replace(p, regularizer="local", graph=None, groups=None) for p in penalties
            ]
            names, members = [""], np.ones(1, bool)
        rest = (self._stepping, self.step_type, names, members, self._weights, self._classes)
        return [Problem(penalty, *rest) for penalty in penalties]

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"active": np.array(self.active, np.int64)}
        for number, problem in enumerate(self.problems):
            state |= nest(str(number), problem.state())
        return state | {"entered": self.entered.copy()}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Restore into an optimiser that was made with the same `entered`."""
        self.active = tuple(state["active"].tolist())
        for number, problem in enumerate(self.problems):
            problem.restore(unnest(str(number), state))
