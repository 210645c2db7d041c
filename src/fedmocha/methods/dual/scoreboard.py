"""The candidates' scores side by side: which is better, and whether by more than noise."""

import math
from collections.abc import Mapping
from typing import Generic, TypeVar

import numpy as np

from fedmocha.core.arrays import Array

Candidate = TypeVar("Candidate")
_STANDARD_ERRORS, _LEAST_GAIN = 2.0, 0.01
_LEAST_SHARE = 0.01  # Of a candidate's mean score. A block that it fits exactly counts as this.


class Scoreboard(Generic[Candidate]):
    def __init__(
        self, scores: Mapping[Candidate, Array], rows: float, counted: int, *, classes: bool
    ) -> None:
        """`scores` are blocks of time × devices, on so many held-out rows in all. The first
        `counted` blocks make a mean, and any others only tell of the noise."""
        self._rows, self._counted, self._classes = rows, counted, classes
        self._scores = dict(zip(scores, _completed(list(scores.values())), strict=True))
        self.means = {candidate: self._mean(each) for candidate, each in self._scores.items()}
        """Infinite for a candidate that no device has scored."""

    def _mean(self, scores: Array) -> float:
        if not scores.size or np.isnan(scores).any():
            return math.inf
        blocks = scores[: self._counted].mean(axis=1)
        if self._classes or len(blocks) == 1 or not blocks.any():
            return float(blocks.mean())
        # An RMSE may be ten times higher in one season, which would then decide for all.
        return float(np.exp(np.log(np.maximum(blocks, _LEAST_SHARE * blocks.mean())).mean()))

    def ties(self, candidate: Candidate, best: Candidate, negligible: float) -> bool:
        """Whether it trails by no more than a standard error over the devices."""
        behind = (self._scores[candidate] - self._scores[best])[: self._counted].mean(axis=0)
        return len(behind) > 1 and bool(behind.mean() <= _standard_error(behind) + negligible)

    def clearly_beats(self, candidate: Candidate, rival: Candidate) -> bool:
        gain = self.means[rival] - self.means[candidate]
        if not math.isfinite(gain) or gain <= _LEAST_GAIN * self.means[rival]:
            return gain == math.inf
        ours, theirs = self._scores[candidate], self._scores[rival]
        if len(ours) > 1:  # Devices share their seasons, so it is blocks that show the noise.
            ours, theirs = ours.mean(axis=1), theirs.mean(axis=1)
            gains = (theirs - ours) / np.maximum(theirs + ours, np.finfo(float).tiny)
            steady = gains.min() > 0 or gains.mean() > _STANDARD_ERRORS * _standard_error(gains)
            return bool(steady and gains[0] > 0)  # The newest is the nearest to the model's use.
        # Devices may also differ in what they gain, so the rows' own noise bounds it.
        noise = min(_standard_error((theirs - ours)[0]), self.means[rival] / math.sqrt(self._rows))
        return gain > _STANDARD_ERRORS * noise


def _standard_error(values: Array) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.inf


def _completed(scores: list[Array]) -> Array:
    """Candidates × blocks × the devices that have scored any. Devices come and go, so an absent
    one's usual score stands in, unless most have scored every candidate: then only those count."""
    shapes = np.array([each.shape for each in scores], np.intp).reshape(-1, 2)
    table = np.full((len(scores), *shapes.max(axis=0, initial=0)), np.nan)
    for row, each in zip(table, scores, strict=True):
        row[:, : each.shape[1]] = each
    known = np.asarray(~np.isnan(table).any(axis=1))
    scored = np.asarray(known.any(axis=1))
    common = known[scored].all(axis=0)
    if 2 * common.sum() >= known.any(axis=0).sum():
        known &= common
    table, known = table[..., known.any(axis=0)], known[:, None, known.any(axis=0)]
    usual = np.where(known, table, 0).sum(axis=0) / known.sum(axis=0)
    return np.where(scored[:, None, None], np.where(known, table, usual), np.nan)
