"""Federated cross-validation: a search over the penalty, the features and the kind of model.

It keeps nothing. For each stage it is run from the start over the scores so far, until it comes to
candidates that have none.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from fedmocha.coordinator.plan.forward import newest_blocks, scored_blocks
from fedmocha.coordinator.stage import SearchState, Stage, choice_of, features_of
from fedmocha.core.arrays import Array
from fedmocha.core.job import DEFAULT_WIDTH, WITH_RIDGE, Job
from fedmocha.methods.dual.scoreboard import Scoreboard
from fedmocha.methods.trees.method import Trees, suits_trees
from fedmocha.preprocessing.kinds.time import has_trend
from fedmocha.preprocessing.schema import outputs
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.outline import Features

# Further folds cost time and bytes, and seldom change the choice once this many rows are scored.
_ENOUGH_SCORED_ROWS = 2_000
# Of all the trials in one stage, each of which the coordinator holds some twenty copies of.
_MOST_WEIGHTS = 2**20
# How far each axis may be widened from the first guess, in its own steps.
_RANGES = {
    "strength": (-12, 12),
    "ratio": (-4, 3),
    "width": (-6, 8),
    "apart": (-6, 8),
    "level": (-2, 2),
}
# A grid is widened only while that lowers the score by more than this share. An RMSE is mostly
# noise that no model removes, so a smaller share of it counts.
_WORTHWHILE_ERROR, _WORTHWHILE_RMSE = 0.01, 0.001
# Rows that are easily told apart have a log loss that falls for ever, and by less than this.
_NEGLIGIBLE_LOSS = 5e-4
# Of `mixed`, at the first guess: how much more a departure costs than the shared model.
_SHARING = 30
# And the shrinkage of an intercept, in rows: a prior with a variance of 2.
_LEVEL = 0.25
# A forecast is learned as a correction to its device's own baseline. So the shared model is small
# too, and an intercept would learn only a passing trend.
_SHARING_OF_FORECASTS, _LEVEL_OF_FORECASTS = 3, 250.0
_WIDE_GRID, _FEWEST_IN_GRID, _MOST_FINE_GRIDS = 15, 3, 4
_WORTH_A_LOOK = 1.1  # Another scaling gets a search of its own if it starts this near the best.


class _Unscored(Exception):
    """The search needs these points' scores to go on."""


class _Point(NamedTuple):
    scale: str
    width: int = 0
    """In factors of √2."""
    trend: bool = False
    trees: bool = False
    strength: int = 0
    """In factors of √10."""
    ratio: int = 0
    """Of the ridge to λ, in factors of 10."""
    apart: int = 0
    """Of `mixed`: the departures' strength beside the shared model's, in factors of √10."""
    level: int = 0
    """Of `mixed`: the shrinkage of the intercepts, in factors of 30."""


_DESIGN = _Point._fields.index("strength")  # The fields before it settle the design matrix.


def _moved(point: _Point, axis: str, steps: int) -> _Point:
    low, high = _RANGES[axis]
    place: Any = min(max(getattr(point, axis) + steps, low), high)
    return point._replace(**{axis: place})


def _kind(point: _Point) -> tuple[bool, ...]:
    """The simplest sorts first."""
    return point.trees, point.scale == "rank", point.trend


