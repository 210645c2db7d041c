"""The paper's step: W = ∇R*(V) for the current Ω, which is refitted every few rounds."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.job import Stepping
from fedmocha.optimize.regularizers import Metric
from fedmocha.optimize.steps.base import Step, take_rows
from fedmocha.optimize.tasks import Tasks


def sigma_prime(stepping: Stepping, metric: Metric) -> Array:
    """Each task's σ′. The two named choices are proven safe; a number may not be."""
    safe = stepping.gamma * metric.row_sums() / metric.diagonal()
    if stepping.sigma_prime == "per-task":
        return safe
    return np.full(
        len(safe), safe.max() if stepping.sigma_prime == "shared" else stepping.sigma_prime
    )


class Mocha(Step):
    def __init__(self, stepping: Stepping, tasks: Tasks, shape: tuple[int, int]) -> None:
        super().__init__(stepping, tasks, shape)
        self.u = np.zeros(shape)
        """The devices' own models. They are a step ahead of ∇R*(V), so Ω is fitted to them."""
        self.since_refit = 0
        self._measure()

    def _measure(self) -> None:
        tasks = self.tasks
        metric = tasks.regularizer.metric()
        self._sigma_prime = tasks.spread(sigma_prime(self.stepping, metric)) * tasks.sharers
        self._diagonal = tasks.spread(metric.diagonal())

    def queries(self, v: Array) -> tuple[Array, Array, Array]:
        return self.shared_model(v), self._sigma_prime, self._diagonal

    def shared_model(self, v: Array) -> Array:
        tasks = self.tasks
        return tasks.spread(tasks.regularizer.gradient(tasks.total(v)))

    def absorb(
        self, rows: Indices | slice, u: Array, v: Array, passes: Array, theta: Array
    ) -> None:
        self.u[rows] = u

    def close(self, v: Array, gap: float | None) -> None:
        tasks = self.tasks
        self.since_refit += 1
        if tasks.regularizer.alternates:  # The problem refits these itself, at any round.
            self._measure()
        elif self.since_refit >= self.stepping.omega_every:
            tasks.regularizer.refit(tasks.average(self.u), tasks.total(v))
            self.since_refit = 0
            self._measure()

    def regroup(self, tasks: Tasks, source: Indices) -> None:
        self.u = take_rows(self.u, source, self.u.mean(axis=0))
        self.tasks = tasks
        self._measure()

    def inherit(self, parent: Self) -> None:
        self.u = parent.u.copy()
        if not self.tasks.regularizer.alternates:
            self.tasks.regularizer.refit(self.tasks.average(self.u))
            self._measure()

    def state(self) -> dict[str, Array]:
        return {"u": self.u.copy(), "since_refit": np.array(self.since_refit)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.u, self.since_refit = state["u"].copy(), int(state["since_refit"])
        self._measure()


class Cocoa(Mocha):
    """MOCHA without its freedom: every device reaches one θ, and every round waits for them all."""

    default_theta = 0.1
    exact_work = True
