"""A device's side of one stage: its dual variables, and its answer to each order."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices, Singles
from fedmocha.core.errors import PeerError
from fedmocha.core.losses import make_loss
from fedmocha.core.messages import Order, Reply, Schema, Stage
from fedmocha.core.metrics import row_losses
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.solver import Solver
from fedmocha.device_agent.weighting import class_weights, row_weights

LONGEST_SOLVE = 600.0
"""Seconds. No order makes a device work for longer."""
_STATES_KEPT = 4
_NO_SINGLES: Singles = np.empty(0, np.float32)
_NO_DOUBLES: Array = np.empty(0)


class State(NamedTuple):
    alpha: Array
    v: Array
    """As the coordinator adds it up from rounded updates. The next one makes up the difference."""


def time_for_work(deadline: float, round_trip: float) -> float:
    """What is left of the deadline after the transfers. On a link so slow that the reply is late
    whatever happens, it is made worth its transfer."""
    left = 0.9 * deadline - round_trip
    return min(left if left >= deadline / 4 else max(deadline, round_trip), LONGEST_SOLVE)


class Work:
    """Keeps the state that the coordinator last named and those that its own replies led to."""

    __slots__ = (
        "_by_class",
        "_everything",
        "_fold",
        "_size",
        "_solver",
        "_start",
        "_targets",
        "stage",
        "states",
    )

    def __init__(
        self,
        stage: Stage,
        schema: Schema,
        solver: Solver,
        targets: Array,
        fold: Indices | None,
        size: int,
    ) -> None:
        self.stage, self._solver, self._targets, self._fold = stage, solver, targets, fold
        self._size = size
        self._by_class = class_weights(targets, schema, stage.balanced)
        outputs, trials = len(targets), len(stage.held_out)
        weights = np.empty((trials, outputs, targets.shape[1]))
        for trial, left_out in enumerate(stage.held_out):
            used = None if fold is None else fold != left_out
            weights[trial] = row_weights(self._by_class, stage.weighting, used)
        every = targets if trials == 1 else np.tile(targets, (trials, 1))
        solver.pose(make_loss(stage.loss, stage.loss_width), every, weights.reshape(every.shape))
        self._everything = tuple(range(len(every)))
        self._start: Array | None = None
        self.states: dict[int, State] = {}

    def latest(self) -> Array | None:
        return next(reversed(self.states.values())).alpha if self.states else self._start

    def inherit(self, before: Array) -> None:
        """Start each trial from its parent's α, which saves local work and nothing else."""
        rows = before.shape[1]  # A refit has the test rows besides, after the others.
        parents = before.reshape(-1, len(self._targets), rows)
        alpha = np.zeros((len(self.stage.parents), *self._targets.shape))
        for trial, parent in enumerate(self.stage.parents):
            if 0 <= parent < len(parents) and rows <= alpha.shape[2]:
                alpha[trial, :, :rows] = parents[parent]
        self._start = alpha.reshape(len(self._everything), -1)
        self._solver.make_feasible(self._start)

    def _origin(self) -> State:
        count = len(self._everything)
        alpha = np.zeros((count, self._targets.shape[1])) if self._start is None else self._start
        return State(alpha, np.zeros((count, self._size)))

    def answer(self, order: Order, state: int, meter: Meter, seed: int) -> Reply:
        """Work on the order, and remember the outcome as `state`."""
        self._check(order)
        base = self.states.get(order.base) if order.base else self._origin()
        if base is None:
            return self._resync(order, state)
        if order.base:
            self._start = None
        stage, solver, problems = self.stage, self._solver, order.problems
        chosen = slice(None) if len(problems) == len(self._everything) else list(problems)
        tau = order.sigma_prime.astype(np.float64) * order.metric
        w = order.w.reshape(len(tau), -1) if order.w.size else np.float32(0)
        taus, known, alpha = tau[:, None], base.v[chosen], base.alpha.copy()
        meter.limit(time_for_work(order.deadline, order.round_trip))
        progress = solver.improve(
            alpha,
            problems,
            w - taus * known,
            tau,
            theta=stage.theta,
            enough=order.enough,  # type: ignore[arg-type]
            max_passes=stage.max_passes or math.inf,
            meter=meter,
            seed=seed,
        )
        v = progress.v
        if stage.gamma < 1:
            alpha = base.alpha + stage.gamma * (alpha - base.alpha)
            v = solver.combine(alpha[chosen])
        delta_v = (v - known).astype(np.float32)
        # The loss is of the very u that the coordinator forms, rounding included.
        scores = solver.scores(w + taus * delta_v)
        losses, probe_loss = solver.losses(problems, scores), _NO_DOUBLES
        if order.probe.size:
            scores = solver.scores(order.probe.reshape(len(tau), -1).astype(np.float64))
            probe_loss = solver.losses(problems, scores)
        acknowledged = base.v.copy()
        acknowledged[chosen] += delta_v
        self._remember(order.base, state, State(alpha, acknowledged))
        return Reply(
            order.id,
            state,
            False,
            delta_v,
            solver.duals(problems, alpha),
            losses,
            progress.passes.astype(np.float32),
            progress.theta.astype(np.float32),
            progress.solved,
            meter.elapsed(),
            probe_loss,
            _NO_SINGLES if self._fold is None or stage.refit else self._validate(problems, scores),
        )

    def _check(self, order: Order) -> None:
        problems, count = order.problems, len(order.problems)
        known = problems == self._everything or (
            count > 0
            and list(problems) == sorted(set(problems))
            and problems[-1] < len(self._everything)
        )
        if not (
            known
            and order.sigma_prime.size == order.metric.size == order.enough.size == count
            and order.w.size in (0, count * self._size)
            and order.probe.size in (0, count * self._size)
        ):
            raise PeerError("an order does not fit the stage that it names")
        factors = order.sigma_prime.tolist() + order.metric.tolist()
        sizes = float(np.add.reduce(order.w, None, np.float64)) + sum(factors) + order.round_trip
        if order.probe.size:
            sizes += float(order.probe.sum(dtype=np.float64))
        if not (math.isfinite(sizes) and min(factors) > 0 and order.deadline > 0):
            raise PeerError(
                "an order holds NaN, infinity, or a step or deadline that is not positive"
            )

    def _remember(self, base: int, name: int, state: State) -> None:
        states = self.states
        if base in states and next(iter(states)) != base:
            # The coordinator has taken this one, so it will name none of its rivals.
            states = self.states = {base: states[base]}
        if len(states) >= _STATES_KEPT:
            del states[list(states)[2]]  # The oldest reply is the likeliest to arrive late.
        states[name] = state

    def _resync(self, order: Order, state: int) -> Reply:
        alpha = self.latest()
        if alpha is None:
            alpha = self._origin().alpha
        v = self._solver.combine(alpha).astype(np.float32)
        self._remember(order.base, state, State(alpha, v.astype(np.float64)))
        dual = self._solver.duals(self._everything, alpha)
        empty = _NO_SINGLES
        return Reply(
            order.id, state, True, v, dual, _NO_DOUBLES, empty, empty, True, 0.0, _NO_DOUBLES, empty
        )

    def _validate(self, problems: tuple[int, ...], scores: Array) -> Singles:
        stage, outputs = self.stage, len(self._targets)
        totals = np.zeros(len(stage.held_out), np.float32)
        for first in range(0, len(problems) - outputs + 1, outputs):
            trial = problems[first] // outputs
            rows = np.flatnonzero(self._fold == stage.held_out[trial])
            if rows.size:
                own, targets = scores[first : first + outputs, rows], self._targets[:, rows]
                losses = row_losses(
                    make_loss(stage.loss, stage.loss_width), own, targets, soft=True
                )
                totals[trial] = losses @ self._by_class[rows] / len(self._by_class)
        return totals

    def arrays(self) -> dict[str, Any]:
        return {
            f"{part}.{name}": array
            for name, state in self.states.items()
            for part, array in state._asdict().items()
        }

    def restore(self, arrays: Mapping[str, Any]) -> None:
        names = [key.removeprefix("alpha.") for key in arrays if key.startswith("alpha.")]
        states = {int(n): State(arrays[f"alpha.{n}"], arrays[f"v.{n}"]) for n in names}
        shape = (len(self._everything), self._targets.shape[1])
        self.states = {name: each for name, each in states.items() if each.alpha.shape == shape}
