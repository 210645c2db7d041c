"""A group's side of one stage: its dual variables, and its answer to each request."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Indices, Singles, no_doubles, rows_of
from fedmocha.core.errors import PeerError
from fedmocha.core.losses import make_loss, row_losses
from fedmocha.data.row_hashes import diff, starts_with
from fedmocha.device_agent.client import REQUEST_MISMATCH, Client, MakeSolver, time_for_work
from fedmocha.device_agent.dataset import Dataset
from fedmocha.device_agent.examples import Examples
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.request_checks import MALFORMED_STAGE
from fedmocha.device_agent.softmax import SoftmaxSolver
from fedmocha.device_agent.solver import Solver
from fedmocha.device_agent.solver.group import GroupSolver, Limits
from fedmocha.device_agent.validation import Validation
from fedmocha.methods.dual.compression import UNQUANTISED, Support, models_of, quantised
from fedmocha.methods.dual.messages import DualRequest, DualResult, DualSettings, DualState
from fedmocha.methods.dual.states import State, States
from fedmocha.methods.linear.client import LinearClient
from fedmocha.methods.linear.messages import LinearWeights
from fedmocha.preprocessing.rows import Rows
from fedmocha.preprocessing.transform import MOST_SMALL_CELLS, Transform
from fedmocha.protocol.messages import FitRequest, FitResult, Setup
from fedmocha.protocol.stack import Stack, alike, stacked, take
from fedmocha.protocol.validation import OF_TRIAL

_MOST_GROUP_CELLS = 2**20
_CELLS_FOR_PROBLEMS = 16  # What a row's dual variables take, beside its columns.
_HARM = 0.05  # The share of an update's gain that quantisation may undo.
_STIRRING = 0.25


def _problems_first(array: Any, problems: int) -> Any:
    """From a message's devices × problems × anything, to the solver's order."""
    return array.reshape(len(array), problems, -1).swapaxes(0, 1)


class DualClient(LinearClient):
    request_type, model_types = DualRequest, (LinearWeights, DualState)

    @classmethod
    def groups(
        cls, setup: Setup, datasets: Sequence[Dataset], transforms: Sequence[Transform]
    ) -> list[list[int]]:
        """Small, dense devices go together, as many as keep a round's arrays small."""
        size, alone = transforms[0].size, transforms[0].narrows or setup.loss == "softmax"
        rows = np.array([len(each.table) for each in datasets])
        is_small = (rows * size <= MOST_SMALL_CELLS) & (not alone)
        small = np.flatnonzero(is_small)
        group = np.cumsum(rows[small]) * (size + _CELLS_FOR_PROBLEMS) // _MOST_GROUP_CELLS
        edges = [0, *(np.flatnonzero(np.diff(group)) + 1), len(small)]
        together = [small[start:end].tolist() for start, end in pairwise(edges) if end > start]
        return together + [[each] for each in np.flatnonzero(~is_small).tolist()]

    def __init__(
        self,
        setup: Setup[DualSettings],
        examples: Examples,
        before: Client | None,
        make_solver: MakeSolver | None = None,
    ) -> None:
        super().__init__(setup, examples, before)
        self._settings = settings = setup.payload
        if not (
            isinstance(settings, DualSettings)
            and 0 < settings.gamma <= 1
            and 0 < settings.theta < 1
            and (settings.max_passes is None or settings.max_passes > 0)
        ):
            raise PeerError(MALFORMED_STAGE)
        self._loss = make_loss(setup.loss, setup.loss_width)
        self._support: Support | None = None
        warm, solver = before._leave_to(self) if isinstance(before, DualClient) else (None, None)
        self._solver: GroupSolver = solver or self._new_solver(make_solver)
        self._pose()
        self._validation = Validation(examples, setup.held_out) if setup.tuning else None
        self._start: Array | None = None
        """The α from which a base of 0 starts, if not zero."""
        if warm is not None and before is not None:
            self._inherit(warm, before.examples.starts)

    def _solver_type(self, given: MakeSolver | None) -> Callable[[Rows], Solver]:
        return SoftmaxSolver if self._loss.joint else given or Solver

    def _new_solver(self, make_solver: MakeSolver | None) -> GroupSolver:
        design, transform = self.examples.fitted.design(), self.examples.transforms[0]
        if transform.narrows:
            self._support = Support.of(transform, design)
            design = self._support.narrowed(design)
        return GroupSolver(design, self.examples.starts, self._solver_type(make_solver))

    def _pose(self) -> None:
        examples, trials = self.examples, len(self.setup.held_out)
        classes, sizes = len(examples.targets), self._solver.sizes
        weights = np.empty((trials, *examples.targets.shape))
        for trial, held_out in enumerate(self.setup.held_out):
            used = examples.trained_on(held_out)
            weights[trial] = examples.class_weights * used
            if self.setup.weighting == "device":
                # A row of a shorter history gets no more weight, or it would call for a λ that is
                # too strong for the whole.
                counted = used | self.setup.forward
                counts = np.add.reduceat(counted, examples.starts[:-1], dtype=np.intp)
                weights[trial] /= np.maximum(counts, 1).repeat(sizes)
        # A problem is a trial's one class or, under the softmax, all of them end to end.
        joined_classes = classes if self._loss.joint else 1
        self._problems = trials * classes // joined_classes
        targets = np.tile(examples.targets, (trials, 1)).reshape(self._problems, -1)
        self._solver.pose(self._loss, targets, weights.reshape(targets.shape))
        width = self._support.size if self._support else examples.transforms[0].size
        self._shape, self._size = targets.shape, width * joined_classes
        """Of α, and of one problem's v."""
        self.states = States(sizes * joined_classes)

    def _leave_to(self, heir: "DualClient") -> tuple[Array | None, GroupSolver | None]:
        """Its α and its solver, as far as the next stage has the same design matrix. What is not
        taken is freed before the new matrix is made."""
        warm = solver = None
        same_design = heir.setup.features == self.setup.features
        if same_design and self.examples.has_schemas_of(heir.examples.transforms):
            if max(heir.setup.parents) >= 0:
                warm = self._latest().alpha.reshape(-1, *self.examples.targets.shape)
            if heir.examples is self.examples and (heir._loss, type(heir)) == (
                self._loss,
                type(self),
            ):
                solver, heir._support = self._solver, self._support
        del self._solver, self.states
        return warm, solver

    def _inherit(self, parents: Array, starts: Indices) -> None:
        """Start each trial from its parent's α, which saves local work and nothing else."""
        sizes = np.diff(starts)
        if (sizes > self._solver.sizes).any():
            return
        # Each device may now have its test rows besides, after the others.
        rows = np.arange(starts[-1]) + (self.examples.starts - starts)[:-1].repeat(sizes)
        alpha = np.zeros((len(self.setup.parents), *self.examples.targets.shape))
        for trial, parent in enumerate(self.setup.parents):
            if 0 <= parent < len(parents):
                alpha[trial][:, rows] = parents[parent]
        self._start = alpha.reshape(self._shape)
        self._solver.make_feasible(self._start)

    def _origin(self) -> State:
        members = np.arange(len(self.states.held))
        alpha = np.zeros(self._shape) if self._start is None else self._start
        v = np.zeros((self._problems, len(members), self._size))
        return State(members, alpha, v, no_doubles())

    def _latest(self, members: Indices | None = None) -> State:
        members = np.arange(len(self.states.held)) if members is None else members
        found = [self.states.latest(member) for member in members.tolist()]
        origin = self._origin() if None in found else found[0]
        assert origin is not None
        return self.states.gather(members, [each or origin for each in found])

    def fit(
        self,
        members: Sequence[int],
        requests: Sequence[FitRequest[DualRequest]],
        meters: Sequence[Meter],
        serial: int,
    ) -> Sequence[FitResult[DualResult]]:
        results: list[Any] = [None] * len(members)
        for positions in alike(requests):
            stack = stacked(take(requests, positions))
            bases = self._bases(take(members, positions), stack.whole)
            known = [i for i, base in enumerate(bases) if base]
            if known:
                solved = [positions[i] for i in known]
                devices = np.array(take(members, solved))
                base = self.states.gather(devices, [each for each in bases if each])
                work = stacked(take(stack, known)).whole
                found = self._solve(work, base, take(meters, solved), serial)
                if len(found) == len(members):
                    return found
                for position, result in zip(solved, found, strict=True):
                    results[position] = result
        for position, result in enumerate(results):
            if result is None:
                results[position] = self._resync(members[position], requests[position], serial)
        return results

    def _bases(self, members: Sequence[int], request: Any) -> list[State | None]:
        """The state that each request of a stack builds on; None where there is none."""
        if self._support and request.payload.support != self._support.id:
            return [None]
        self._check(request)
        names, held = request.payload.base.tolist(), self.states.held
        origin = self._origin() if 0 in names else None
        if origin is None and all(held):
            self._start = None
        pairs = zip(members, names, strict=True)
        return [held[member].get(name) if name else origin for member, name in pairs]

    def _check(self, request: Any) -> None:
        asked = request.payload
        problems, count = asked.problems, len(request.id) * len(asked.problems)
        if not (
            problems
            and list(problems) == sorted(set(problems))
            and problems[-1] < self._problems
            and asked.sigma_prime.size == asked.metric.size == asked.gap_tolerance.size == count
            and {asked.w.size, asked.consensus.size} <= {0, count * self._size}
        ):
            raise PeerError(REQUEST_MISMATCH)
        factors = np.concatenate([asked.sigma_prime, asked.metric], axis=None)
        numbers = asked.w, asked.consensus, factors, request.round_trip
        finite = math.isfinite(sum(np.add.reduce(each, None, np.float64) for each in numbers))
        if not (finite and factors.min() > 0 and request.deadline.min() > 0):
            raise PeerError(
                "a request holds NaN, infinity, or a step or deadline that is not positive"
            )

    def _solve(
        self, request: Any, base: State, meters: Sequence[Meter], serial: int
    ) -> Stack[FitResult[Any]]:
        """`request` is the whole of a stack, and so is the result."""
        asked, settings, solver = request.payload, self._settings, self._solver.take(base.members)
        problems, count, devices = asked.problems, len(asked.problems), len(base.members)
        allowed = map(time_for_work, request.deadline.tolist(), request.round_trip.tolist())
        for meter, seconds in zip(meters, allowed, strict=True):
            meter.limit(seconds)
        chosen = slice(None) if count == self._problems else list(problems)
        tau = (asked.sigma_prime.astype(np.float64) * asked.metric).T
        taus, known, alpha, centres = tau[..., None], base.v[chosen], base.alpha.copy(), base.centre
        w = _problems_first(asked.w, count) if asked.w.size else np.float32(0)
        if asked.bits:
            centres = centres.copy() if centres.size else np.zeros(base.v.shape)
            centres[chosen] += w
            w = centres[chosen] + taus * known
        limits = Limits(settings.theta, asked.gap_tolerance.T, settings.max_passes or math.inf)
        progress = solver.improve(
            alpha, problems, w - taus * known, tau, limits, meters, self.seed(serial)
        )
        v = progress.v
        if settings.gamma < 1:
            alpha = base.alpha + settings.gamma * (alpha - base.alpha)
            v = solver.combine(alpha[chosen])
        delta_v, scores, losses = _update(solver, asked, w, taus, v, v - known, progress.scores)
        consensus_loss, residual = np.empty((2, 0, devices))
        if asked.bits:
            left = v - known - delta_v
            residual = np.sqrt(np.vecdot(left, left)) * (1 + 1e-6)
        if asked.consensus.size:
            scores = solver.scores(_problems_first(asked.consensus, count).astype(np.float64))
            consensus_loss = solver.losses(problems, scores)
        acknowledged = base.v.copy()
        acknowledged[chosen] += delta_v
        reached = State(base.members, alpha, acknowledged, centres)
        self.states.remember(asked.base.tolist(), serial, reached)
        update = DualResult(
            state=serial,
            delta_v=np.ascontiguousarray(delta_v.swapaxes(0, 1)),
            dual=solver.duals(problems, alpha).T,
            loss=losses.T,
            passes=progress.passes.T.astype(np.float32),
            theta=progress.theta.T.astype(np.float32),
            consensus_loss=consensus_loss.T,
            validation=self._validate(base.members, problems, scores),
            residual=residual.T.astype(np.float32),
        )
        timing: Any = {
            "seconds": np.array([meter.elapsed() for meter in meters]),
            "solved": progress.solved,
            "theta": np.where(progress.solved, 0.0, progress.theta.max(axis=0)),
        }
        return Stack(FitResult(request.id, update, **timing), devices)

    def _resync(self, member: int, request: FitRequest[DualRequest], serial: int) -> FitResult:
        members = np.array([member])
        alpha = self._latest(members).alpha
        v = self._solver.take(members).combine(alpha).astype(np.float32)
        state = State(members, alpha, v.astype(np.float64), no_doubles())
        self.states.remember([request.payload.base], serial, state)
        columns = self._support.bitmap if self._support else b""
        return FitResult(request.id, DualResult(serial, v[:, 0], columns=columns), resync=True)

    def _validate(self, members: Indices, problems: tuple[int, ...], scores: Array) -> Singles:
        """Members × sums. Those of a trial that was not asked for are 0."""
        examples, held_out = self.examples, self.setup.held_out
        if self._validation is None:
            return np.empty((len(members), 0), np.float32)
        sums = np.zeros((len(members), len(held_out), len(OF_TRIAL)), np.float32)
        rows, sizes = rows_of(examples.starts, members), self._solver.sizes[members]
        folds, owners = examples.folds[rows], np.arange(len(members)).repeat(sizes)
        each = self._problems // len(held_out)
        for first in range(0, len(problems) - each + 1, each):
            trial = problems[first] // each
            if len(left_out := np.flatnonzero(folds == held_out[trial])):
                own = scores[first : first + each].reshape(-1, len(rows))[:, left_out]
                targets, whose = examples.targets[:, rows[left_out]], owners[left_out]
                losses = row_losses(self._loss, own, targets, soft=True, owners=whose)
                sums[:, trial] = self._validation.of_trial(own, losses, rows[left_out])[members]
        return np.hstack([sums, self._validation.of_folds[members]]).reshape(len(members), -1)

    def recall(self, member: int, payload: LinearWeights | DualState) -> LinearWeights | None:
        if isinstance(payload, LinearWeights):
            return payload
        state = self.states.held[member].get(payload.state)
        if state is None or not state.centre.size or payload.tau.size != self._problems:
            return None
        place = int((state.members == member).argmax())
        models = models_of(state.centre[:, place], payload.tau, state.v[:, place])
        by_trial = models.reshape(len(self.setup.held_out), -1)
        return LinearWeights(by_trial[0], unrefitted=by_trial[1:])

    def fitted_scores(self, members: Indices, weights: Array) -> Array:
        if self._support:
            weights = self._support.reduce(weights[0][:, self.examples.transforms[0].used])
        models = weights.reshape(len(members), -1, self._size).swapaxes(0, 1)
        return self._solver.take(members).scores(models).reshape(len(self.examples.targets), -1)

    def state(self) -> dict[str, Any]:
        arrays: dict[str, Any] = {"marks": self.examples.hashes}
        for name, (_, alpha, v, centre) in self.states.held[0].items():
            arrays[f"alpha.{name}"], arrays[f"v.{name}"] = alpha, v[:, 0]
            arrays[f"centre.{name}"] = centre[:, 0] if centre.size else centre
        if self._start is not None and not self.states.held[0]:
            arrays["start"] = self._start
        return arrays

    def restore(self, state: Mapping[str, Any]) -> None:
        held, alone = {}, np.zeros(1, np.intp)
        for key, alpha in state.items():
            if key.startswith("alpha.") and alpha.shape == self._shape:
                name = key.removeprefix("alpha.")
                centre = state.get(f"centre.{name}", no_doubles())
                centre = centre[:, None] if centre.size else centre
                held[int(name)] = State(alone, alpha, state[f"v.{name}"][:, None], centre)
        self.states.held[0] = held

    def carry_over(self, state: Mapping[str, Any]) -> None:
        """Each row that is still there keeps its α."""
        earlier = [each for key, each in state.items() if key.startswith(("start", "alpha."))]
        if not earlier or "marks" not in state:
            return
        before, after = state["marks"], self.examples.hashes
        alpha = earlier[-1].reshape(-1, len(before))
        if starts_with(after, before):
            alpha = np.pad(alpha, ((0, 0), (0, len(after) - len(before))))
        else:
            sources = diff(before, after).sources
            alpha = alpha[:, sources] * (sources >= 0)
        if self.setup.weighting == "device":
            alpha *= len(before) / len(after)
        if (weights := self.examples.cover.weights(len(after))) is not None:
            # If these stayed as they were, v would differ from the last by a few rows alone.
            alpha *= 1 - _STIRRING * np.exp(-weights)
        if alpha.size == math.prod(self._shape):
            self._start = np.ascontiguousarray(alpha).reshape(self._shape)
            self._solver.make_feasible(self._start)


def _update(
    solver: GroupSolver, asked: Any, w: Any, taus: Array, v: Array, change: Array, exact: Array
) -> tuple[Singles, Array, Array]:
    """Δv, with the scores and losses of the very u that the coordinator forms from it. `exact` are
    the scores without quantisation. Where the loss is so steep that quantisation would undo much of
    the work, Δv gets more bits."""
    bits, least = asked.bits or UNQUANTISED, None
    while True:
        delta_v = quantised(change, bits)
        scores = solver.scores(w + taus * delta_v)
        losses = solver.losses(asked.problems, scores)
        if not 0 < asked.bits < UNQUANTISED:
            return delta_v, scores, losses
        if least is None:
            least = solver.losses(asked.problems, exact)
        room = _HARM * np.vecdot(change, change) - np.vecdot(v, delta_v - change)
        harmless = losses - least <= taus[..., 0] * room + asked.gap_tolerance.T
        if (harmless | (bits >= UNQUANTISED)).all():
            return delta_v, scores, losses
        bits = bits + 3 * ~harmless
