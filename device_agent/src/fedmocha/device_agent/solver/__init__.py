"""The device's anytime solver."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.losses import Loss
from fedmocha.core.rows import Rows
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.solver.design import Design, frozen
from fedmocha.device_agent.solver.kernels import entries
from fedmocha.device_agent.solver.state import BOOK, Problem, Scratch

TUNE = [0.2, 4.0, 2.0]


class Progress(NamedTuple):
    v: Array
    passes: Array
    theta: Array
    solved: bool


class Solver:
    def __init__(self, rows: Rows) -> None:
        self._design = Design(rows)
        self.row_flops = self._design.flops
        self._work = 0.0

    def pose(self, loss: Loss, targets: Array, weights: Array) -> None:
        self._loss, self._targets, self._weights = loss, frozen(targets), frozen(weights)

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
        design, loss, k = self._design, self._loss, len(problems)
        while self._work * 8 > design.gram_flops and meter.grant() > 0 and max_passes > 20:
            meter.spend(design.extend_gram())
        models = centre + tau[:, None] * design.combine(alpha[list(problems)])
        scores = design.scores(models)
        held = design.held(models, scores)
        meter.spend(3 * k * design.flops)
        books = np.zeros(k, BOOK)
        books["tau"], books["theta"], books["enough"] = tau, theta, enough
        books["least_gap"], books["random"] = np.inf, seed % 2**64
        books["kappa"], books["k2"], books["k3"] = TUNE
        n = design.count
        room = (
            0
            if loss.entropy
            else min(n + 1, 512, (design.size + 2) * (1 if loss.curvature == 0 else 2))
        )
        scratch = Scratch(
            np.empty(n + room, np.int32), np.empty((room + 3, room)), np.zeros(held.shape[1])
        )
        solved = True
        for j, p in enumerate(problems):
            book = books[j]
            problem = Problem(self._targets[p], self._weights[p], alpha[p], scores[j], held[j])
            book["turn_ends"] = min(max_passes, 1e5) * 2 * design.flops
            over = False
            while not over:
                flops = meter.grant()
                if flops == 0:
                    solved = False
                    flops = design.flops / 8
                    book["turn_ends"] = book["work"] + flops
                spent, over = entries.advance(
                    design.layout, design.norms, loss, problem, book, scratch, flops
                )
                meter.spend(spent)
                self._work += spent
        gap = books["gap"]
        bound = gap / np.maximum(gap + np.maximum(books["gain"], 0), 1e-300)
        return Progress(
            design.combine(alpha[list(problems)]), books["work"] / (2 * design.flops), bound, solved
        )

    def make_feasible(self, alpha: Array) -> None:
        loss = self._loss
        sign = self._targets if loss.margin else 1.0
        used = self._weights > 0
        scale = np.where(used, self._weights, 1.0)
        alpha[:] = used * sign * np.clip(alpha * sign, scale * loss.low, scale * loss.high)

    def combine(self, alpha: Array) -> Array:
        return self._design.combine(alpha)

    def scores(self, models: Array) -> Array:
        return self._design.scores(models)

    def losses(self, problems: tuple[int, ...], scores: Array) -> Array:
        return np.array(
            [
                entries.total(
                    self._loss,
                    self._targets[p],
                    self._weights[p],
                    np.ascontiguousarray(scores[j]),
                    False,
                )
                for j, p in enumerate(problems)
            ]
        )

    def duals(self, problems: tuple[int, ...], alpha: Array) -> Array:
        return np.array(
            [
                -entries.total(self._loss, self._targets[p], self._weights[p], alpha[p], True)
                for p in problems
            ]
        )


def warm_up(losses: Iterable[str] = (), sparse: bool = False, dtype: type = np.float64) -> None:
    """Importing this package has compiled the kernels."""
