"""The solver as a client sees it: for a group of devices, whose rows lie end to end.

On a few rows, a device's own `Solver` would spend its time in Python. So small, dense devices make
their first pass in one compiled call a core, and only those that are not done by then go on with a
solver of their own. Any other device is a group by itself, and goes straight to its solver.

Arrays are problems × rows, or problems × devices, or problems × devices × weights.
"""

import math
from collections.abc import Callable, Sequence
from copy import copy
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask, rows_of, starts_of
from fedmocha.core.losses import Loss
from fedmocha.core.threads import cores, side_by_side
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.solver import Solver, clip_to_domain
from fedmocha.device_agent.solver.attempt import make_scratch
from fedmocha.device_agent.solver.design import Design
from fedmocha.device_agent.solver.schedule import FIRST_FLOPS
from fedmocha.device_agent.solver.spectral import EIGEN_FLOPS, LEAST_ROWS, digest_of, move
from fedmocha.kernels import SOLVER_STATE, compiled
from fedmocha.kernels.state import DONE, DOUBLES, RowLayout, Subproblem, pass_flops
from fedmocha.preprocessing.rows import Rows
from fedmocha.preprocessing.transform import MOST_SMALL_CELLS

_CELLS_A_THREAD = 2**19


class Limits(NamedTuple):
    """When to stop, as `Solver.improve` has them."""

    theta: float
    gap_tolerance: Array
    max_passes: float


class GroupProgress(NamedTuple):
    """As `Progress`, for each device."""

    v: Array
    passes: Array
    theta: Array
    solved: Mask
    scores: Array


class _Spectra(NamedTuple):
    """Each device's eigendecomposition of X'CX, for one set of weights C."""

    values: Array
    vectors: Array
    ready: Mask


