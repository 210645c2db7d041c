"""What one stage of a job is to achieve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fedmocha.core.arrays import Array
from fedmocha.core.job import Job
from fedmocha.protocol.messages import Payload, Setup
from fedmocha.protocol.outline import Features, Schema

# Scores on held-out rows settle long before the objective does.
_TUNING_TOL = 0.02
_BASELINE_TOL = 0.005


@dataclass(frozen=True)
class Size:
    """Of the fleet when training started."""

    devices: int
    rows: int


class Choice(NamedTuple):
    """The options that tuning settles."""

    regularizer: str
    scale: str | None
    width: float | None
    lam: float | None
    ridge: float | None
    shared: float | None = None
    intercept_ridge: float | None = None
    trend: bool | None = None
    model: str = "linear"


def choice_of(job: Job) -> Choice:
    return Choice(*(getattr(job, name) for name in Choice._fields))


class SearchState(NamedTuple):
    """All that a method may choose its next stage by."""

    schema: Schema
    size: Size
    scores: Mapping[Choice, Array]
    """Of every candidate so far: blocks of time × device numbers. NaN where there is none."""
    previous: Sequence[Choice]
    """The candidates of the stage that has just ended."""
    hurried: bool
    """No rounds are left for tuning."""
    baseline: str | None
    forward: bool
    """The rows have a clock."""
    wide: bool = False
    """A stage takes days, so they are to be few."""


@dataclass(frozen=True)
class Stage:
    """Candidates that share a design matrix, each trained once for every fold in `held_out`."""

    candidates: tuple[Job, ...]
    """With nothing left to choose."""
    held_out: tuple[int, ...] = (-1,)
    parents: tuple[int, ...] = (-1,)
    """For each trial, the trial of the stage before to start from."""
    baseline: str | None = None
    """The one that it serves, if not the job's own model."""
    refit: bool = False
    """The model is fitted twice in the same rounds: on every row, and without the test rows."""
    quantised: bool = False
    """Its vectors may be, to save bytes."""
    method: str = ""
    """Its name in the registry. The plan fills it in, unless the method names another."""
    forward: bool = False
    """Its folds are blocks of time, and twice as many. A trial has only the rows before its own."""
    tunes_on_tests: bool = False
    tested: Job | None = None
    """In a refit: the options of the model without the test rows, if they are others."""

    @property
    def trials(self) -> list[Job]:
        if self.tested:
            return [self.candidates[0], self.tested]
        return [each for each in self.candidates for _ in self.held_out]

    @property
    def tuning(self) -> bool:
        return self.held_out != (-1,) and not self.refit

    @property
    def final(self) -> bool:
        return not (self.tuning or self.baseline)

    @property
    def activity(self) -> str:
        if self.baseline:
            return f"{'tuning' if self.tuning else 'fitting'} {self.baseline}"
        return "tuning" if self.tuning else "training"

    @property
    def tolerance(self) -> float:
        tol = self.candidates[0].tol
        return tol if self.final else max(tol, _TUNING_TOL if self.tuning else _BASELINE_TOL)

    @property
    def features(self) -> Features:
        return features_of(self.candidates[0])

    def setup(self, schema: Schema, key: int, settings: Payload | None = None) -> Setup:
        job = self.candidates[0]
        assert job.loss is not None
        return Setup(
            key=key,
            features=self.features,
            loss=job.loss,
            loss_width=job.huber_delta
            if job.loss == "huber" and job.huber_delta
            else job.smoothing,
            weighting=job.weighting,
            balanced=job.class_weight == "balanced" and bool(schema.classes),
            folds=2 * job.folds if self.forward else job.folds,
            held_out=self.held_out * len(self.candidates),
            parents=self.parents,
            method=self.method,
            refit=self.refit,
            payload=settings,
            forward=self.forward,
            tunes_on_tests=self.tunes_on_tests,
        )


def features_of(job: Job) -> Features:
    assert job.scale is not None
    if job.kernel == "linear":
        return Features(job.scale, trend=bool(job.trend))
    assert job.width is not None
    return Features(job.scale, job.components, job.width, job.seed, bool(job.trend))
