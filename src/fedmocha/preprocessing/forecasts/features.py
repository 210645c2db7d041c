"""One row for a target and a horizon, from nothing later than its origin.

The features are lined up with the target's time, so one model serves every horizon. They and the
target are measured from the series' baseline forecast, in a unit between its recent spread and its
recent error, so that one fleet can have devices of any size.
"""

import math

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.data.table import Table, Text
from fedmocha.preprocessing.forecasts.baseline import Baseline
from fedmocha.preprocessing.forecasts.effects import KnownEffects
from fedmocha.preprocessing.forecasts.past import (
    Past,
    Seasons,
    mean_of,
    median_of,
    or_else,
    seasons_of,
)
from fedmocha.preprocessing.forecasts.series import Series
from fedmocha.protocol.outline import Outlook

BASELINE, SCALE, STEPS_AHEAD, SEASON_PART, LAST_VALUE, LAST_SEASON, FLOOR, ACTUAL = range(8)
"""The columns of `Table.origins`. The last four are measured as the target is."""
MOST_SEASON_PARTS = 24

_LARGEST = 5.0  # Of a feature.
# One surprise would outweigh hundreds of other rows, so a target is learned as no larger than this.
# A known column may foretell a large one, such as a day when the shop is closed.
_LARGEST_TARGET, _LARGEST_FORETOLD = 3.0, 30.0
_LIVES = (1, 3, 10, 40, 160, 640)  # Steps in which a recent departure fades to a third.
_BLOCK_ROWS = 2_048


def _cycles(y: Past, targets: Indices, seasons: Seasons) -> dict[str, Array]:
    """Guesses at the target from the last days and weeks. One that is not known is their mean."""
    short, long, _ = seasons
    days, weeks = y.same_phase(targets, short, 28), y.same_phase(targets, long, 4)
    usual, long_level = mean_of(days), y.mean(4 * long)
    guesses = {f"season {k + 1} back": days[k] for k in range(2)}
    guesses |= {f"mean of {count} seasons": mean_of(days[:count]) for count in (7, 28)}
    guesses |= {f"median of {count} seasons": median_of(days[:count]) for count in (7, 28)}
    for shift, side in ((-1, "before"), (1, "after")):
        guesses[f"mean of 7 seasons, a step {side}"] = mean_of(
            y.same_phase(targets, short, 7, shift)
        )
    guesses |= {f"long season {k + 1} back": weeks[k] for k in range(2)}
    guesses |= {
        "mean of 4 long seasons": mean_of(weeks),
        "median of 4 long seasons": median_of(weeks),
    }
    levels = {"level of a long season": y.mean(long), "level of 4 long seasons": long_level}
    levels |= {"level a season back": y.mean(short, short)}
    levels |= {"level a long season back": y.mean(short, long)}
    guesses = {name: or_else(each, usual) for name, each in guesses.items()}
    return guesses | {name: or_else(each, long_level) for name, each in levels.items()}


def _years(y: Past, origins: Indices, targets: Indices, year: int, width: int) -> dict[str, Array]:
    """Guesses from earlier years, each moved by what the level has gained since."""
    guesses, level = {}, y.mean(width)
    for shift, name in ((0, ""), (-1, ", a step before"), (1, ", a step after")):
        earlier, first = (
            y.same_phase(targets, year, 3, shift),
            (targets + shift - origins - 1) // year,
        )
        gains = np.array([level - y.mean(width, k * year) for k in (1, 2, 3)])
        guesses[f"earlier years{name}"] = mean_of(earlier + gains * (first <= 0))
    return guesses | {"a year back": y.same_phase(targets, year, 1)[0]}


