"""Many small devices' solvers as one, for a process that holds them all.

On a few rows, a solver spends its time in Python. Here the first lap of every device is one
compiled call a core, and whoever is not done by then goes on with its own solver.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.core.threads import cores, side_by_side
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.solver import Progress, Solver
from fedmocha.device_agent.solver.attempt import make_scratch
from fedmocha.device_agent.solver.kernels import batches
from fedmocha.device_agent.solver.kernels.jit import load_rest
from fedmocha.device_agent.solver.schedule import FIRST_FLOPS
from fedmocha.device_agent.solver.spectral import move
from fedmocha.device_agent.solver.state import DONE, DOUBLES, SOLVER_STATE, RowLayout, pass_flops

_MOST_FLOPS = 4e4  # Of a product with a device's rows. Past it, Python is not what takes the time.
_CELLS_A_THREAD = 2**22


class BatchSolver(Solver):
    """Its rows are the devices', end to end. What is one a problem has a second axis: devices."""

    def __init__(self, solvers: Sequence[Solver]):
        load_rest()
        self._solvers = solvers
        self._design = max((each._design for each in solvers), key=lambda each: each.count)
        matrices: list[Any] = [each._design.dense for each in solvers]
        self._matrix = np.concatenate(matrices, dtype=np.float64)
        self.starts = np.cumsum([0, *(each._design.count for each in solvers)], dtype=np.int64)
        self._loss = solvers[0]._loss
        self._targets = np.concatenate([each._targets for each in solvers], axis=1)
        self._weights = np.concatenate([each._weights for each in solvers], axis=1)
        self._norms = np.concatenate([each._design.norms for each in solvers])
        self._stacked: dict[int, tuple[Array, Array, Mask]] = {}

    def take_up(self, meters: Sequence[Meter], seeds: Sequence[int]) -> None:
        """Each device's own, for the next call of `improve`."""
        self._meters, self._seeds, self.solved = meters, seeds, [True] * len(meters)

    @staticmethod
    def suits(solver: object) -> bool:
        return (
            type(solver) is Solver
            and solver._design.flops <= _MOST_FLOPS
            and solver._design.dense is not None
            and not solver._experience.needs_newton
        )

    def improve(
        self,
        alpha: Array,
        problems: tuple[int, ...],
        centre: Array,
        tau: Array,
        *,
        theta: float,
        gap_tolerance: Array,
        max_passes: float,
        meter: Meter,
        seed: int,
    ) -> Progress:
        """Each device has its own meter and seed, so the last two are of no use."""
        count, chosen, width = len(problems), np.array(problems, np.int64), self._design.width
        rows, meters = np.diff(self.starts), self._meters
        models = np.ascontiguousarray(centre + tau[..., None] * self.combine(alpha[chosen]))
        scores, bounds, states = (
            self.scores(models),
            np.empty(tau.shape),
            np.zeros(tau.shape, SOLVER_STATE),
        )
        states["tau"], states["theta"], states["gap_tolerance"] = tau, theta, gap_tolerance
        states["least_gap"] = math.inf
        if self._loss.quadratic and max_passes == math.inf:
            self._solve_directly(alpha, problems, tau, models, scores, states)
        states["random"] = np.array([each % 2**48 for each in self._seeds]) * 1009 + chosen[:, None]
        fixed, one_pass = 4 * width * rows, pass_flops(self._loss, width, rows)
        shares = np.array([each.grant() for each in meters]) / count - fixed
        turns = np.maximum(np.minimum(shares, np.minimum(FIRST_FLOPS, max_passes * one_pass)), 0)
        layout, loss = tuple(RowLayout(DOUBLES, width, width, self._matrix)), tuple(self._loss)
        posed = layout, self._norms, loss, chosen, self._targets, self._weights

        def run_pass(span: tuple[int, int], starts: Indices) -> None:
            room = tuple(make_scratch(self._design, self._loss))
            batches.advance(
                span, starts, *posed, alpha, scores, models, states, room, turns, bounds
            )

        self._share_out(run_pass, work=8 * count)
        spent, passes = count * fixed + states["work"].sum(axis=0), states["work"] / one_pass
        for own, flops in zip(meters, spent.tolist(), strict=True):
            own.spend(flops)
        unfinished = (states["stage"] != DONE) & (passes < max_passes)
        for d in np.flatnonzero(unfinished.any(axis=0)).tolist():
            left, span = unfinished[:, d], slice(*self.starts[d : d + 2])
            rest = self._solvers[d].improve(
                (point := alpha[:, span].copy()),
                tuple(chosen[left].tolist()),
                centre[left, d],
                tau[left, d],
                theta=min(theta / bounds[left, d].max(initial=theta), 0.5),
                gap_tolerance=gap_tolerance[left, d],
                max_passes=max_passes - passes[left, d].max(),
                meter=meters[d],
                seed=self._seeds[d],
            )
            alpha[:, span], scores[left, span], self.solved[d] = point, rest.scores, rest.solved
            passes[left, d] += rest.passes
            bounds[left, d] *= rest.theta
        return Progress(self.combine(alpha[chosen]), passes, bounds, all(self.solved), scores)

    def _solve_directly(
        self,
        alpha: Array,
        problems: tuple[int, ...],
        tau: Array,
        models: Array,
        scores: Array,
        states: Any,
    ) -> None:
        """The squared loss's closed form, on each device that has more rows than weights."""
        curvature, rows, size = self._loss.curvature, np.diff(self.starts), self._design.size
        alike: dict[int, list[int]] = {}
        for j, p in enumerate(problems):
            alike.setdefault(self._firsts[p], []).append(j)
        for first, group in alike.items():
            chosen = [problems[j] for j in group]
            values, vectors, ready = self._stacked.get(first) or self._stack_spectra(first)
            if not ready.any():
                continue
            old, weights, before = alpha[chosen], self._weights[chosen], scores[group]
            step = weights * (self._targets[chosen] - before) - curvature * old
            taus = tau[group, :, None]
            moves = move(self.combine(step), taus, curvature, values, vectors)
            step = (step - weights * self.scores(moves)) * (ready.repeat(rows) / curvature)
            moves = taus * self.combine(step)
            shifts = self.scores(moves)
            gain = self._totals(tuple(chosen), old, dual=True)
            gain -= self._totals(tuple(chosen), old + step, dual=True)
            gain -= np.add.reduceat(step * (before + shifts / 2), self.starts[:-1], axis=1)
            better = (gain > 0).repeat(rows, axis=1)
            alpha[chosen], scores[group] = old + step * better, before + shifts * better
            models[group] += moves * (gain > 0)[..., None]
            states["gain"][group] = np.maximum(gain, 0)
            states["work"][group] = ready * (4 * self._design.width * rows + 4.0 * size**2)

    @cached_property
    def _firsts(self) -> list[int]:
        """For each problem, the first that has the same weights."""
        seen: dict[bytes, int] = {}
        return [seen.setdefault(each.tobytes(), p) for p, each in enumerate(self._weights)]

    def _stack_spectra(self, problem: int) -> tuple[Array, Array, Mask]:
        count, size = len(self._solvers), self._design.size
        values, vectors = np.zeros((count, size)), np.zeros((count, size, size))
        ready, waiting = np.zeros(count, bool), False
        for d, (solver, meter) in enumerate(zip(self._solvers, self._meters, strict=True)):
            own = solver._spectra.of_problem[problem] if solver._spectra else None
            if own and own.tall:
                if not own.ready and meter.grant() > own.flops:
                    meter.spend(sum(own.building))
                if own.ready:
                    values[d], vectors[d], ready[d] = own.values, own.vectors, True
                waiting |= not own.ready
        if not waiting:
            self._stacked[problem] = values, vectors, ready
        return values, vectors, ready

    def combine(self, alpha: Array) -> Array:
        sums = np.zeros((len(alpha), len(self._solvers), self._design.size))
        self._share_out(batches.combine, self._matrix, alpha, sums, work=len(alpha) / 8)
        return sums

    def scores(self, models: Array) -> Array:
        if models.shape[1:] != (len(self._solvers), self._design.size):
            raise ValueError(f"expected a model a device, not an array of shape {models.shape}")
        scores, models = np.empty((len(models), len(self._matrix))), np.ascontiguousarray(models)
        self._share_out(batches.score, self._matrix, models, scores, work=len(models) / 8)
        return scores

    def losses(self, problems: tuple[int, ...], scores: Array) -> Array:
        return self._totals(problems, scores, dual=False)

    def duals(self, problems: tuple[int, ...], alpha: Array) -> Array:
        return -self._totals(problems, alpha[list(problems)], dual=True)

    def _totals(self, problems: tuple[int, ...], points: Array, *, dual: bool) -> Array:
        sums, chosen = np.empty((len(problems), len(self._solvers))), np.array(problems, np.int64)
        posed = tuple(self._loss), chosen, self._targets, self._weights
        self._share_out(batches.totals, *posed, points, dual, sums, work=len(problems) / 8)
        return sums

    def _share_out(self, kernel: Callable[..., None], *arguments: Any, work: float) -> None:
        """`work` is about how many times the kernel passes over the rows."""
        parts = int(min(cores(), work * self._matrix.size / _CELLS_A_THREAD + 1))
        edges = self.starts.searchsorted([len(self._matrix) * i // parts for i in range(parts + 1)])
        side_by_side(
            lambda span: kernel(span, self.starts, *arguments), list(pairwise(edges.tolist()))
        )
