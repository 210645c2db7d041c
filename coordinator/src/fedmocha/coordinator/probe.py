"""Feasible models for devices to score, where several of them share one task."""

import math
from collections.abc import Sequence

import numpy as np

from fedmocha.coordinator.problem import Problem
from fedmocha.core.arrays import Singles

# A probe doubles an order's size.
_ROUNDS_BETWEEN_PROBES = 3


class Probe:
    """Stays the same until every member has scored it, or has had long enough to."""

    def __init__(self) -> None:
        self.id = 0
        self._age = math.inf
        self._patience = 20.0

    def expire(self) -> None:
        self._age = math.inf

    def models(self, problems: Sequence[Problem], fresh_id: int) -> tuple[Singles, list[bool]]:
        """For this round: devices × problems × weights, and who has yet to score them."""
        first = problems[0]
        self._age += 1
        scored = not np.isnan(first.loss[first.step.coupling.members]).any()
        if self._age >= (_ROUNDS_BETWEEN_PROBES if scored else self._patience):
            if not scored and math.isfinite(self._age):
                self._patience *= 2
            self.id, self._age = fresh_id, 0
            for problem in problems:
                problem.propose()
        models = np.stack([problem.u for problem in problems], axis=1, dtype=np.float32)
        return models, np.isnan(first.loss).tolist()
