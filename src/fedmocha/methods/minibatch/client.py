"""A device's step on one batch of its rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.device_agent.client import Client, MakeSolver
from fedmocha.device_agent.dataset import Dataset
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.solver import Progress, Solver
from fedmocha.methods.dual.client import DualClient
from fedmocha.methods.dual.messages import DualSettings
from fedmocha.preprocessing.rows import Rows
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.messages import Setup


class _MinibatchSolver(Solver, ABC):
    def __init__(self, rows: Rows, settings: DualSettings) -> None:
        super().__init__(rows)
        self._settings = settings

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
        gap_tolerance: Array,
        max_passes: float,
        meter: Meter,
        seed: int,
    ) -> Progress:
        count, chosen = alpha.shape[1], list(problems)
        size = max(1, int(min(self._settings.batch, count * min(max_passes, 1))))
        batch = np.random.default_rng(seed).choice(count, size, replace=False)
        scores = self.scores(centre + tau[:, None] * self.combine(alpha[chosen]))
        for j, problem in enumerate(problems):
            self._update(problem, alpha[problem], scores[j], tau[j], batch)
        passes = np.full(len(problems), size / count)
        meter.spend(2 * self.row_flops * float(passes.sum()))
        v = self.combine(alpha[chosen])
        return Progress(v, passes, np.ones(len(v)), True, self.scores(centre + tau[:, None] * v))


class SdcaSolver(_MinibatchSolver):
    """Takes b coordinate steps, all from the same w, and keeps β/b of each."""

    def _update(
        self, problem: int, alpha: Array, scores: Array, tau: float, batch: Indices
    ) -> None:
        best = self.respond(problem, alpha, scores, tau * self.norms)
        alpha[batch] += min(self._settings.step_size / len(batch), 1) * (best[batch] - alpha[batch])


class SgdSolver(_MinibatchSolver):
    """Sets α so that v is minus an unbiased subgradient of the device's loss."""

    def _update(
        self, problem: int, alpha: Array, scores: Array, tau: float, batch: Indices
    ) -> None:
        alpha[:] = 0
        alpha[batch] = self.respond(problem, alpha, scores, alpha)[batch] * len(alpha) / len(batch)

    def duals(self, problems: tuple[int, ...], alpha: Array) -> Array:
        return np.zeros(len(problems))


class MinibatchClient(DualClient):
    @classmethod
    def groups(
        cls, setup: Setup, datasets: Sequence[Dataset], transforms: Sequence[Transform]
    ) -> list[list[int]]:
        return Client.groups(setup, datasets, transforms)

    def _solver_type(self, given: MakeSolver | None) -> Callable[[Rows], Solver]:
        kind = SgdSolver if self.setup.method == "minibatch-sgd" else SdcaSolver
        return partial(kind, settings=self._settings)
