"""A device's side of one stage: its dual variables, and its answer to each order."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices, Singles
from fedmocha.core.errors import PeerError
from fedmocha.core.losses import make_loss, row_losses
from fedmocha.core.metrics import Scores, evaluate
from fedmocha.data.row_hashes import diff
from fedmocha.device_agent.client import Client, Factories, time_for_work
from fedmocha.device_agent.dataset import Dataset
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.refine import refine
from fedmocha.device_agent.softmax import SoftmaxSolver
from fedmocha.device_agent.solver import Solver
from fedmocha.device_agent.weighting import class_weights, row_weights
from fedmocha.methods.dual.compression import UNQUANTISED, Support, models_of, quantised
from fedmocha.models.model import Model, model_terms
from fedmocha.preprocessing.rows import Rows
from fedmocha.preprocessing.schema import outputs
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.messages import EvaluateRequest, EvaluateResult, FitRequest, FitResult, Setup

_STATES_KEPT = 4
_HARM = 0.05
_STIRRING = 0.25
_NO_SINGLES: Singles = np.empty(0, np.float32)
_NO_DOUBLES: Array = np.empty(0)


class State(NamedTuple):
    alpha: Array
    v: Array
    """As the coordinator adds it up from rounded updates. The next one makes up the difference."""
    centre: Array
    """Likewise from the orders' changes; empty while it is zero."""


def _weights(offered: Singles, transform: Transform) -> Array:
    if offered.size != outputs(transform.schema) * transform.size:
        raise PeerError("a model does not fit the stage that it names")
    weights = offered.astype(np.float64).reshape(-1, transform.size)
    if not math.isfinite(weights.sum()):
        raise PeerError("a model holds NaN or infinity")
    return weights