class Search:
    def __init__(self, job: Job, state: SearchState) -> None:
        schema, size = state.schema, state.size
        self._job, self._schema, self._size, self._state = job, schema, size, state
        bits = math.log2(max(len(schema.classes), 2))  # What a row tells, at most.
        folds = math.ceil(job.folds * _ENOUGH_SCORED_ROWS / bits / size.rows)
        components = job.components if job.kernel == "rbf" else 0
        design = Transform(schema, Features("center", components, 1.0))
        self._room = max(_MOST_WEIGHTS // (size.devices * len(design.used) * outputs(schema)), 1)
        """Trials that one stage may hold."""
        self._forward = state.forward
        if state.wide:  # More candidates in a stage are worth more than more folds.
            self._room *= 2
            folds = min(folds, max(self._room // _WIDE_GRID, 1))
        self._held_out = tuple(range(min(job.folds, folds, self._room)))
        if self._forward:
            self._held_out, self._room = scored_blocks(job), max(self._room, job.folds)
        self._scores: dict[_Point, Array] = {}
        """Of the points that this run of the search has come to."""
        self._candidate = cache(self._job_at)
        self._better = 1 - (_WORTHWHILE_ERROR if schema.classes else _WORTHWHILE_RMSE)
        self._negligible = _NEGLIGIBLE_LOSS if job.loss in ("logistic", "softmax") else 0.0
        # A weak penalty takes the softmax far more work, so it is tried only if scores lead there.
        self._first_strengths = (1,) if job.loss == "softmax" else (-1, 1)
        self._mixed = job.regularizer in ("auto", "mixed")
        self._scales = [job.scale or "standard"]
        # Where the columns are of one size, centring them is as good as scaling them. Where they
        # are plainly in different units, it is no use and slow.
        sizes = schema.spreads[schema.spreads > 0]
        if not job.scale and len(sizes) and 2 < sizes.max() / sizes.min() < 1000:
            self._scales.append("center")
        free = (job.scale is None or job.lam is not None) and not job.forecast
        if job.model == "auto" and schema.quantiles.size and free and job.kernel == "linear":
            self._scales.append("rank")

    def next_stage(self) -> Stage:
        """More candidates to score or, at the end, the best one to train on every row."""
        folds = len(self._held_out)
        try:
            self._search()
        except _Unscored as wanted:
            if not self._state.hurried:
                parents = [
                    -1 if parent < 0 else parent * folds + fold
                    for parent in map(self._parent, wanted.args)
                    for fold in range(folds)
                ]
                candidates = tuple(map(self._candidate, wanted.args))
                return Stage(candidates, self._held_out, tuple(parents), forward=self._forward)
        best = self._best()
        job = replace(self._candidate(best), method=self._job.method)
        parent = self._parent(best) if job.method == "splitting" or best.trees else -1
        return Stage((job,), parents=(max(parent * folds, -1),))

    def _search(self) -> None:
        if self._state.wide:
            self._search_by_grids()
        else:
            self._search_by_lines()
        if self._job.model == "auto" and suits_trees(self._job):
            # Trees that split on time carry the last weeks' quirks on for ever.
            scale = "none" if self._job.forecast else "standard"
            self._score([_Point(scale, trend=self._best().trend, trees=True)])

    def _search_by_grids(self) -> None:
        """A coarse grid, a line for each other design matrix, and a fine grid about the best."""
        job = self._job
        self._grid(_Point(self._scales[0]), strengths=(0, 2, -2, 4, -4), others=(0, -2, 2))
        designs: list[dict[str, Any]] = [{"scale": scale} for scale in self._scales[1:]]
        if job.trend is None and has_trend(self._schema):
            designs.insert(0, {"trend": True})
        if job.kernel == "rbf" and job.width is None:
            designs += [{"width": -2}, {"width": 2}]
        for design in designs:
            self._grid(self._best()._replace(**design), strengths=(0, -2, 2), others=(0,))
        for _ in range(_MOST_FINE_GRIDS):
            centre = self._best()
            self._grid(centre, strengths=(0, -1, 1), others=(0, -1, 1))
            if not self._is_at_an_edge(self._best()):
                break

    def _grid(self, centre: _Point, strengths: Sequence[int], others: Sequence[int]) -> None:
        """The nearest points first, and only as many as one stage has room for."""
        axis, step = self._second_axis()
        offsets = {(strength, int(step * other)) for other in others for strength in strengths}
        nearest = sorted(offsets, key=lambda each: (abs(each[0]) + 2 * abs(each[1]), each))
        points = (_moved(_moved(centre, "strength", s), axis, other) for s, other in nearest)
        self._score(list(points)[: max(self._room // len(self._held_out), _FEWEST_IN_GRID)])

    def _second_axis(self) -> tuple[str, float]:
        """And its steps in a factor of √10, which are 0 where the penalty has only a strength."""
        if self._mixed:
            return "apart", float(self._size.devices > 1)
        return "ratio", (self._job.regularizer in WITH_RIDGE and self._job.ridge is None) / 2

    def _is_at_an_edge(self, point: _Point) -> bool:
        strengths = [each.strength for each in self._scores if each[:_DESIGN] == point[:_DESIGN]]
        return not min(strengths) < point.strength < max(strengths)

    def _search_by_lines(self) -> None:
        job = self._job
        self._line(_Point(self._scales[0]), "strength", 2, self._first_strengths)
        if job.trend is None and has_trend(self._schema):
            self._try(trend=True)
        for scale in self._scales[1:]:
            self._try(scale=scale)
        if job.kernel == "rbf" and job.width is None:
            self._line(self._best(), "width", 1, (-1, 1))
        if self._mixed and self._size.devices > 1:
            self._line(self._best(), "apart", 2, (-1, 1))
            # Validation would free the intercepts, and a device would learn that a class which it
            # has not labelled never happens.
            if job.intercept_ridge is None and len(self._schema.classes) <= 2 and not job.forecast:
                self._line(self._best(), "level", 1, (-1, 1))
        elif job.regularizer in WITH_RIDGE and job.ridge is None and not self._mixed:
            self._line(self._best(), "ratio", 1, (-1, 1, 2))
        self._line(self._best(), "strength", 1, (-1, 1))

    def _try(self, **design: Any) -> None:
        best = self._best()
        # A penalty that is strong for want of this very design would leave it no chance.
        starts = [
            best._replace(**design, strength=s) for s in (best.strength, min(best.strength, 0))
        ]
        self._score(starts)
        other = min(starts, key=self._means().__getitem__)
        if self._means()[other] < _WORTH_A_LOOK * self._means()[best]:
            self._line(other, "strength", 2, self._first_strengths)

    def trials(self) -> list[dict[str, Any]]:
        best = choice_of(self._candidate(self._best()))
        means = {choice_of(self._candidate(point)): mean for point, mean in self._means().items()}
        return [
            choice._asdict() | {"error": mean, "chosen": choice == best}
            for choice, mean in means.items()
            if math.isfinite(mean)
        ]

    def _line(self, centre: _Point, axis: str, step: int, first: Sequence[int]) -> None:
        """Try points along one axis, and go on outwards while the best is at an edge."""
        better = self._better

        def at(offset: int) -> _Point:
            return _moved(centre, axis, step * offset)

        tried = sorted({0, *first})
        self._score([at(offset) for offset in tried])
        while True:
            means = self._means()
            line = [means[at(offset)] for offset in tried]
            if line[0] < min(line[1:]) * better - self._negligible:
                tried.insert(0, further := tried[0] - 1)
            elif line[-1] < min(line[:-1]) * better - self._negligible:
                tried.append(further := tried[-1] + 1)
            else:
                return
            self._score([at(further)])

    def _score(self, wanted: Sequence[_Point]) -> None:
        fresh = []
        for point in dict.fromkeys(wanted):
            if (choice := choice_of(self._candidate(point))) in self._state.scores:
                self._scores[point] = self._state.scores[choice]
            else:
                fresh.append(point)
        if fresh:  # A stage has one design matrix.
            alike = (point for point in fresh if point[:_DESIGN] == fresh[0][:_DESIGN])
            distinct = {choice_of(self._candidate(each)): each for each in alike}
            raise _Unscored(*list(distinct.values())[: self._room // len(self._held_out)])

    def _parent(self, point: _Point) -> int:
        """The nearest candidate of the stage before, if it had the same design matrix."""
        points = {choice_of(self._candidate(each)): each for each in self._scores}
        distances = {
            place: int(np.abs(np.subtract(other[_DESIGN:], point[_DESIGN:])).sum())
            for place, choice in enumerate(self._state.previous)
            if (other := points.get(choice)) and other[:_DESIGN] == point[:_DESIGN]
        }
        return min(distances, key=distances.__getitem__, default=-1)

    def _board(self) -> Scoreboard[_Point]:
        rows = self._size.rows * len(self._held_out) / self._job.folds
        counted = len(newest_blocks(self._job))
        return Scoreboard(self._scores, rows, counted, classes=bool(self._schema.classes))

    def _means(self) -> dict[_Point, float]:
        return self._board().means

    def _best(self) -> _Point:
        board = self._board()
        means = board.means

        def rank(point: _Point) -> tuple[float, int]:
            # What is not plainly linear has to earn its place, and so has each tenfold weakening.
            decades = point.strength / 2
            handicaps = int(point.trees or point.trend) + int(point.scale == "rank") - decades
            score = (means[point] - self._negligible * decades) / self._better**handicaps
            # Of equal scores, the strongest regularizer is the safest.
            return score, -point.strength

        best = _Point(self._scales[0])
        # From the simplest kind of model on, each is left only for a gain beyond the noise.
        for place, (_, kind) in enumerate(groupby(sorted(means, key=_kind), key=_kind)):
            rival = min(kind, key=rank)
            if not place or (rank(rival) < rank(best) and board.clearly_beats(rival, best)):
                best = rival
        # Where candidates tie within noise, the one that shares more is the likelier to last.
        rivals = [p for p in means if p._replace(apart=0) == best._replace(apart=0)]
        if self._state.wide:  # It has fewer folds, in whose noise a far worse one might tie.
            rivals = [p for p in rivals if p.apart <= best.apart + 1]
        ties = (p for p in rivals if p.apart > best.apart and board.ties(p, best, self._negligible))
        return max(ties, key=lambda p: p.apart, default=best)

    def _job_at(self, point: _Point) -> Job:
        job = self._job
        trend = point.trend if job.trend is None and has_trend(self._schema) else job.trend
        model = "trees" if point.trees else "linear"
        job = replace(job, scale=point.scale, method="splitting", model=model, trend=trend)
        if point.trees:
            return Trees().candidate(job, self._schema, tuning=True)
        if job.lam is not None:
            return job
        if job.kernel == "rbf" and job.width is None:
            job = replace(job, width=DEFAULT_WIDTH * 2 ** (point.width / 2))
        strength = self._first_strength(job) * 10 ** (point.strength / 2)
        if self._mixed:
            return self._mixed_at(job, strength, point)
        ratio = 10.0 ** (point.ratio - 1)
        if job.regularizer not in WITH_RIDGE or job.ridge is not None:
            return replace(job, lam=_rounded(strength))
        if job.regularizer == "intercepts":
            return replace(job, lam=_rounded(strength), ridge=_rounded(strength * ratio))
        # Either way, `strength` is what the direction that all devices share is charged.
        lam = strength / (1 + ratio) if job.regularizer == "covariance" else strength / ratio
        return replace(job, lam=_rounded(lam), ridge=_rounded(lam * ratio))

    def _mixed_at(self, job: Job, strength: float, point: _Point) -> Job:
        lam = strength * 10 ** (point.apart / 2)
        rows = 1 if job.weighting == "row" else self._size.rows / self._size.devices
        level = (_LEVEL_OF_FORECASTS if job.forecast else _LEVEL) / rows * 30.0**point.level
        sharing = _SHARING_OF_FORECASTS if job.forecast else _SHARING
        return replace(
            job,
            regularizer="mixed",
            lam=_rounded(lam),
            ridge=_rounded(lam / 10) if job.ridge is None else job.ridge,
            shared=job.shared or _rounded(strength / sharing),
            intercept_ridge=job.intercept_ridge or _rounded(level),
        )

    def _first_strength(self, job: Job) -> float:
        """A guess that is in step with the rows' length and number, so that units do not matter."""
        per_row = 0.01 * (Transform(self._schema, features_of(job)).typical_length or 1.0)
        # One model for all has more rows, and a learned precision grows far past the identity.
        if job.regularizer in ("global", "intercepts"):
            per_row /= math.sqrt(self._size.devices)
        # The logistic loss takes large scores to say that it is sure.
        per_row /= 10 if job.loss in ("logistic", "softmax") else 1
        per_row *= (3 if self._schema.classes else 30) if self._mixed else 1
        per_row /= 100 if job.regularizer == "graphical" else 1
        return (
            per_row * self._size.devices / self._size.rows if job.weighting == "device" else per_row
        )


def _rounded(value: float) -> float:
    return min(max(float(f"{value:.3g}"), 1e-30), 1e30)