def _levels(y: Past, origins: Indices, year: int) -> dict[str, Array]:
    widths = sorted({2, 4, max(year // 2, 2), max(year, 2)})
    levels = {f"level of {width} steps": y.mean(width) for width in widths}
    return levels | {"recent median": median_of(y.at(origins - np.arange(13)[:, None]))}


def _departures(y: Past, origins: Indices, level: Array, seasons: Seasons) -> dict[str, Array]:
    """What is unusual at the origin. It matters less with each step ahead."""
    short, long, _ = seasons
    last, few = y.latest(), max(short // 4, 2) if not seasons.are_years else 6
    found = {f"step {lag + 1} back": y.latest(lag) - level for lag in range(3)}
    found["last few steps"] = y.mean(few) - level
    found["change over a season"] = last - y.at(origins - short)
    if seasons.are_years:
        return found
    back = np.arange(1, 8)[:, None] * short
    usual = mean_of(np.array([y.mean(few, lag) for lag in back.ravel().tolist()]))
    return found | {
        "last step against 7 seasons": last - mean_of(y.at(origins - back)),
        "change over a long season": last - y.at(origins - long),
        "level against a long season": y.mean(long) - level,
        "last few steps against 7 seasons": y.mean(few) - usual,
    }


class Features:
    """Of one series."""

    def __init__(self, series: Series, outlook: Outlook) -> None:
        self._series, self._outlook, self._seasons = series, outlook, seasons_of(outlook.step)
        self._effects = KnownEffects(series, 1 if self._seasons.are_years else self._seasons.short)
        self._y = Past(self._effects.rest)
        self._y.find_breaks(self._seasons.long)
        numbers = {name: x for name, x in series.known.items() if not isinstance(x, Text)}
        self._columns = {name: Past(x) for name, x in (series.others | numbers).items()}
        self._baseline = Baseline(self._y, series.first, self._seasons, outlook.steps)
        self._negative = np.maximum.accumulate(series.values < 0)

    def rows(self, origins: Indices, ahead: Indices) -> Table:
        """For the step so far ahead of each origin. Its target is NaN where that is not known."""
        blocks = [
            self._block(origins[start : start + _BLOCK_ROWS], ahead[start : start + _BLOCK_ROWS])
            for start in range(0, max(len(origins), 1), _BLOCK_ROWS)
        ]
        numbers, bases = (np.concatenate([each[i] for each in blocks]) for i in (1, 2))
        targets = origins + ahead
        largest = _LARGEST_FORETOLD if self._series.known else _LARGEST_TARGET
        words = {
            name: self._effects.unexplained(name, column, origins, targets)
            for name, column in self._series.known.items()
            if isinstance(column, Text)
        }
        return Table(
            numbers,
            blocks[0][0],
            bases[:, ACTUAL].clip(-largest, largest),
            {name: column.compact() for name, column in words.items()},
            groups=targets,
            outlook=self._outlook,
            origins=bases,
        )

    def _block(self, origins: Indices, ahead: Indices) -> tuple[tuple[str, ...], Array, Array]:
        y, seasons, targets = self._y, self._seasons, origins + ahead
        expected = self._baseline.at((origins - 1).clip(0), origins).forecast
        baseline, error, pulls = self._baseline.at(origins, targets)
        for column in (y, *self._columns.values()):
            column.from_origins(origins)
        last = y.latest()
        level = or_else(y.mean(seasons.recent), last)
        spread = np.nan_to_num(5 * y.spread(seasons.long) + y.spread(4 * seasons.long)) / 6
        scale = np.where(np.isfinite(error) & (spread > 0), (spread + error) / 2, spread)
        if seasons.are_years:
            guesses = _levels(y, origins, seasons.year)
        else:
            guesses = _cycles(y, targets, seasons)
        if seasons.year:
            guesses |= _years(y, origins, targets, seasons.year, seasons.recent)
        guesses["level"] = level
        lives = [life for life in _LIVES if life <= self._outlook.steps][-4:]
        fades = {life: np.exp((1 - ahead) / life) for life in {1, *lives}}
        features = {name: _in_units(each - baseline, scale) for name, each in guesses.items()}
        features |= {f"pull of {name}": _in_units(each, scale) for name, each in pulls.items()}
        departures = _departures(y, origins, level, seasons)
        departures["surprise"] = y.at(origins) - expected
        for name, each in departures.items():
            each = _in_units(each, scale)
            features |= {f"{name}, fading in {life}": each * fades[life] for life in sorted(fades)}
        features |= self._of_time(targets, ahead) | self._of_columns(origins, targets, fades)
        numbers = np.nan_to_num(np.array(list(features.values()), np.float32).T)
        baseline = baseline + self._effects.at(origins, targets)
        bases = self._bases(origins, ahead, baseline, scale)
        return tuple(features), numbers.clip(-_LARGEST, _LARGEST), bases

    def _bases(self, origins: Indices, ahead: Indices, baseline: Array, scale: Array) -> Array:
        """The columns of `Table.origins`."""
        values, targets, season = self._series.values, origins + ahead, self._seasons.short
        earlier = targets + -ahead // season * season
        last = values[self._y.latest_step()]
        last_season = or_else(np.where(earlier >= 0, values[earlier.clip(0)], np.nan), last)
        actual = np.where(targets < len(values), values[targets.clip(max=len(values) - 1)], np.nan)
        last, last_season, zero, actual = (
            _in_units(each - baseline, scale) for each in (last, last_season, 0.0, actual)
        )
        floor = np.where(self._negative[origins], -math.inf, zero)
        parts = 1 if self._seasons.are_years else min(season, MOST_SEASON_PARTS)
        part = (targets + self._series.first) % season * parts // season
        return np.column_stack([baseline, scale, ahead, part, last, last_season, floor, actual])

    def _of_time(self, targets: Indices, ahead: Indices) -> dict[str, Array]:
        features, short = {"horizon": ahead / self._outlook.steps}, self._seasons.short
        angle = 2 * np.pi * ((targets + self._series.first) % short) / short
        for k in range(1, 1 if self._seasons.are_years else min(short // 2, 4) + 1):
            features |= {f"season cos{k}": np.cos(k * angle), f"season sin{k}": np.sin(k * angle)}
        return features

    def _of_columns(
        self, origins: Indices, targets: Indices, fades: dict[int, Array]
    ) -> dict[str, Array]:
        features, lives, width = {}, sorted(fades)[1:] or [1], self._seasons.recent
        for name, column in self._columns.items():
            usual, spread = column.mean(width), np.nan_to_num(column.spread(self._seasons.memory))
            if isinstance(known := self._series.known.get(name), np.ndarray):
                # A flag that has never been set has no spread yet.
                change = known[targets] - usual
                ahead = _in_units(change, np.hypot(spread, change / 3))
                features[f"{name}: ahead"] = ahead * self._effects.doubt(name, origins)
                continue
            departure = _in_units(column.latest() - usual, spread)
            features |= {f"{name}: fading in {life}": departure * fades[life] for life in lives}
            change = _in_units(column.latest() - column.latest(3), spread)
            features[f"{name}: change"] = change * fades[lives[-1]]
        return features


def _in_units(values: Array, scale: Array) -> Array:
    """A history that has never varied has no unit, and is forecast by its level."""
    return np.asarray(values / np.where(scale > 0, scale, math.inf))