class DualClient(Client):
    """Keeps the state that the coordinator last named and those that its own replies led to."""

    __slots__ = (
        "_by_class",
        "_everything",
        "_fold",
        "_rows",
        "_size",
        "_solver",
        "_start",
        "_support",
        "_targets",
        "_test",
        "states",
    )

    def __init__(
        self,
        setup: Setup,
        transform: Transform,
        dataset: Dataset,
        factories: Factories,
        before: Client | None,
    ) -> None:
        super().__init__(setup, transform, dataset, factories, before)
        train, self._test = dataset.labelled(transform)
        rows, fold = dataset.with_test_rows(train, self._test) if setup.refit else (train, None)
        self._rows = slice(None) if rows is None else rows
        warm, solver = before._leave_to(self) if isinstance(before, DualClient) else (None, None)
        loss = make_loss(setup.loss, setup.loss_width)
        if solver is None:
            design = transform.rows(dataset.table, rows)
            self._support = Support.of(transform, design) if transform.narrows else None
            design = self._support.narrowed(design) if self._support else design
            solver = SoftmaxSolver(design) if loss.joint else self._new_solver(design, factories)
        self._solver: Solver = solver
        width = self._support.size if self._support else transform.size
        self._targets = targets = transform.targets(dataset.table, rows)
        if fold is None and max(setup.held_out) >= 0:
            known = before._folds_for(self) if isinstance(before, DualClient) else None
            fold = dataset.splits.folds(rows, targets, setup.folds) if known is None else known
        self._fold, self._by_class = fold, class_weights(targets, transform.schema, setup.balanced)
        classes, trials = len(targets), len(setup.held_out)
        weights = np.empty((trials, classes, targets.shape[1]))
        for trial, left_out in enumerate(setup.held_out):
            used = None if fold is None else fold != left_out
            weights[trial] = row_weights(self._by_class, setup.weighting, used)
        # A problem is a trial's one class or, under the softmax, all of them end to end.
        count = trials if loss.joint else trials * classes
        every = (targets if trials == 1 else np.tile(targets, (trials, 1))).reshape(count, -1)
        solver.pose(loss, every, weights.reshape(every.shape))
        self._everything, self._size = (
            tuple(range(count)),
            width * trials * classes // count,
        )
        self._start: Array | None = None
        self.states: dict[int, State] = {}
        if warm is not None:
            self._inherit(warm)

    def _new_solver(self, rows: Rows, factories: Factories) -> Solver:
        return factories.solver(rows)

    def _leave_to(self, heir: "DualClient") -> tuple[Array | None, Solver | None]:
        """Its α and its solver, as far as the next stage has the same design matrix. What is not
        taken is freed before the new matrix is made."""
        ours, theirs = self.setup, heir.setup
        same = heir.transform.schema is self.transform.schema and theirs.features == ours.features
        warm = self._latest() if same and max(theirs.parents) >= 0 else None
        warm = None if warm is None else warm.reshape(-1, *self._targets.shape)
        solver = (
            self._solver
            if same
            and (theirs.refit, theirs.loss, type(heir)) == (ours.refit, ours.loss, type(self))
            else None
        )
        heir._support = self._support
        del self._solver, self.states
        return warm, solver

    def _folds_for(self, heir: "DualClient") -> Indices | None:
        same = heir.transform.schema is self.transform.schema
        return (
            self._fold
            if same and self._validates and heir.setup.folds == self.setup.folds
            else None
        )

    def _latest(self) -> Array | None:
        return next(reversed(self.states.values())).alpha if self.states else self._start

    def _inherit(self, parents: Array) -> None:
        """Start each trial from its parent's α, which saves local work and nothing else."""
        rows = parents.shape[2]  # A refit has the test rows besides, after the others.
        alpha = np.zeros((len(self.setup.parents), *self._targets.shape))
        for trial, parent in enumerate(self.setup.parents):
            if 0 <= parent < len(parents) and rows <= alpha.shape[2]:
                alpha[trial, :, :rows] = parents[parent]
        self._start = alpha.reshape(len(self._everything), -1)
        self._solver.make_feasible(self._start)

    def _origin(self) -> State:
        count = len(self._everything)
        alpha = np.zeros(self._shape) if self._start is None else self._start
        return State(alpha, np.zeros((count, self._size)), _NO_DOUBLES)

    @property
    def _shape(self) -> tuple[int, int]:
        """Of α."""
        count = len(self._everything)
        return count, self._targets.size * len(self.setup.held_out) // count

    def answer(self, request: FitRequest, state: int, meter: Meter, seed: int) -> FitResult:
        if self._support and request.support != self._support.id:
            return self._resync(request, state)
        self._check(request)
        if request.base and request.base not in self.states:
            return self._resync(request, state)
        meter.limit(time_for_work(request.deadline, request.round_trip))
        reached, result = self._solve(request, self._base(request), state, meter, seed)
        self._remember(request.base, state, reached)
        return result

    def _base(self, request: FitRequest) -> State:
        if not request.base:
            return self._origin()
        self._start = None
        return self.states[request.base]

    @property
    def _validates(self) -> bool:
        return self._fold is not None and not self.setup.refit

    def _solve(
        self, request: FitRequest, base: State, state: int, meter: Meter, seed: int
    ) -> tuple[State, FitResult]:
        """In a batch, each array that is one a problem has a second axis, of devices."""
        setup, solver, problems = self.setup, self._solver, request.problems
        chosen = slice(None) if len(problems) == len(self._everything) else list(problems)
        tau = request.sigma_prime.astype(np.float64) * request.metric
        w: Any = request.w.reshape(*tau.shape, -1) if request.w.size else np.float32(0)
        taus, known, alpha = tau[..., None], base.v[chosen], base.alpha.copy()
        centres = base.centre
        if request.bits:
            centres = centres.copy() if centres.size else np.zeros(base.v.shape)
            centres[chosen] += w
            w = centres[chosen] + taus * known
        progress = solver.improve(
            alpha,
            problems,
            w - taus * known,
            tau,
            theta=setup.theta,
            gap_tolerance=request.gap_tolerance,  # type: ignore[arg-type]
            max_passes=setup.max_passes or math.inf,
            meter=meter,
            seed=seed,
        )
        v = progress.v
        if setup.gamma < 1:
            alpha = base.alpha + setup.gamma * (alpha - base.alpha)
            v = solver.combine(alpha[chosen])
        delta_v, scores, losses = self._update(request, w, taus, v, v - known, progress.scores)
        consensus_loss, residual = _NO_DOUBLES, _NO_SINGLES
        if request.bits:
            left = v - known - delta_v
            residual = (np.sqrt(np.vecdot(left, left)) * (1 + 1e-6)).astype(np.float32)
        if request.consensus.size:
            scores = solver.scores(request.consensus.reshape(*tau.shape, -1).astype(np.float64))
            consensus_loss = solver.losses(problems, scores)
        acknowledged = base.v.copy()
        acknowledged[chosen] += delta_v
        return State(alpha, acknowledged, centres), FitResult(
            request=request.id,
            state=state,
            resync=False,
            delta_v=delta_v,
            dual=solver.duals(problems, alpha),
            loss=losses,
            passes=progress.passes.astype(np.float32),
            theta=progress.theta.astype(np.float32),
            solved=progress.solved,
            seconds=meter.elapsed(),
            consensus_loss=consensus_loss,
            residual=residual,
            validation=self._validate(problems, scores, tau.shape[1:])
            if self._validates
            else _NO_SINGLES,
        )

    def _update(
        self, request: FitRequest, w: Any, taus: Array, v: Array, change: Array, unquantised: Array
    ) -> tuple[Singles, Array, Array]:
        """Δv, with the scores and losses of the very u that the coordinator forms from it. Where
        the loss is so steep that rounding would undo much of the work, it is rounded less."""
        solver, exact = self._solver, None
        bits: Any = request.bits or UNQUANTISED
        while True:
            delta_v = quantised(change, bits)
            scores = solver.scores(w + taus * delta_v)
            losses = solver.losses(request.problems, scores)
            if not 0 < request.bits < UNQUANTISED:
                return delta_v, scores, losses
            if exact is None:
                exact = solver.losses(request.problems, unquantised)
            room = _HARM * np.vecdot(change, change) - np.vecdot(v, delta_v - change)
            harmless = losses - exact <= taus[..., 0] * room + request.gap_tolerance
            if (harmless | (bits >= UNQUANTISED)).all():
                return delta_v, scores, losses
            bits = bits + 3 * ~harmless

    def _check(self, request: FitRequest) -> None:
        problems, count = request.problems, len(request.problems)
        known = problems == self._everything or (
            count > 0
            and list(problems) == sorted(set(problems))
            and problems[-1] < len(self._everything)
        )
        if not (
            known
            and request.sigma_prime.size
            == request.metric.size
            == request.gap_tolerance.size
            == count
            and request.w.size in (0, count * self._size)
            and request.consensus.size in (0, count * self._size)
        ):
            raise PeerError("an order does not fit the stage that it names")
        factors = request.sigma_prime.tolist() + request.metric.tolist()
        sizes = (
            float(np.add.reduce(request.w, None, np.float64)) + sum(factors) + request.round_trip
        )
        if request.consensus.size:
            sizes += float(request.consensus.sum(dtype=np.float64))
        if not (math.isfinite(sizes) and min(factors) > 0 and request.deadline > 0):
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

    def _resync(self, request: FitRequest, state: int) -> FitResult:
        alpha = self._latest()
        if alpha is None:
            alpha = self._origin().alpha
        v = self._solver.combine(alpha).astype(np.float32)
        self._remember(request.base, state, State(alpha, v.astype(np.float64), _NO_DOUBLES))
        columns = self._support.bitmap if self._support else b""
        return FitResult.carrying(request.id, state=state, resync=True, delta_v=v, columns=columns)

    def _validate(self, problems: tuple[int, ...], scores: Array, devices: Any) -> Singles:
        held_out = self.setup.held_out
        totals = np.zeros((len(held_out), *devices), np.float32)
        each = len(self._everything) // len(held_out)
        for first in range(0, len(problems) - each + 1, each):
            trial = problems[first] // each
            rows = np.flatnonzero(self._fold == held_out[trial])
            if rows.size:
                own = scores[first : first + each].reshape(self._targets.shape)[:, rows]
                totals[trial] = self._held_out(own, rows)
        return totals

    def _held_out(self, scores: Array, rows: Indices) -> Any:
        """These rows' part of the device's mean loss."""
        return self._weighed(scores, rows).sum() / len(self._by_class)

    def _weighed(self, scores: Array, rows: Indices, owners: Indices | None = None) -> Array:
        loss = make_loss(self.setup.loss, self.setup.loss_width)
        losses = row_losses(loss, scores, self._targets[:, rows], soft=True, owners=owners)
        return np.asarray(losses * self._by_class[rows])

    def recall(self, offer: EvaluateRequest) -> EvaluateRequest | None:
        state = self.states.get(offer.state)
        if state is None or not state.centre.size or offer.tau.size != len(state.v):
            return None
        models = models_of(state.centre, offer.tau, state.v).reshape(len(self.setup.held_out), -1)
        return replace(offer, weights=models[0], unrefitted=models[1:])

    @classmethod
    def fleets(cls, setup: Setup, transform: Transform, offer: EvaluateRequest, name: str) -> Model:
        weights = _weights(offer.weights, transform)
        adaptation = offer.adaptation.astype(np.float64)
        if adaptation.size not in (0, len(weights)) or not math.isfinite(adaptation.sum()):
            raise PeerError("a model does not fit the stage that it names")
        return Model(
            devices=(name,),
            weights=weights[None],
            adaptation=adaptation if adaptation.size else np.zeros(len(weights)),
            **model_terms(transform.schema, setup),
        )

    def model(self, offer: EvaluateRequest, name: str, meter: Meter) -> Model:
        model = self.fleets(self.setup, self.transform, offer, name)
        return refine(model, self.dataset.table, name, meter) if offer.adaptation.size else model

    def score(self, offer: EvaluateRequest) -> EvaluateResult:
        weights, transform, test = _weights(offer.weights, self.transform), self.transform, None
        if offer.adaptation.size:
            return EvaluateResult(offer.id, None, None)
        if self._test is not None:
            table = self.dataset.table
            tested = _weights(offer.unrefitted, transform) if self.setup.refit else weights
            scores = transform.rows(table, self._test).scores(tested)
            test = self._scores(scores, transform.targets(table, self._test), offer.keep)
        if self._support:
            weights = self._support.reduce(weights[:, transform.used])
        own = self._solver.scores(weights.reshape(-1, self._size)).reshape(self._targets.shape)
        return EvaluateResult(offer.id, self._scores(own, self._targets), test)

    def _scores(self, scores: Array, targets: Array, breakdown: bool = False) -> Scores:
        schema, loss = self.transform.schema, make_loss(self.setup.loss, self.setup.loss_width)
        by_class, gain = (
            class_weights(targets, schema, self.setup.balanced),
            self.transform.target_gain,
        )
        return evaluate(
            loss,
            scores,
            targets,
            by_class,
            classes=bool(schema.classes),
            target_gain=gain,
            floor=self.transform.floor,
            breakdown=breakdown,
        )

    def arrays(self) -> dict[str, Any]:
        arrays = {
            f"{part}.{name}": array
            for name, state in self.states.items()
            for part, array in state._asdict().items()
        }
        if self._start is not None and not self.states:
            arrays["start"] = self._start
        return arrays | {"marks": self.dataset.hashes[self._rows]}

    def carry_over(self, arrays: Mapping[str, Any]) -> None:
        """Each row that is still there keeps its α."""
        earlier = [each for key, each in arrays.items() if key.startswith(("start", "alpha."))]
        if not earlier or "marks" not in arrays:
            return
        sources = diff(arrays["marks"], self.dataset.hashes[self._rows]).sources
        alpha = earlier[-1].reshape(-1, len(arrays["marks"]))[:, sources] * (sources >= 0)
        if self.setup.weighting == "device":
            alpha *= len(arrays["marks"]) / len(sources)
        if (weights := self.dataset.cover.weights(len(sources))) is not None:
            # If these stayed as they were, v would differ from the last by a few rows alone.
            alpha *= 1 - _STIRRING * np.exp(-weights)
        if alpha.size == math.prod(self._shape):
            self._start = np.ascontiguousarray(alpha).reshape(self._shape)
            self._solver.make_feasible(self._start)

    def restore(self, arrays: Mapping[str, Any]) -> None:
        names = [key.removeprefix("alpha.") for key in arrays if key.startswith("alpha.")]
        states = {
            int(n): State(
                arrays[f"alpha.{n}"], arrays[f"v.{n}"], arrays.get(f"centre.{n}", _NO_DOUBLES)
            )
            for n in names
        }
        self.states = {
            name: each for name, each in states.items() if each.alpha.shape == self._shape
        }
