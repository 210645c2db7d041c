"""What one stage of a job is to achieve."""

import hashlib
from dataclasses import dataclass

from fedmocha.coordinator.steps import Steps
from fedmocha.core.job import Job
from fedmocha.core.messages import Features, Schema, Stage


@dataclass(frozen=True)
class Goal:
    """Candidates that share a design matrix, each trained once for every fold in `held_out`."""

    candidates: tuple[Job, ...]
    """With nothing left to choose."""
    held_out: tuple[int, ...] = (-1,)
    parents: tuple[int, ...] = (-1,)
    """For each trial, the trial of the stage before to start from."""
    baseline: bool = False
    """It serves the comparison, not the job's own model."""
    refit: bool = False
    """The model is fitted twice in the same rounds: on every row, and without the test rows."""

    @property
    def tuning(self) -> bool:
        return self.held_out != (-1,) and not self.refit

    @property
    def final(self) -> bool:
        return not (self.tuning or self.baseline)

    @property
    def activity(self) -> str:
        if self.baseline:
            return f"{'tuning' if self.tuning else 'fitting'} {self.candidates[0].regularizer}"
        return "tuning" if self.tuning else "training"

    @property
    def features(self) -> Features:
        return features_of(self.candidates[0])


def features_of(job: Job) -> Features:
    assert job.scale is not None
    if job.kernel == "linear":
        return Features(job.scale)
    assert job.width is not None
    return Features(job.scale, job.components, job.width, job.seed)


def stage_for(goal: Goal, schema: Schema, steps: Steps, run: int, place: int) -> Stage:
    """`run` tells this stage from an equal one of another run, whose vectors a device may hold."""
    job = goal.candidates[0]
    assert job.loss is not None
    trials = [(each.regularizer, each.lam, each.ridge, goal.features) for each in goal.candidates]
    digest = hashlib.blake2b(repr((run, place, trials)).encode(), digest_size=7).digest()
    return Stage(
        key=int.from_bytes(digest),
        features=goal.features,
        loss=job.loss,
        loss_width=job.huber_delta if job.loss == "huber" and job.huber_delta else job.smoothing,
        weighting=job.weighting,
        balanced=job.class_weight == "balanced" and bool(schema.classes),
        folds=job.folds,
        held_out=goal.held_out * len(goal.candidates),
        parents=goal.parents,
        gamma=job.gamma if job.method in ("mocha", "cocoa") else 1.0,
        theta=job.theta or steps[job.method].default_theta,
        max_passes=job.max_passes,
        method=job.method,
        refit=goal.refit,
    )
