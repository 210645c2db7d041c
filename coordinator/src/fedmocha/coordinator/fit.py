"""The mathematics of one stage: its problems, the orders they call for, the replies they take."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedmocha.coordinator.batch import CONTRADICTION, Answer, Batch, Known
from fedmocha.coordinator.device import Device
from fedmocha.coordinator.goal import Goal
from fedmocha.coordinator.probe import Probe
from fedmocha.coordinator.problem import Problem, relative_gap
from fedmocha.coordinator.steps import Steps
from fedmocha.coordinator.steps.base import take_rows
from fedmocha.core.arrays import Array, Indices, Mask, Singles
from fedmocha.core.messages import Order, Schema, Stage
from fedmocha.core.schema import outputs
from fedmocha.core.snapshot import nest, unnest
from fedmocha.core.transform import Transform

_NOTHING: Singles = np.empty(0, np.float32)
# The share of the tolerance that the devices' unfinished subproblems may use up between them.
# It is small because a device that idles and then wakes makes v jump, which R* magnifies.
_LOCAL_SHARE = 0.001


def _bounds(problems: Sequence[Problem]) -> tuple[float | None, float | None, float | None]:
    primal, dual = sum(p.primal for p in problems), sum(p.dual for p in problems)
    return (
        primal if math.isfinite(primal) else None,
        dual if math.isfinite(dual) else None,
        relative_gap(primal, dual),
    )


class Fit:
    """Each enrolled device has a row. It enters the problems at its first reply."""

    def __init__(
        self,
        goal: Goal,
        stage: Stage,
        schema: Schema,
        steps: Steps,
        names: list[str],
        entered: Mask,
    ) -> None:
        self.goal, self.stage = goal, stage
        self.step_type = steps[goal.candidates[0].method]
        self.outputs = outputs(schema)
        self.weights = Transform(schema, stage.features).size
        self._set_rows(names, entered)
        self.bases = [0] * len(names)
        self.problems = self._new_problems()
        self.active = tuple(range(len(self.problems)))
        self.validation = np.full((len(names), len(stage.held_out) * goal.tuning), np.nan)
        self.movement = math.inf
        """How far the last round's replies moved their devices' models, relative to their size."""
        self.sigma_prime = 1.0
        self._probe = Probe()

    def _new_problems(self) -> list[Problem]:
        jobs, names, members = self.goal.candidates, self.names, self._members()
        if not names:  # A regularizer needs a task, even while everybody is left out.
            jobs = tuple(replace(job, regularizer="local", graph=None, groups=None) for job in jobs)
            names, members = [""], np.ones(1, bool)
        each = range(len(self.goal.held_out) * self.outputs)
        return [
            Problem(j, self.step_type, names, members, self.weights) for j in jobs for _ in each
        ]

    def _set_rows(self, names: list[str], entered: Mask) -> None:
        self.names, self.entered = names, entered
        self.row = {name: row for row, name in enumerate(names)}

    def _members(self) -> Mask:
        return self.entered if self.entered.any() else ~self.entered

    def inherit(self, before: "Fit") -> None:
        for number, problem in enumerate(self.problems):
            trial, output = divmod(number, self.outputs)
            if (parent := self.stage.parents[trial]) >= 0:
                problem.inherit(before.problems[parent * self.outputs + output])

    def rearrange(self, names: list[str]) -> None:
        """Give exactly these devices a row, erasing the vectors of any other."""
        source = np.array([self.row.get(name, -1) for name in names], np.intp)
        self.bases = [self.bases[row] if row >= 0 else 0 for row in source]
        self.validation = take_rows(self.validation, source, np.nan)
        self._set_rows(names, take_rows(self.entered, source, 0) > 0)
        self._recouple(source)

    def _recouple(self, source: Indices) -> None:
        if (source >= 0).any():
            for problem in self.problems:
                problem.recouple(self.names, self._members(), source)
        else:
            self.problems = self._new_problems()
        for number, problem in enumerate(self.problems):
            if self.names and self.stage.parents[number // self.outputs] >= 0:
                problem.share[source < 0] = np.nan  # One that returns may still start warm.
        self._objective_changed()

    def reset_row(self, name: str) -> None:
        row = self.row[name]
        self.bases[row] = 0
        for problem in self.problems:
            problem.reset_row(row)
        self._objective_changed()

    def _objective_changed(self) -> None:
        self._probe.expire()
        self.movement = math.inf
        if not self.goal.tuning:
            self.active = tuple(range(len(self.problems)))

    def orders(
        self, devices: Sequence[Device], first_id: int, deadline: float, tol: float
    ) -> Iterator[Order]:
        problems = [self.problems[number] for number in self.active]
        w, sigma_prime, metric = (
            np.stack(part, axis=1, dtype=np.float32)
            for part in zip(*(problem.step.orders(problem.v) for problem in problems), strict=True)
        )
        self.sigma_prime = float(sigma_prime.mean())
        share = 0 if self.step_type.exact_work else _LOCAL_SHARE * tol / len(self.names)
        enough = np.array([share * max(problem.dual, 0) for problem in problems], np.float32)
        probes, wanted = _NOTHING, [False] * len(self.names)
        if problems[0].tied:
            probes, wanted = self._probe.models(problems, first_id)
        blank = not w.any()
        for offset, device in enumerate(devices):
            row = self.row[device.name]
            yield Order(
                first_id + offset,
                self.stage.key,
                self.bases[row],
                self.active,
                # A copy, or one unanswered order would keep the whole round's matrix alive.
                _NOTHING if blank else w[row].copy(),
                sigma_prime[row],
                metric[row],
                enough,
                deadline * device.stretch,
                device.round_trip or 0.0,
                self._probe.id,
                probes[row].copy() if wanted[row] else _NOTHING,
            )

    def absorb(
        self, answers: Sequence[Answer], tol: float
    ) -> Iterator[tuple[Batch, dict[int, str]]]:
        """Apply a round's answers. Yields them in batches, with the faults of those rejected."""
        alike: defaultdict[tuple[Any, ...], list[Answer]] = defaultdict(list)
        for answer in answers:
            alike[answer.order.problems, answer.reply.resync, answer.reply.probe_loss.size].append(
                answer
            )
        entered = self.entered.copy()
        self._moved = self._size = 0.0
        for (numbers, resync, _), group in alike.items():
            batch = Batch(group, range(len(self.problems)) if resync else numbers, self.weights)
            rows = np.array([self.row[answer.device.name] for answer in group])
            faults = self._screen(batch, rows)
            good = np.setdiff1d(np.arange(len(group)), list(faults)) if faults else slice(None)
            self._apply(batch, good, rows[good])
            entered[rows[good]] = True
            for position, answer in enumerate(group):
                if position not in faults:
                    self.bases[rows[position]] = answer.reply.state
            yield batch, faults
        if (entered != self.entered).any():
            members, self.entered = self._members(), entered
            if (members != entered).any():
                self._recouple(np.arange(len(entered)))
        if self._size > 0:
            self.movement = math.sqrt(self._moved / self._size)
        if answers:
            for number in self.active:
                self.problems[number].close(tol)

    def _screen(self, batch: Batch, rows: Indices) -> dict[int, str]:
        """The faults of the answers to reject. What an answer contradicts is no longer believed."""
        problems, step = [self.problems[number] for number in batch.problems], self.step_type
        known = Known(
            *(
                np.stack([getattr(p, name)[rows] for p in problems], axis=1)
                for name in Known._fields
            )
        )
        faults, doubted = batch.faults(
            self._ceilings(batch.answers), known, step.ascends, step.has_dual
        )
        for position, column in np.argwhere(doubted).tolist():
            problems[column].distrust(rows[position])
            batch.answers[position].device.last_error = CONTRADICTION
        return faults

    def _ceilings(self, answers: Sequence[Answer]) -> Array:
        devices, by_row = (answer.device for answer in answers), self.stage.weighting == "row"
        return np.array([d.ceiling * (d.rows + d.test_rows if by_row else 1) for d in devices])

    def _apply(self, batch: Batch, good: Indices | slice, rows: Indices) -> None:
        tied = self.problems[0].tied
        current = np.array([a.order.probe_id == self._probe.id for a in batch.answers])[good]
        probed = current & bool(batch.probe_loss.size)
        for column, number in enumerate(batch.problems):
            problem, delta_v = self.problems[number], batch.delta_v[good, column]
            if batch.resync:  # It has no loss to hold its share against, so that waits a round.
                problem.v[rows], problem.share[rows] = delta_v, np.nan
                continue
            problem.share[rows] = batch.dual[good, column]
            problem.v[rows] = v = problem.v[rows] + delta_v
            shift = batch.tau[good, column, None] * delta_v
            u = batch.w[good, column] + shift
            # A device with nothing to gain has a θ of 1, and is as good as exact.
            local_gap = batch.loss[good, column] - problem.share[rows] + np.vecdot(u, v)
            idle = local_gap <= 2 * batch.enough[good, column]
            theta = np.where(idle, 0.0, batch.theta[good, column])
            problem.step.absorb(rows, u, v, batch.passes[good, column], theta)
            change = shift if tied else u - problem.u[rows]
            self._moved += float(np.vdot(change, change))
            self._size += float(np.vdot(u, u))
            if not tied:
                problem.u[rows], problem.loss[rows] = u, batch.loss[good, column]
            elif probed.any():
                problem.loss[rows[probed]] = batch.probe_loss[good, column][probed]
        if batch.validation.size:
            trials = np.unique(np.array(batch.problems) // self.outputs)
            usable = probed if tied else np.ones(len(rows), bool)
            self.validation[np.ix_(rows[usable], trials)] = batch.validation[good][usable][
                :, trials
            ]

    def bounds(self) -> tuple[float | None, float | None, float | None]:
        """The primal value, the dual value and their relative gap, over the members."""
        tuning = self.goal.tuning
        return _bounds([self.problems[n] for n in self.active] if tuning else self.trial(0))

    def trial(self, number: int) -> list[Problem]:
        return self.problems[number * self.outputs : (number + 1) * self.outputs]

    def within(self, tol: float) -> bool:
        gaps = (_bounds(self.trial(number))[2] for number in range(len(self.stage.held_out)))
        settled = all(problem.step.coupling.regularizer.settled for problem in self.problems)
        return all(gap is not None and gap <= tol for gap in gaps) and settled

    def model(self, trial: int = 0) -> Array:
        """Devices × outputs × weights."""
        return np.stack([problem.model() for problem in self.trial(trial)], axis=1)

    def freedom(self) -> Array:
        """For each output, the τ at which the members' v would take them as far from the fleet's
        mean model as they are: how far a newcomer's rows should be let to take it."""
        taus = []
        for problem in self.trial(0):
            w, v = problem.model()[self.entered], problem.v[self.entered]
            spread, pull = np.linalg.norm(w - w.mean(axis=0)), np.linalg.norm(v - v.mean(axis=0))
            alone = problem.job.regularizer == "local" or len(w) == 1 or pull == 0
            assert problem.job.lam is not None
            taus.append(1 / (2 * problem.job.lam) if alone else spread / pull)
        return np.array(taus, np.float64)

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "entered": self.entered.copy(),
            "bases": np.array(self.bases, np.uint64),
            "active": np.array(self.active, np.int64),
            "validation": self.validation.copy(),
        }
        for number, problem in enumerate(self.problems):
            state |= nest(str(number), problem.state())
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        self.bases, self.active = state["bases"].tolist(), tuple(state["active"].tolist())
        self.validation = state["validation"].copy()
        for number, problem in enumerate(self.problems):
            problem.restore(unnest(str(number), state))
