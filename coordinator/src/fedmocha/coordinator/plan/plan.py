"""A job's stages in order: the baselines of a comparison, the tuning, and its own fit.

Under `auto` the tuning comes first, since the baselines are to be of the kind that it chooses.

A plan is the stage under way and the candidates scored so far. Nothing in it says how they were
found, so a checkpoint outlives any change to the search.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np

from fedmocha.coordinator.method import CoordinatorMethod, Methods, Trials, method_name, method_of
from fedmocha.coordinator.plan.forward import has_clock
from fedmocha.coordinator.plan.validation import Validated, block_scores, error_sums
from fedmocha.coordinator.stage import Choice, SearchState, Size, Stage, choice_of
from fedmocha.coordinator.strategy import Strategy
from fedmocha.core.arrays import Array, Indices
from fedmocha.core.job import Job
from fedmocha.core.snapshot import Snapshot
from fedmocha.protocol.outline import Schema

BASELINES = ("local", "global", "intercepts")
_NOT_FOR_BASELINES = (
    *("method", "graph", "groups", "tasks"),
    *("lam", "ridge", "shared", "intercept_ridge"),
)
_STORED_OF_STAGE = (
    *("held_out", "parents", "baseline", "refit"),
    *("method", "forward", "tunes_on_tests"),
)


class Plan:
    def __init__(
        self,
        methods: Methods,
        job: Job,
        schema: Schema,
        size: Size,
        run: int,
        *,
        wide: bool = False,
    ) -> None:
        """`run` tells these stages from another run's, whose vectors a device may still hold."""
        self.wide = wide
        """The fleet has been found to train in turns, so that a stage may take days."""
        self._job = method_of(job, methods).resolve(job, schema)
        self._schema, self.size, self._run = schema, size, run
        self._methods, self._place = methods, 0
        self._scores: dict[Choice, Array] = {}
        self._validations: dict[Choice, Validated | None] = {}
        self._error_sums: dict[Choice, Array] = {}
        """All three of the search under way."""
        self.error_sums: Array = np.empty((2, 0))
        """Of the chosen candidate, by device number."""
        self._forward = has_clock(self._job, schema)
        self._chosen: Choice | None = None
        """On the training rows."""
        self.validated: Validated | None = None
        self.baselines: dict[str, Choice] = {}
        self.cut_short: list[str] = []
        """Of `tuning` and the baselines, those that ran out of rounds."""
        self.trials: Trials = []
        self.stage = self._next_stage()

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

    def scored(self, strategy: Strategy, numbers: Indices, devices: int) -> None:
        """End a tuning stage. `numbers` are those of the strategy's rows, among so many."""
        choices, classes = list(map(choice_of, self.stage.candidates)), bool(self._schema.classes)
        for candidate, choice in enumerate(choices):
            sums = strategy.validation(candidate)
            scores = block_scores(sums, strategy.setup)
            self._scores[choice] = np.full((len(scores), devices), np.nan)
            self._scores[choice][:, numbers] = scores
            validated = Validated.of(sums, classes=classes, forward=self.stage.forward)
            self._validations[choice] = validated
            if not classes:
                found = error_sums(sums, scores, forecasts=bool(self._job.forecast))
                self._error_sums[choice] = np.zeros((2, devices))
                self._error_sums[choice][:, numbers] = found
        self._advance(self._next_stage(choices))

    def fitted(self, *, converged: bool) -> None:
        """End a baseline's own fit."""
        name = self.stage.baseline
        assert name is not None
        self.baselines[name] = choice_of(self.stage.candidates[0])
        if not converged:
            self.cut_short.append(name)
        self._advance(self._next_stage())

    def hurry(self) -> None:
        """Go on to the job's own fit, with the best that is known."""
        self.cut_short += self._baselines_due()
        if method_of(self._job, self._methods).tunes(self._job):
            self.cut_short.append("tuning")
        if self.stage.baseline or self.stage.tunes_on_tests:
            self._end_search()
        stage = self._next_stage(hurried=True)
        if self.stage.baseline:
            stage = replace(stage, parents=(-1,) * len(stage.parents))
        self._advance(stage)

    def forget(self, number: int) -> None:
        """Erase one device's scores."""
        for scores in self._scores.values():
            scores[:, number : number + 1] = np.nan
        for sums in (self.error_sums, *self._error_sums.values()):
            sums[:, number : number + 1] = 0

    def _advance(self, stage: Stage) -> None:
        self.stage, self._place = stage, self._place + 1

    def _end_search(self) -> None:
        self._scores, self._validations, self._error_sums = {}, {}, {}

    def _baselines_due(self) -> list[str]:
        done = {*self.baselines, *self.cut_short}
        return [name for name in BASELINES if self._job.compare and name not in done]

    def _next_stage(self, previous: Sequence[Choice] = (), *, hurried: bool = False) -> Stage:
        due = self._baselines_due()
        if due and (self._chosen or self._job.model != "auto"):
            return self._search(self._baseline(due[0]), previous, baseline=due[0])[0]
        if self._chosen is None:
            stage, self.trials = self._search(self._job, previous, hurried=hurried)
            if stage.tuning:
                return stage
            self._chosen = choice_of(stage.candidates[0])
            if due or (self._tunes_again() and not hurried):
                return self._next_stage()
        elif self._tunes_again() and not hurried:
            return self._tune_again(previous)
        else:  # It goes on from its choice, after the baselines.
            stage = self._search(self._with(self._chosen), previous, hurried=hurried)[0]
        if stage.final and self._job.test_fraction > 0:
            return replace(stage, held_out=(-1, 0), parents=stage.parents * 2, refit=True)
        return stage

    def _tunes_again(self) -> bool:
        """Where the test rows are the newest, the others may not span the seasons, and would choose
        a penalty that spoils the delivered model."""
        job, linear = self._job, self._chosen is not None and self._chosen.model == "linear"
        return linear and self._forward and job.lam is None and job.test_fraction > 0

    def _tune_again(self, previous: Sequence[Choice]) -> Stage:
        """On all rows. The design matrix stays, since the tested model shares it."""
        assert self._chosen is not None
        tested = self._with(self._chosen)
        design = {name: getattr(tested, name) for name in ("model", "scale", "width", "trend")}
        size = replace(self.size, rows=round(self.size.rows / (1 - self._job.test_fraction)))
        stage = self._search(replace(self._job, **design), previous, size=size)[0]
        if stage.tuning:
            return replace(stage, tunes_on_tests=True)
        parents = (*stage.parents, -1)
        return replace(stage, held_out=(-1, 0), parents=parents, refit=True, tested=tested)

    def _with(self, choice: Choice, baseline: str | None = None) -> Job:
        return replace(self._baseline(baseline) if baseline else self._job, **choice._asdict())

    def _baseline(self, name: str) -> Job:
        # It is tuned even where the job's own λ is given, or it would be a straw man.
        defaults = {option: getattr(Job, option) for option in _NOT_FOR_BASELINES}
        job = replace(self._job, regularizer=name, **defaults)
        if self._chosen is None:
            return job
        ranks = self._chosen.scale == "rank"
        return replace(job, model=self._chosen.model, scale="rank" if ranks else job.scale)

    def _search(
        self,
        job: Job,
        previous: Sequence[Choice],
        *,
        baseline: str | None = None,
        hurried: bool = False,
        size: Size | None = None,
    ) -> tuple[Stage, Trials]:
        state = SearchState(
            self._schema,
            size or self.size,
            self._scores,
            previous,
            hurried,
            baseline,
            self._forward,
            self.wide,
        )
        stage, trials = method_of(job, self._methods).next_stage(job, state)
        if not stage.tuning:
            if baseline is None:
                choice = choice_of(stage.candidates[0])
                self.validated = self._validations.get(choice, self.validated)
                self.error_sums = self._error_sums.get(choice, self.error_sums)
            self._end_search()
        method = stage.method or method_name(stage.candidates[0], self._methods)
        return replace(stage, baseline=baseline, method=method), trials

    def snapshot(self) -> Snapshot:
        stage = {name: getattr(self.stage, name) for name in _STORED_OF_STAGE}
        stage["candidates"] = list(map(choice_of, self.stage.candidates))
        stage["tested"] = self.stage.tested and choice_of(self.stage.tested)
        values = {
            "size": asdict(self.size),
            "run": self._run,
            "place": self._place,
            "defaults": {"loss": self._job.loss, "split": self._job.split},
            "stage": stage,
            "scored": list(self._scores),
            "validations": [each and asdict(each) for each in self._validations.values()],
            "chosen": self._chosen,
            "forward": self._forward,
            "wide": self.wide,
            "validated": self.validated and asdict(self.validated),
            "baselines": dict(self.baselines),
            "cut_short": list(self.cut_short),
            "trials": self.trials,
        }
        arrays = {str(i): each.copy() for i, each in enumerate(self._scores.values())}
        for i, choice in enumerate(self._scores):
            if choice in self._error_sums:
                arrays[f"errors{i}"] = self._error_sums[choice].copy()
        return Snapshot(values, arrays | {"errors": self.error_sums.copy()})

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
            wide=values.get("wide", False),
        )
        if "stage" not in values:
            return plan
        plan._place, plan.trials = values["place"], values["trials"]
        # Format 2 has one block of scores, and nothing else of validation.
        scored = [Choice(*each) for each in values["scored"]]
        plan._scores = {x: np.array(saved.arrays[str(i)], ndmin=2) for i, x in enumerate(scored)}
        stored = {choice: saved.arrays.get(f"errors{i}") for i, choice in enumerate(scored)}
        plan._error_sums = {choice: x.copy() for choice, x in stored.items() if x is not None}
        plan.error_sums = saved.arrays.get("errors", plan.error_sums).copy()
        validations = map(Validated.from_json, values.get("validations", [None] * len(scored)))
        plan._validations = dict(zip(scored, validations, strict=True))
        plan._forward = values.get("forward", False)
        plan._chosen = Choice(*values["chosen"]) if values.get("chosen") else None
        plan.validated = Validated.from_json(values.get("validated"))
        plan.baselines = {name: Choice(*each) for name, each in values["baselines"].items()}
        plan.cut_short = list(values["cut_short"])
        plan.stage = plan._stage_from(values["stage"])
        return plan

    def _stage_from(self, values: dict[str, Any]) -> Stage:
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in values.items()
            if name in _STORED_OF_STAGE
        }
        stage = Stage((), **fields)

        def candidate(choice: Sequence[Any]) -> Job:
            job = self._with(Choice(*choice), stage.baseline)
            return method_of(job, self._methods).candidate(job, self._schema, tuning=stage.tuning)

        candidates = tuple(map(candidate, values["candidates"]))
        return replace(
            stage,
            candidates=candidates,
            tested=candidate(values["tested"]) if values.get("tested") else None,
            method=stage.method or method_name(candidates[0], self._methods),
        )
