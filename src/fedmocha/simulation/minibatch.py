"""The paper's two mini-batch baselines, each a device's work and a coordinator's step.

Devices are charged for their batch alone. Scoring every row, which tells how far a baseline has
come, is free.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np

from fedmocha.coordinator.coupling import Coupling
from fedmocha.coordinator.steps.base import Step, take_rows
from fedmocha.coordinator.steps.mocha import Mocha
from fedmocha.core.arrays import Array, Indices
from fedmocha.core.job import Job
from fedmocha.core.rows import Rows
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.solver import Progress, Solver

# With so small a τ, a device's model u = w + τ·Δv is the w that it was sent.
_NO_TAU = 1e-20


class _BatchSolver(Solver, ABC):
    def __init__(self, rows: Rows, job: Job) -> None:
        super().__init__(rows)
        self.job = job

    @abstractmethod
    def _update(
        self, problem: int, alpha: Array, scores: Array, tau: float, batch: Indices
    ) -> None:
        """Change one problem's α, given the scores of the w that was sent."""

    def improve(
        self,
        alpha: Array,
        problems: tuple[int, ...],
        centre: Array,
        tau: Array,
        *,
        theta: float,
        enough: Array,
        max_passes: float,
        meter: Meter,
        seed: int,
    ) -> Progress:
        count, chosen = alpha.shape[1], list(problems)
        size = max(1, int(min(self.job.batch, count * min(max_passes, 1))))
        batch = np.random.default_rng(seed).choice(count, size, replace=False)
        scores = self.scores(centre + tau[:, None] * self.combine(alpha[chosen]))
        for j, problem in enumerate(problems):
            self._update(problem, alpha[problem], scores[j], tau[j], batch)
        passes = np.full(len(problems), size / count)
        meter.spend(2 * self.row_flops * float(passes.sum()))
        v = self.combine(alpha[chosen])
        return Progress(v, passes, np.ones(len(v)), True, self.scores(centre + tau[:, None] * v))


class SdcaSolver(_BatchSolver):
    """Takes b coordinate steps, all from the same w, and keeps β/b of each."""

    def _update(
        self, problem: int, alpha: Array, scores: Array, tau: float, batch: Indices
    ) -> None:
        best = self.respond(problem, alpha, scores, tau * self.norms)
        alpha[batch] += min(self.job.step_size / len(batch), 1) * (best[batch] - alpha[batch])


class SgdSolver(_BatchSolver):
    """Sets α so that v is minus an unbiased subgradient of the device's loss."""

    def _update(
        self, problem: int, alpha: Array, scores: Array, tau: float, batch: Indices
    ) -> None:
        alpha[:] = 0
        alpha[batch] = self.respond(problem, alpha, scores, alpha)[batch] * len(alpha) / len(batch)

    def duals(self, problems: tuple[int, ...], alpha: Array) -> Array:
        return np.zeros(len(problems))


class SdcaStep(Mocha):
    """Sends the paper's w(α) with σ′ = 1: it is β that keeps the steps from overshooting."""

    exact_work = True
    ascends = False

    def __init__(self, job: Job, coupling: Coupling, shape: tuple[int, int]) -> None:
        super().__init__(replace(job, sigma_prime=1.0), coupling, shape)


class SgdStep(Step):
    """Steps by step_size/√round, and takes R's part through its prox, which is never unstable."""

    exact_work = True
    ascends = False
    has_dual = False

    def __init__(self, job: Job, coupling: Coupling, shape: tuple[int, int]) -> None:
        super().__init__(job, coupling, shape)
        self.w, self.descent = np.zeros(shape), np.zeros(shape)
        self.steps = 0

    def orders(self, v: Array) -> tuple[Array, Array, Array]:
        return self.w, np.ones(len(v)), np.full(len(v), _NO_TAU)

    def shared_model(self, v: Array) -> Array:
        return self.w

    def absorb(self, rows: Indices, u: Array, v: Array, passes: Array, theta: Array) -> None:
        self.descent[rows] = v

    def close(self, v: Array, gap: float | None) -> None:
        coupling = self.coupling
        self.steps += 1
        size = self.job.step_size / math.sqrt(self.steps)
        moved = coupling.average(self.w) + size * coupling.total(self.descent)
        self.w = coupling.spread(coupling.regularizer.prox(moved, size))
        self.descent[:] = 0

    def recouple(self, coupling: Coupling, source: Indices) -> None:
        self.w = take_rows(self.w, source, self.w.mean(axis=0))
        self.descent = take_rows(self.descent, source, 0)
        self.coupling = coupling

    def inherit(self, parent: Self) -> None:
        self.w = parent.w.copy()

    def state(self) -> dict[str, Array]:
        return {"w": self.w.copy(), "steps": np.array(self.steps)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.w, self.steps = state["w"].copy(), int(state["steps"])


BASELINE_STEPS: Mapping[str, type[Step]] = {"minibatch-sdca": SdcaStep, "minibatch-sgd": SgdStep}
BASELINE_SOLVERS: Mapping[str, type[_BatchSolver]] = {
    "minibatch-sdca": SdcaSolver,
    "minibatch-sgd": SgdSolver,
}