class GroupSolver:
    def __init__(self, rows: Rows, starts: Indices, make_solver: Callable[[Rows], Solver]) -> None:
        self.starts, self.sizes = starts, np.diff(starts)
        self._make_solver, self._size = make_solver, rows.matrix.shape[1]
        self._devices: Indices = np.arange(len(self.sizes))
        """Their places in the whole group, which `take` keeps."""
        self._solvers: dict[int, Solver] = {}
        self._spectra: dict[bytes, _Spectra] = {}
        self._alone: Solver | None = None
        large = rows.sparse or self.sizes.max() * self._size > MOST_SMALL_CELLS
        if len(self.sizes) == 1 and (large or make_solver is not Solver):
            self._alone = make_solver(rows)
            return
        self._matrix = np.ascontiguousarray(rows.matrix, np.float64)
        self._norms = np.einsum("ij,ij->i", self._matrix, self._matrix)
        self._longest = Design(self._rows(int(self.sizes.argmax())))

    def pose(self, loss: Loss, targets: Array, weights: Array) -> None:
        self._loss, self._targets, self._weights = loss, targets, weights
        self._whole_size = len(self.sizes)
        self._solvers.clear()
        if self._alone:
            self._alone.pose(loss, targets, weights)
        elif loss.quadratic:
            self._digests = [digest_of(each) for each in weights]
            self._firsts = [self._digests.index(each) for each in self._digests]
            """For each problem, the first that has the same weights."""
            self._spectra = {key: x for key, x in self._spectra.items() if key in self._digests}

    def take(self, members: Indices) -> Self:
        """The solver of some of the devices, which shares what has been learned of each."""
        if np.array_equal(members, self._devices):
            return self
        part, rows = copy(self), rows_of(self.starts, members)
        part._devices, part.sizes = members, self.sizes[members]
        part.starts = starts_of(part.sizes)
        part._matrix, part._norms = self._matrix[rows], self._norms[rows]
        part._targets = self._targets.take(rows, axis=1)
        part._weights = self._weights.take(rows, axis=1)
        return part

    def _span(self, device: int) -> slice:
        return slice(*self.starts[device : device + 2])

    def _rows(self, device: int) -> Rows:
        return Rows(self._matrix[self._span(device)].copy())

    def _solver(self, device: int) -> Solver:
        if self._alone:
            return self._alone
        if (key := int(self._devices[device])) not in self._solvers:
            span = self._span(device)
            solver = self._solvers[key] = self._make_solver(self._rows(device))
            solver.pose(self._loss, self._targets[:, span].copy(), self._weights[:, span].copy())
        return self._solvers[key]

    def improve(
        self,
        alpha: Array,
        problems: tuple[int, ...],
        centre: Array,
        tau: Array,
        limits: Limits,
        meters: Sequence[Meter],
        seed: int,
    ) -> GroupProgress:
        """Improve the rows `problems` of a feasible `alpha`, in place, as `Solver.improve` does."""
        if self._alone:
            own: Any = limits._replace(gap_tolerance=limits.gap_tolerance[:, 0])._asdict()
            v, passes, bounds, solved, scores = self._alone.improve(
                alpha, problems, centre[:, 0], tau[:, 0], **own, meter=meters[0], seed=seed
            )
            return GroupProgress(
                v[:, None], passes[:, None], bounds[:, None], np.array([solved]), scores
            )
        chosen = np.array(problems, np.int64)
        scores, passes, bounds, done = self._first_pass(
            alpha, chosen, centre, tau, limits, meters, seed
        )
        unfinished, in_time = ~done & (passes < limits.max_passes), np.ones(len(meters), bool)
        for device in np.flatnonzero(unfinished.any(axis=0)).tolist():
            left, span = unfinished[:, device], self._span(device)
            if not meters[device].grant() and passes[left, device].all():
                in_time[device] = False  # A solver's least step would make it late.
                continue
            own = alpha[:, span].copy()
            rest = self._solver(device).improve(
                own,
                tuple(chosen[left].tolist()),
                centre[left, device],
                tau[left, device],
                theta=min(limits.theta / bounds[left, device].max(initial=limits.theta), 0.5),
                gap_tolerance=limits.gap_tolerance[left, device],
                max_passes=limits.max_passes - passes[left, device].max(),
                meter=meters[device],
                seed=seed,
            )
            alpha[:, span], scores[left, span], in_time[device] = own, rest.scores, rest.solved
            passes[left, device] += rest.passes
            bounds[left, device] *= rest.theta
        return GroupProgress(self.combine(alpha[chosen]), passes, bounds, in_time, scores)

    def _first_pass(
        self,
        alpha: Array,
        chosen: Indices,
        centre: Array,
        tau: Array,
        limits: Limits,
        meters: Sequence[Meter],
        seed: int,
    ) -> tuple[Array, Array, Array, Mask]:
        """Returns the rows' scores, and each problem's passes, its θ and whether it is done."""
        count, width = len(chosen), self._longest.width
        models = np.ascontiguousarray(centre + tau[..., None] * self.combine(alpha[chosen]))
        scores, bounds = self.scores(models), np.empty(tau.shape)
        states = np.zeros(tau.shape, SOLVER_STATE)
        states["tau"], states["theta"] = tau, limits.theta
        states["gap_tolerance"], states["least_gap"] = limits.gap_tolerance, math.inf
        states["random"] = seed % 2**48 * 1009 + chosen[:, None]
        granted = np.array([each.grant() for each in meters])
        spent = np.zeros(len(meters))
        if self._loss.quadratic and limits.max_passes == math.inf:
            spent = self._solve_directly(alpha, chosen, tau, models, scores, states, granted)
        fixed, one_pass = 4 * width * self.sizes, pass_flops(self._loss, width, self.sizes)
        most = np.minimum(FIRST_FLOPS, limits.max_passes * one_pass)
        turns = np.maximum(np.minimum((granted - spent) / count - fixed, most), 0)
        rows = RowLayout(DOUBLES, width, width, self._matrix), self._norms
        posed = self._loss, chosen, Subproblem(self._targets, self._weights, alpha, scores, models)

        def advance(first: int, end: int, starts: Indices) -> None:
            room = make_scratch(self._longest, self._loss)
            compiled.advance_group(first, end, starts, *rows, *posed, states, room, turns, bounds)

        self._share_out(advance, work=8 * count)
        spent += count * fixed + states["work"].sum(axis=0)
        for meter, flops in zip(meters, spent.tolist(), strict=True):
            meter.spend(flops)
        return scores, states["work"] / one_pass, bounds, states["stage"] == DONE

    def _solve_directly(
        self,
        alpha: Array,
        problems: Indices,
        tau: Array,
        models: Array,
        scores: Array,
        states: Any,
        granted: Array,
    ) -> Array:
        """The squared loss's closed form, on each device that has more rows than weights.
        Returns the flops that each has spent on decompositions."""
        curvature, spent = self._loss.curvature, np.zeros(len(granted))
        firsts = np.take(self._firsts, problems)
        for first in np.unique(firsts).tolist():
            group = np.flatnonzero(firsts == first)
            values, vectors, ready = self._decomposed(first, granted, spent)
            if not ready.any():
                continue
            chosen = problems[group]
            old, weights, before = alpha[chosen], self._weights[chosen], scores[group]
            step = weights * (self._targets[chosen] - before) - curvature * old
            taus = tau[group, :, None]
            moves = move(self.combine(step), taus, curvature, values, vectors)
            step = (step - weights * self.scores(moves)) * (ready.repeat(self.sizes) / curvature)
            moves = taus * self.combine(step)
            shifts = self.scores(moves)
            gain = self._totals(chosen, old, dual=True) - self._totals(
                chosen, old + step, dual=True
            )
            gain -= np.add.reduceat(step * (before + shifts / 2), self.starts[:-1], axis=1)
            better = (gain > 0).repeat(self.sizes, axis=1)
            alpha[chosen], scores[group] = old + step * better, before + shifts * better
            models[group] += moves * (gain > 0)[..., None]
            states["gain"][group] = np.maximum(gain, 0)
            states["work"][group] = ready * 4.0 * (self._longest.width * self.sizes + self._size**2)
        return spent

    def _decomposed(self, problem: int, granted: Array, spent: Array) -> _Spectra:
        """Makes those that a device now has time for, and adds their flops to `spent`."""
        size, weights, devices = self._size, self._weights[problem], self._devices
        used = np.add.reduceat(weights > 0, self.starts[:-1], dtype=np.intp)
        tall = (used > size) & (self.sizes >= LEAST_ROWS)
        if not tall.any():
            return _Spectra(np.empty(0), np.empty(0), tall)
        if (digest := self._digests[problem]) not in self._spectra:
            count = self._whole_size
            blank = np.zeros((count, size)), np.zeros((count, size, size)), np.zeros(count, bool)
            self._spectra[digest] = _Spectra(*blank)
        values, vectors, ready = self._spectra[digest]
        flops = size**2 * (used + EIGEN_FLOPS * size)
        due = np.flatnonzero(tall & ~ready[devices] & (granted - spent > flops))
        if len(due):
            weighed = self._matrix * np.sqrt(weights)[:, None]
            blocks = (weighed[self._span(device)] for device in due.tolist())
            found, vectors[devices[due]] = np.linalg.eigh([block.T @ block for block in blocks])
            values[devices[due]], ready[devices[due]] = np.maximum(found, 0), True
            spent[due] += flops[due]
        return _Spectra(values[devices], vectors[devices], ready[devices])

    def make_feasible(self, alpha: Array) -> None:
        if self._alone:
            self._alone.make_feasible(alpha)
        else:
            clip_to_domain(alpha, self._loss, self._targets, self._weights)

    def combine(self, alpha: Array) -> Array:
        """Each device's X'α."""
        if self._alone:
            return self._alone.combine(alpha)[:, None]
        sums = np.zeros((len(alpha), len(self.sizes), self._size))
        alpha = np.ascontiguousarray(alpha)
        self._share_out(compiled.combine_group, self._matrix, alpha, sums, work=len(alpha) / 8)
        return sums

    def scores(self, models: Array) -> Array:
        """Of each row, under its own device's models."""
        if self._alone:
            return self._alone.scores(models[:, 0])
        if models.shape[1:] != (len(self.sizes), self._size):
            raise ValueError(f"expected a model a device, not an array of shape {models.shape}")
        scores, models = np.empty((len(models), len(self._matrix))), np.ascontiguousarray(models)
        self._share_out(compiled.score_group, self._matrix, models, scores, work=len(models) / 8)
        return scores

    def losses(self, problems: tuple[int, ...], scores: Array) -> Array:
        if self._alone:
            return self._alone.losses(problems, scores)[:, None]
        return self._totals(np.array(problems, np.int64), scores, dual=False)

    def duals(self, problems: tuple[int, ...], alpha: Array) -> Array:
        if self._alone:
            return self._alone.duals(problems, alpha)[:, None]
        chosen = np.array(problems, np.int64)
        return -self._totals(chosen, alpha[chosen], dual=True)

    def _totals(self, problems: Indices, points: Array, *, dual: bool) -> Array:
        sums = np.empty((len(problems), len(self.sizes)))
        posed = self._loss, problems, self._targets, self._weights
        work = len(problems) * (2 if self._loss.entropy else 1 / 8)
        self._share_out(compiled.total_group, *posed, points, dual, sums, work=work)
        return sums

    def _share_out(self, kernel: Callable[..., None], *arguments: Any, work: float) -> None:
        """`work` is about how many times the kernel passes over the rows."""
        parts = int(min(cores(), len(self.sizes), work * self._matrix.size / _CELLS_A_THREAD + 1))
        if parts == 1:
            kernel(0, len(self.sizes), self.starts, *arguments)
            return
        edges = self.starts.searchsorted([len(self._matrix) * i // parts for i in range(parts + 1)])
        side_by_side(
            lambda span: kernel(*span, self.starts, *arguments), list(pairwise(edges.tolist()))
        )
