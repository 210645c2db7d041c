"""The true θ of a device's work, which takes the subproblem's optimum and so a simulator."""

import math
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.losses import Loss
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.device_agent.solver import Progress, Solver
from fedmocha.preprocessing.rows import Rows

_EXACT_THETA = 1e-9
_EXACT_PASSES = 1e5


class MeasuredSolver(Solver):
    """Reports the true θ in place of its bound. The work itself, and its time, do not change."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        self._exact = Solver(rows)

    def pose(self, loss: Loss, targets: Array, weights: Array) -> None:
        super().pose(loss, targets, weights)
        self._exact.pose(loss, targets, weights)

    def improve(
        self, alpha: Array, problems: tuple[int, ...], centre: Array, tau: Array, **limits: Any
    ) -> Progress:
        def cost(point: Array) -> Array:
            v = self.combine(point[list(problems)])
            smooth: Array = ((centre + tau[:, None] / 2 * v) * v).sum(axis=1)
            return smooth - self.duals(problems, point)

        before = cost(alpha)
        progress = super().improve(alpha, problems, centre, tau, **limits)
        best, meter = alpha.copy(), FlopMeter(1.0)
        meter.limit(math.inf)
        self._exact.improve(
            best,
            problems,
            centre,
            tau,
            theta=_EXACT_THETA,
            gap_tolerance=np.zeros(len(problems)),
            max_passes=_EXACT_PASSES,
            meter=meter,
            seed=0,
        )
        least = cost(best)
        possible = np.where(before > least, before - least, np.inf)
        return progress._replace(theta=np.clip((cost(alpha) - least) / possible, 0, 1))
