"""The coordinator's step for each baseline."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.job import Stepping
from fedmocha.methods.dual.strategy import DualStrategy
from fedmocha.optimize.steps import Step, take_rows
from fedmocha.optimize.steps.mocha import Mocha
from fedmocha.optimize.tasks import Tasks

# With so small a τ, a device's model u = w + τ·Δv is the w that it was sent.
_NO_TAU = 1e-20


class SdcaStep(Mocha):
    """Sends the paper's w(α) with σ′ = 1: it is β that keeps the steps from overshooting."""

    exact_work = True
    ascends = False

    def __init__(self, stepping: Stepping, tasks: Tasks, shape: tuple[int, int]) -> None:
        super().__init__(replace(stepping, sigma_prime=1.0), tasks, shape)


class SgdStep(Step):
    """Steps by step_size/√round, and takes R's part through its prox, which is never unstable."""

    exact_work = True
    ascends = False
    has_dual = False

    def __init__(self, stepping: Stepping, tasks: Tasks, shape: tuple[int, int]) -> None:
        super().__init__(stepping, tasks, shape)
        self.w, self.descent = np.zeros(shape), np.zeros(shape)
        self.steps = 0

    def queries(self, v: Array) -> tuple[Array, Array, Array]:
        return self.w, np.ones(len(v)), np.full(len(v), _NO_TAU)

    def shared_model(self, v: Array) -> Array:
        return self.w

    def absorb(
        self, rows: Indices | slice, u: Array, v: Array, passes: Array, theta: Array
    ) -> None:
        self.descent[rows] = v

    def close(self, v: Array, gap: float | None) -> None:
        tasks = self.tasks
        self.steps += 1
        size = self.stepping.step_size / math.sqrt(self.steps)
        moved = tasks.average(self.w) + size * tasks.total(self.descent)
        self.w = tasks.spread(tasks.regularizer.prox(moved, size))
        self.descent[:] = 0

    def regroup(self, tasks: Tasks, source: Indices) -> None:
        self.w = take_rows(self.w, source, self.w.mean(axis=0))
        self.descent = take_rows(self.descent, source, 0)
        self.tasks = tasks

    def inherit(self, parent: Self) -> None:
        self.w = parent.w.copy()

    def state(self) -> dict[str, Array]:
        return {"w": self.w.copy(), "steps": np.array(self.steps)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.w, self.steps = state["w"].copy(), int(state["steps"])


class MinibatchStrategy(DualStrategy):
    steps: ClassVar = {"minibatch-sdca": SdcaStep, "minibatch-sgd": SgdStep}
