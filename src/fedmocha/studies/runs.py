"""Single simulated runs, as curves of primal suboptimality."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedmocha.coordinator.machine import Coordinator
from fedmocha.core.arrays import Array
from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.job import Job
from fedmocha.core.losses import make_loss
from fedmocha.device_agent.solver import Solver
from fedmocha.device_agent.weighting import class_weights, row_weights
from fedmocha.models.model import Model
from fedmocha.optimize.tasks import Tasks
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.studies.study import Fleet, Record

_REFERENCE_ROUNDS = 2_000
_REFERENCE_MARGIN = 100
_SPACING = 1.03  # From one round that is scored afresh to the next.


@dataclass(frozen=True)
class Reference:
    """A problem with nothing left to choose, and its solution."""

    job: Job
    optimum: float
    weights: int
    """How many weights one device has, over all classes."""

    @classmethod
    def solve(cls, tables: Fleet, job: Job) -> Self:
        if job.regularizer == "graphical":
            raise InputError("this study needs a convex regularizer, which graphical is not")
        job = replace(job, test_fraction=0.0, compare=False, method="splitting", deadline=None)
        tight = replace(
            job, tol=job.tol / _REFERENCE_MARGIN, max_rounds=_REFERENCE_ROUNDS, max_passes=None
        )
        done = simulate(tables, tight, World.instant())
        model = done.model()
        if model is None or not done.dual or done.gap is None or done.gap > job.tol / 5:
            raise FedmochaError("the problem's optimum was not found: raise `lam=` or `tol=`")
        limits = {"tol": job.tol, "max_rounds": job.max_rounds, "max_passes": job.max_passes}
        return cls(replace(done.job, **limits), done.dual, model.weights[0].size)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Curve:
    setting: str
    """What was tuned, in words."""
    rounds: Array
    seconds: Array
    suboptimality: Array
    """That of the best model so far, relative to the optimum."""
    proven: float
    """When the duality gap reached the tolerance; infinite if it did not."""

    def time_to(self, level: float) -> float:
        return float(self.seconds[self.suboptimality <= level].min(initial=math.inf))

    def left_at(self, seconds: float) -> float:
        return float(self.suboptimality[self.seconds <= seconds].min(initial=math.inf))

    def records(self, **labels: str) -> Iterator[Record]:
        for number, time, left in zip(self.rounds, self.seconds, self.suboptimality, strict=True):
            yield {
                **labels,
                "setting": self.setting,
                "round": int(number),
                "seconds": f"{time:.6g}",
                "suboptimality": f"{left:.6g}",
            }


def trace(tables: Fleet, reference: Reference, job: Job, world: World, setting: str = "") -> Curve:
    points: list[tuple[int, float, float]] = []
    objective: Callable[[Model], float] | None = None

    def watch(coordinator: Coordinator) -> None:
        nonlocal objective
        assert coordinator.training is not None
        if coordinator.training.strategy.entered.all():
            primal = coordinator.primal
        elif points and coordinator.round < _SPACING * points[-1][0]:
            return
        elif model := coordinator.model():
            # The coordinator's own value leaves out the devices that have never replied.
            objective = objective or _objective(tables, job, model)
            primal = objective(model)
        else:
            return
        if primal is not None:
            points.append((coordinator.round, coordinator.seconds, primal))

    done = simulate(tables, job, world, watch)
    rounds, seconds, primal = np.array(points or [(done.round, done.seconds, math.inf)]).T
    left = np.minimum.accumulate(primal) / reference.optimum - 1
    return Curve(setting, rounds, seconds, left, done.seconds if done.converged else math.inf)


def _objective(tables: Fleet, job: Job, like: Model) -> Callable[[Model], float]:
    """The objective over every device. One that a model lacks gets the fleet's mean model."""
    transform, solvers = like.transform, []
    for table in tables.values():
        targets = transform.targets(table, None)
        by_class = class_weights(targets, like.schema, like.balanced)
        weights = np.broadcast_to(row_weights(by_class, like.weighting, None), targets.shape)
        solvers.append(Solver(transform.rows(table, None)))
        solvers[-1].pose(make_loss(like.loss, like.loss_width), targets, weights.copy())
    tasks = Tasks(job, list(tables), np.ones(len(tables), bool), transform.size)
    outputs = tuple(range(like.weights.shape[1]))

    def evaluate(model: Model) -> float:
        every = np.array([model.weights_of(n if n in model.positions else None) for n in tables])
        losses = sum(
            solver.losses(outputs, solver.scores(own)).sum()
            for solver, own in zip(solvers, every, strict=True)
        )
        penalties = (tasks.regularizer.value(tasks.average(every[:, c])) for c in outputs)
        return float(losses + sum(penalties))

    return evaluate
