"""A job's stages in order: the baselines of a comparison, the tuning, and its own fit."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fedmocha.coordinator.goal import Goal
from fedmocha.coordinator.tuning import DEFAULT_WIDTH, Search, Size, Tuner
from fedmocha.core.arrays import Array
from fedmocha.core.job import Job
from fedmocha.core.messages import Schema

BASELINES = ("local", "global")


def _fill_in(job: Job, schema: Schema) -> Job:
    """Settle the options that follow from the data and from each other."""
    job = replace(job, loss=job.loss or ("hinge" if schema.classes else "squared"))
    if job.loss == "huber" and job.huber_delta is None:
        job = replace(job, huber_delta=schema.target_spread or 1.0)
    if job.lam is None:
        return job
    return replace(
        job,
        scale=job.scale or "standard",
        ridge=job.lam / 100 if job.ridge is None else job.ridge,
        width=job.width or (DEFAULT_WIDTH if job.kernel == "rbf" else None),
    )


class Course:
    def __init__(
        self, job: Job, schema: Schema, size: Size, outcomes: Iterable[Array | None] = ()
    ) -> None:
        self.size = size
        self.outcomes: list[Array | None] = []
        self.baselines: dict[str, Job] = {}
        self._job, self._schema = _fill_in(job, schema), schema
        self._tuner: Tuner | None = None
        self._stages = self._plan()
        self.goal = next(self._stages)
        for outcome in outcomes:
            self.advance(outcome)

    @property
    def job(self) -> Job:
        """With as much resolved as is known yet."""
        return self.goal.candidates[0] if self.goal.final else self._job

    def trials(self) -> list[dict[str, Any]]:
        return self._tuner.trials() if self._tuner else []

    def advance(self, outcome: Array | None) -> None:
        """Move on to the next goal. None gives up on this one."""
        self.outcomes.append(outcome)
        self.goal = self._stages.send(outcome)

    def _plan(self) -> Search:
        job = self._job
        for name in BASELINES if job.compare else ():
            # A baseline is tuned even where the job's own λ is given, or it would be a straw man.
            plain = {"graph": None, "groups": None, "tasks": None, "lam": None, "ridge": None}
            rival = replace(job, regularizer=name, method="splitting", **plain)  # type: ignore[arg-type]
            tuner = Tuner(rival, self._schema, self.size, baseline=True)
            yield from tuner.search()
            goal = tuner.chosen()
            if (yield goal) is not None:
                self.baselines[name] = goal.candidates[0]
        if job.lam is None:
            self._tuner = Tuner(job, self._schema, self.size, baseline=False)
            yield from self._tuner.search()
        yield self._tuner.chosen() if self._tuner else Goal((job,))
