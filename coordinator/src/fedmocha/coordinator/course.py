"""A job's stages in order: the baselines of a comparison, the tuning, and its own fit."""

from dataclasses import asdict, replace
from typing import Any, Self

from fedmocha.coordinator.comparison import BASELINES
from fedmocha.coordinator.goal import Goal
from fedmocha.coordinator.tuning import CHOICES, DEFAULT_WIDTH, Search, Size, Tuner
from fedmocha.core.arrays import Array
from fedmocha.core.job import Job
from fedmocha.core.messages import Schema
from fedmocha.core.snapshot import Snapshot


def _fill_in(job: Job, schema: Schema) -> Job:
    """Settle the options that follow from the data and from each other."""
    loss = job.loss or ("logistic" if schema.classes else "squared")
    job = replace(job, loss=loss, split=job.split or "ordered")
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
    def __init__(self, job: Job, schema: Schema, size: Size) -> None:
        self.place = 0
        """How many stages came before this one."""
        self.baselines: dict[str, Job] = {}
        self.cut_short: list[str] = []
        """Of `tuning` and the baselines, those that ran out of rounds."""
        self._job, self._schema, self._size = _fill_in(job, schema), schema, size
        self._outcomes: list[Array | None] = []
        self._tuner: Tuner | None = None
        self.trials: list[dict[str, Any]] = []
        self._stages = self._plan()
        self.goal = next(self._stages)

    @property
    def job(self) -> Job:
        """With as much resolved as is known yet."""
        return self.goal.candidates[0] if self.goal.final else self._job

    def advance(self, outcome: Array | None) -> None:
        """Move on to the next goal. None gives up on this one."""
        self._outcomes.append(outcome)
        self.place += 1
        self.goal = self._stages.send(outcome)
        if self._tuner:
            self.trials = self._tuner.trials()

    def snapshot(self) -> Snapshot:
        """The scores to replay or, once the choices are made, just those choices."""
        values: dict[str, Any] = {"size": asdict(self._size), "place": self.place}
        values["defaults"] = {"loss": self._job.loss, "split": self._job.split}
        if not self.goal.final:
            scored = enumerate(self._outcomes)
            return Snapshot(values, {str(i): each for i, each in scored if each is not None})
        values["chosen"] = {name: getattr(self.job, name) for name in CHOICES}
        values["parents"], values["trials"] = self.goal.parents, self.trials
        values["refit"], values["cut_short"] = self.goal.refit, list(self.cut_short)
        values["baselines"] = {name: job.to_json() for name, job in self.baselines.items()}
        return Snapshot(values, {})

    @classmethod
    def resume(cls, job: Job, schema: Schema, saved: Snapshot) -> Self:
        values = saved.values
        course = cls(replace(job, **values["defaults"]), schema, Size(**values["size"]))
        if "chosen" not in values:
            for place in range(values["place"]):
                course.advance(saved.arrays.get(str(place)))
            return course
        chosen = replace(course._job, **values["chosen"])
        course.goal = _final(Goal((chosen,), parents=tuple(values["parents"])), values["refit"])
        course.cut_short = values["cut_short"]
        course.place, course.trials = values["place"], values["trials"]
        course.baselines = {name: Job.from_json(each) for name, each in values["baselines"].items()}
        return course

    def _plan(self) -> Search:
        job = self._job
        for name in BASELINES if job.compare else ():
            # A baseline is tuned even where the job's own λ is given, or it would be a straw man.
            plain = {"graph": None, "groups": None, "tasks": None, "lam": None, "ridge": None}
            rival = replace(job, regularizer=name, method="splitting", **plain)  # type: ignore[arg-type]
            tuner = Tuner(rival, self._schema, self._size, baseline=True)
            yield from tuner.search()
            goal = tuner.chosen()
            proven = yield goal
            if proven is not None:
                self.baselines[name] = goal.candidates[0]
            if tuner.hurried or proven is None or not proven.all():
                self.cut_short.append(name)
        if job.lam is None:
            self._tuner = Tuner(job, self._schema, self._size, baseline=False)
            yield from self._tuner.search()
            self.cut_short += ["tuning"] * self._tuner.hurried
        yield _final(self._tuner.chosen() if self._tuner else Goal((job,)), job.test_fraction > 0)


def _final(goal: Goal, refit: bool) -> Goal:
    if not refit:
        return goal
    return replace(goal, held_out=(-1, 0), parents=goal.parents[:1] * 2, refit=True)
