"""A job's stages in order: the baselines of a comparison, the tuning, and its own fit.

A plan is the stage under way and the candidates scored so far. Nothing in it says how they were
found, so a checkpoint outlives any change to the search.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np

from fedmocha.coordinator.method import CoordinatorMethod, Methods, Trials, method_name, method_of
from fedmocha.coordinator.stage import Choice, SearchState, Size, Stage, choice_of
from fedmocha.core.arrays import Array
from fedmocha.core.job import Job
from fedmocha.core.snapshot import Snapshot
from fedmocha.protocol.outline import Schema

BASELINES = ("local", "global", "intercepts")
_NOT_FOR_BASELINES = (
    *("model", "method", "graph", "groups", "tasks"),
    *("lam", "ridge", "shared", "intercept_ridge"),
)
_STORED_OF_STAGE = ("candidates", "held_out", "parents", "baseline", "refit")


class Plan:
    def __init__(self, methods: Methods, job: Job, schema: Schema, size: Size, run: int) -> None:
        """`run` tells these stages from another run's, whose vectors a device may still hold."""
        self._job = method_of(job, methods).resolve(job, schema)
        self._schema, self.size, self._run = schema, size, run
        self._methods, self._place = methods, 0
        self._scores: dict[Choice, Array] = {}
        """Of the model that is being tuned, by device number."""
        self.baselines: dict[str, Choice] = {}
        self.cut_short: list[str] = []
        """Of `tuning` and the baselines, those that ran out of rounds."""
        self.trials: Trials = []
        self.stage = self._search(BASELINES[0] if job.compare else None)

    @property
    def job(self) -> Job:
        """With as much resolved as is known yet."""
        return self.stage.candidates[0] if self.stage.final else self._job

    @property
    def method(self) -> CoordinatorMethod:
        """Of the stage under way, which need not be the job's own."""
        return self._methods[self.stage.method]

    @property
    def key(self) -> int:
        """Of the stage under way."""
        features = self.stage.features
        trials = [
            (each.regularizer, each.lam, each.ridge, features) for each in self.stage.candidates
        ]
        words = repr((self._run, self._place, trials)).encode()
        return int.from_bytes(hashlib.blake2b(words, digest_size=7).digest())

    @property
    def best_score(self) -> float:
        """Of the candidates in the stages before."""
        known = (each[~np.isnan(each)] for each in self._scores.values())
        return min((float(each.mean()) for each in known if each.size), default=np.inf)

    def succeeding(self, job: Job, schema: Schema) -> Job:
        """The job to retrain with. A fleet of the first release keeps its defaults."""
        hinge = self._job.loss == "hinge" and schema.classes
        return replace(job, split=self._job.split, loss="hinge" if hinge else job.loss)

    def scored(self, scores: Array) -> None:
        """End a tuning stage, with candidates × device numbers, NaN where there is no score."""
        choices = list(map(choice_of, self.stage.candidates))
        self._scores.update(zip(choices, scores, strict=True))
        self._advance(self._search(self.stage.baseline, choices))

    def fitted(self, *, converged: bool) -> None:
        """End a baseline's own fit."""
        name = self.stage.baseline
        assert name is not None
        self.baselines[name] = choice_of(self.stage.candidates[0])
        if not converged:
            self.cut_short.append(name)
        self._scores = {}
        self._advance(self._search((*BASELINES, None)[BASELINES.index(name) + 1]))

    def hurry(self) -> None:
        """Go on to the job's own fit, with the best that is known."""
        if self.stage.baseline:
            self.cut_short += BASELINES[BASELINES.index(self.stage.baseline) :]
            self._scores = {}
        if method_of(self._job, self._methods).tunes(self._job):
            self.cut_short.append("tuning")
        self._advance(self._search(None, hurried=True))

    def forget(self, number: int) -> None:
        """Erase one device's scores."""
        for scores in self._scores.values():
            scores[number : number + 1] = np.nan

    def _advance(self, stage: Stage) -> None:
        self.stage, self._place = stage, self._place + 1
        if stage.final:
            self._scores = {}

    def _subject(self, baseline: str | None) -> Job:
        if baseline is None:
            return self._job
        # A baseline is tuned even where the job's own λ is given, or it would be a straw man.
        defaults = {name: getattr(Job, name) for name in _NOT_FOR_BASELINES}
        return replace(self._job, regularizer=baseline, **defaults)

    def _search(
        self, baseline: str | None, previous: Sequence[Choice] = (), *, hurried: bool = False
    ) -> Stage:
        job = self._subject(baseline)
        state = SearchState(self._schema, self.size, self._scores, previous, hurried)
        stage, trials = method_of(job, self._methods).next_stage(job, state)
        method = method_name(stage.candidates[0], self._methods)
        stage = replace(stage, baseline=baseline, method=method)
        if baseline is None:
            self.trials = trials
        if stage.final and job.test_fraction > 0:
            return replace(stage, held_out=(-1, 0), parents=stage.parents * 2, refit=True)
        return stage

    def snapshot(self) -> Snapshot:
        stage = {name: getattr(self.stage, name) for name in _STORED_OF_STAGE}
        stage["candidates"] = list(map(choice_of, self.stage.candidates))
        values = {
            "size": asdict(self.size),
            "run": self._run,
            "place": self._place,
            "defaults": {"loss": self._job.loss, "split": self._job.split},
            "stage": stage,
            "scored": list(self._scores),
            "baselines": dict(self.baselines),
            "cut_short": list(self.cut_short),
            "trials": self.trials,
        }
        return Snapshot(
            values, {str(i): each.copy() for i, each in enumerate(self._scores.values())}
        )

    @classmethod
    def resume(cls, methods: Methods, job: Job, schema: Schema, saved: Snapshot) -> Self:
        """Without a `stage`, it starts from the beginning."""
        values = saved.values
        plan = cls(
            methods,
            replace(job, **values["defaults"]),
            schema,
            Size(**values["size"]),
            values["run"],
        )
        if "stage" not in values:
            return plan
        plan._place, plan.trials = values["place"], values["trials"]
        plan._scores = {
            Choice(*c): saved.arrays[str(i)].copy() for i, c in enumerate(values["scored"])
        }
        plan.baselines = {name: Choice(*each) for name, each in values["baselines"].items()}
        plan.cut_short = list(values["cut_short"])
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in values["stage"].items()
            if name in _STORED_OF_STAGE
        }
        stage = Stage(**fields)
        subject, candidates = plan._subject(stage.baseline), []
        for choice in fields["candidates"]:
            job = replace(subject, **Choice(*choice)._asdict())
            candidates.append(method_of(job, methods).candidate(job, schema, tuning=stage.tuning))
        method = method_name(candidates[0], methods)
        plan.stage = replace(stage, candidates=tuple(candidates), method=method)
        return plan
