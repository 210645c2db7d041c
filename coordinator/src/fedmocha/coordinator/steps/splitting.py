"""Douglas–Rachford splitting between the devices' losses and the regularizer."""

import math
from collections.abc import Mapping
from typing import Self

import numpy as np

from fedmocha.coordinator.coupling import Coupling
from fedmocha.coordinator.steps.base import Step, take_rows
from fedmocha.core.arrays import Array, Indices
from fedmocha.core.job import Job

_RELAXATION = 1.6
_MATRICES = ("s", "z", "z_mark", "v_mark")
_NUMBERS = ("metric", "tau", "sweeps", "next_balance")


class Splitting(Step):
    def __init__(self, job: Job, coupling: Coupling, shape: tuple[int, int]) -> None:
        super().__init__(job, coupling, shape)
        self.s, self.z, self.z_mark, self.v_mark = (np.zeros(shape) for _ in _MATRICES)
        self.metric = float(coupling.regularizer.metric().diagonal().mean())
        self.tau = self.metric
        self.sweeps = 0.0
        self.next_balance = 2.0

    def orders(self, v: Array) -> tuple[Array, Array, Array]:
        sharers = self.coupling.sharers
        w = 2 * self.z - self.s + (self.tau * sharers)[:, None] * v
        return w, self.tau / self.metric * sharers, np.full(len(v), self.metric)

    def shared_model(self, v: Array) -> Array:
        return self.z

    def absorb(self, rows: Indices, u: Array, v: Array, passes: Array, theta: Array) -> None:
        relaxation = _RELAXATION * np.maximum(passes / (passes + 1), 1 - theta)
        reflected = u + (self.tau * self.coupling.sharers[rows])[:, None] * v
        self.s[rows] += (relaxation / 2)[:, None] * (reflected - self.s[rows])

    def close(self, v: Array, gap: float | None) -> None:
        self._shrink()
        self.sweeps += 1
        if self.sweeps >= self.next_balance:
            self._balance(v)

    def _shrink(self) -> None:
        coupling = self.coupling
        self.z = coupling.spread(coupling.regularizer.prox(coupling.average(self.s), self.tau))
        self.s[~coupling.members] = self.z[~coupling.members]

    def _balance(self, v: Array) -> None:
        moved_z = float(np.linalg.norm(self.z - self.z_mark))
        moved_v = float(np.linalg.norm((v - self.v_mark) * self.coupling.sharers[:, None]))
        if moved_z > 0 and moved_v > 0:
            tau = math.sqrt(self.tau * moved_z / moved_v)
            self.s = self.z + (self.s - self.z) * (tau / self.tau)
            self.tau = tau
        self.z_mark, self.v_mark = self.z.copy(), v.copy()
        self.next_balance = self.sweeps + max(2, 0.3 * self.sweeps)

    def recouple(self, coupling: Coupling, source: Indices) -> None:
        centre = self.z.mean(axis=0)
        self.s, self.z_mark = (
            take_rows(self.s, source, centre),
            take_rows(self.z_mark, source, centre),
        )
        self.v_mark = take_rows(self.v_mark, source, 0)
        self.coupling = coupling
        self._shrink()

    def inherit(self, parent: Self) -> None:
        self.s, self.tau = parent.s.copy(), parent.tau * self.metric / parent.metric
        self._shrink()

    def state(self) -> dict[str, Array]:
        return {name: np.array(getattr(self, name)) for name in _MATRICES + _NUMBERS}

    def restore(self, state: Mapping[str, Array]) -> None:
        for name in _MATRICES + _NUMBERS:
            setattr(self, name, state[name].copy() if name in _MATRICES else float(state[name]))
