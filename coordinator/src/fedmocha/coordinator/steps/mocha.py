"""The paper's step: W = ∇R*(V) for the current Ω, which is refitted every few rounds."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from fedmocha.coordinator.coupling import Coupling
from fedmocha.coordinator.steps.base import Step, take_rows
from fedmocha.core.arrays import Array, Indices
from fedmocha.core.job import Job
from fedmocha.core.regularizers import Metric


def sigma_prime(job: Job, metric: Metric) -> Array:
    """Each task's σ′. The two named choices are proven safe; a number may not be."""
    safe = job.gamma * metric.row_sums() / metric.diagonal()
    if job.sigma_prime == "per-task":
        return safe
    return np.full(len(safe), safe.max() if job.sigma_prime == "shared" else job.sigma_prime)


class Mocha(Step):
    def __init__(self, job: Job, coupling: Coupling, shape: tuple[int, int]) -> None:
        super().__init__(job, coupling, shape)
        self.u = np.zeros(shape)
        """The devices' own models. They are a step ahead of ∇R*(V), so Ω is fitted to them."""
        self.since_refit = 0
        self._measure()

    def _measure(self) -> None:
        coupling = self.coupling
        metric = coupling.regularizer.metric()
        self._sigma_prime = coupling.spread(sigma_prime(self.job, metric)) * coupling.sharers
        self._diagonal = coupling.spread(metric.diagonal())

    def orders(self, v: Array) -> tuple[Array, Array, Array]:
        return self.shared_model(v), self._sigma_prime, self._diagonal

    def shared_model(self, v: Array) -> Array:
        coupling = self.coupling
        return coupling.spread(coupling.regularizer.gradient(coupling.total(v)))

    def absorb(self, rows: Indices, u: Array, v: Array, passes: Array, theta: Array) -> None:
        self.u[rows] = u

    def close(self, v: Array, gap: float | None) -> None:
        coupling = self.coupling
        self.since_refit += 1
        if coupling.regularizer.alternates:  # The problem refits these itself, at any round.
            self._measure()
        elif self.since_refit >= self.job.omega_every:
            coupling.regularizer.refit(coupling.average(self.u), coupling.total(v))
            self.since_refit = 0
            self._measure()

    def recouple(self, coupling: Coupling, source: Indices) -> None:
        self.u = take_rows(self.u, source, self.u.mean(axis=0))
        self.coupling = coupling
        self._measure()

    def inherit(self, parent: Self) -> None:
        self.u = parent.u.copy()
        if not self.coupling.regularizer.alternates:
            self.coupling.regularizer.refit(self.coupling.average(self.u))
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
