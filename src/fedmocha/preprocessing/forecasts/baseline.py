"""A blend of simple forecasts, each weighed by how well it has done on this series of late.

A model learns only what to add to it. So a fleet can share one model, although some of its series
repeat their days, some their weeks, and some nothing.
"""

from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.preprocessing.forecasts.past import Past, Seasons, mean_of, or_else, sampled

_SHARPNESS = 4  # A forecast that errs twice as much as another has a sixteenth of its weight.
_DOUBT = 2.0  # A mean error counts for so many standard errors more.
_MOST_TRIALS_A_LONG_SEASON = 168
_FEWEST_STEPS_JUDGED = 12


class Blend(NamedTuple):
    forecast: Array
    error: Array
    """The recent mean error of the best simple forecast. Infinite where none has been tried."""
    pulls: dict[str, Array]
    """How far each simple forecast is from the blend, times its weight."""


class Baseline:
    """Of one series, whose `Past` it moves to the origins that it is asked about."""

    def __init__(self, y: Past, first: int, seasons: Seasons, steps: int) -> None:
        self._y, self._seasons, self._steps = y, seasons, steps
        stride = max(seasons.long // _MOST_TRIALS_A_LONG_SEASON, 1)
        targets, chances = sampled(y.values, first, stride)
        origins = targets - chances % steps - 1
        self._targets, origins = targets[origins >= 0], origins[origins >= 0]
        guesses = np.array(list(self._simple(origins, self._targets).values()))
        errors = np.pad(abs(guesses - y.values[self._targets]), ((0, 0), (1, 0)))
        self._counts, self._totals = (~np.isnan(errors)).cumsum(1), np.nancumsum(errors, 1)

    def at(self, origins: Indices, targets: Indices) -> Blend:
        simple = self._simple(origins, targets)
        guesses = np.array(list(simple.values()))
        errors = np.where(np.isnan(guesses), np.inf, self._recent_errors(origins))
        least = errors.min(axis=0)
        with np.errstate(invalid="ignore"):
            weights = np.where(errors == least, 1.0, least / errors) ** _SHARPNESS
        weights[np.isnan(guesses)] = 0.0
        weights /= np.maximum(weights.sum(axis=0), 1.0)
        last = self._y.latest()
        departures = np.nan_to_num(guesses - last)  # Or rounding would move a constant series.
        departure = (weights * departures).sum(axis=0)
        pulls = dict(zip(simple, weights * (departures - departure), strict=True))
        return Blend(last + departure, least, pulls)

    def _recent_errors(self, origins: Indices) -> Array:
        seasons = self._seasons
        judged = max((3 if seasons.are_years else 2) * seasons.long, _FEWEST_STEPS_JUDGED)
        # Every forecast from before a break has missed alike.
        since = np.where(self._y.starts > 0, self._y.starts + self._steps + 1, 0)
        oldest = np.minimum(np.maximum(origins - judged, since), origins)
        start, end = self._targets.searchsorted([oldest, origins], side="right")
        count = self._counts[:, end] - self._counts[:, start]
        total, some = self._totals[:, end] - self._totals[:, start], np.maximum(count, 1)
        return np.where(count > 0, total / some * (1 + _DOUBT / np.sqrt(some)), np.inf)

    def _simple(self, origins: Indices, targets: Indices) -> dict[str, Array]:
        """NaN where the history is too short."""
        y, (short, long, _), recent = self._y, self._seasons, self._seasons.recent
        y.from_origins(origins)
        level = or_else(y.mean(recent), y.latest())
        seasons_ahead = -((origins - targets) // short)
        count = 3 if self._seasons.are_years else 4
        earlier = y.same_phase(targets, long, count)
        levels = np.array([y.mean(recent, back * long) for back in range(1, count + 1)])
        gains = level - levels
        growth = np.clip(level / np.where(levels != 0, levels, np.nan), 0.5, 2)
        found = {"the last value": y.latest(), "the long mean": y.mean(long)}
        found |= {
            "the last long season": earlier[0],
            "long seasons, grown": mean_of(earlier * growth),
        }
        if self._seasons.are_years:
            return found | {
                "the level": level,
                "the last year, moved": earlier[0] + gains[0] * seasons_ahead,
                "the last year, half moved": earlier[0] + gains[0] * seasons_ahead / 2,
                "years, moved": mean_of(earlier + gains) + (seasons_ahead - 1) * gains[0],
            }
        days = y.same_phase(targets, short, 7)
        return found | {
            "the last season": days[0],
            "the last season, moved": days[0] + (level - y.mean(short, short)) * seasons_ahead,
            "seasons": mean_of(days),
            "seasons, moved": mean_of(days) + level - y.mean(long),
            "the last long season, moved": earlier[0] + gains[0],
            "long seasons": mean_of(earlier),
            "long seasons, moved": mean_of(earlier + gains),
        }
