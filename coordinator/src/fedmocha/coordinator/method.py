"""A method as the coordinator sees it. `methods/base.py` adds the device's half.

The command line and the agent import this module, so it imports nothing heavy.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from fedmocha.coordinator.report import Report
from fedmocha.core.errors import InputError
from fedmocha.core.job import DEFAULT_WIDTH, OPTIONS, Job

if TYPE_CHECKING:
    from fedmocha.coordinator.stage import SearchState, Stage
    from fedmocha.coordinator.strategy import Strategy
    from fedmocha.protocol.messages import Hello
    from fedmocha.protocol.outline import Schema, Welcome

Trials = list[dict[str, Any]]
"""The candidates that tuning has scored, as `result.json` lists them."""


class CoordinatorMethod(ABC):
    """Holds no state. The defaults suit a method that trains once, with nothing to tune."""

    names: tuple[str, ...]
    """Its variants, as `Setup.method` names them."""
    selectable = True
    """`method=` takes its names. If not, see `implied_by`."""
    simulated_only = False
    exact_summaries = True
    """Its devices describe their rows truly, so the fleet can rescale them and retrain."""
    own_options: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Options that most methods ignore, each with the variants of this one that read it."""

    @abstractmethod
    def strategy_type(self) -> type[Strategy]:
        """The coordinator's half. Import it here, so that an agent never loads it."""

    def report_type(self) -> type[Report]:
        return Report

    def implied_by(self, job: Job) -> bool:
        """Whether an option other than `method=` selects it."""
        return False

    def check(self, job: Job) -> None:  # noqa: B027
        """Raise `InputError` for options that it cannot be combined with."""

    def unread(self, job: Job) -> dict[str, str]:
        """The general options that it ignores, each with the reason."""
        return {}

    def waits_for_all(self, job: Job) -> bool:
        """Whether its rounds have no deadline."""
        return False

    def welcome(self, job: Job, usual: Welcome) -> Welcome:
        """What a joining device is told."""
        return usual

    def admit(self, job: Job, hello: Hello) -> None:
        """Raise `InputError` for a device that cannot take part."""
        if hello.private:
            raise InputError(
                "this device has a privacy budget, and the fleet's job is not private: give the "
                "coordinator `epsilon=`"
            )

    def resolve(self, job: Job, schema: Schema) -> Job:
        """Fill in the options that follow from the data and from each other."""
        loss = job.loss or ("softmax" if schema.classes else "squared")
        if loss == "softmax" and len(schema.classes) <= 2:
            loss = "logistic"
        job = replace(job, loss=loss, split=job.split or "ordered")
        if loss == "huber" and job.huber_delta is None:
            job = replace(job, huber_delta=schema.target_spread or 1.0)
        if job.lam is None and self.tunes(job):
            return job
        width = job.width or (DEFAULT_WIDTH if job.kernel == "rbf" else None)
        return replace(job.with_penalty_defaults(), scale=job.scale or "standard", width=width)

    def tunes(self, job: Job) -> bool:
        """Whether it has settings to cross-validate, first and whenever the rows change much."""
        return False

    def next_stage(self, job: Job, search: SearchState) -> tuple[Stage, Trials]:
        """More candidates to score or, at the end, the one to train on every row."""
        from fedmocha.coordinator.stage import Stage

        return Stage((job,)), []

    def candidate(self, job: Job, schema: Schema, *, tuning: bool) -> Job:
        """The job as a stage trains it. A checkpoint's stage is rebuilt through this."""
        return job


Methods = Mapping[str, CoordinatorMethod]


def method_name(job: Job, methods: Methods) -> str:
    """The first method that the job's options imply, or else the one that `method=` names."""
    return next((name for name, method in methods.items() if method.implied_by(job)), job.method)


def method_of(job: Job, methods: Methods) -> CoordinatorMethod:
    return methods[method_name(job, methods)]


def selectable(methods: Methods) -> tuple[str, ...]:
    return tuple(name for name, method in methods.items() if method.selectable)


def check_job(job: Job, methods: Methods) -> None:
    """Raise `InputError` unless the options go together."""
    replace(OPTIONS["method"], choices=selectable(methods)).check("method", job.method)
    method_of(job, methods).check(job)
    job.check_penalty()
