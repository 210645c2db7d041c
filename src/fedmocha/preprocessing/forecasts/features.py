"""One row for a target and a horizon, from nothing later than its origin.

The features are lined up with the target's time, so one model serves every horizon. They and the
target are measured from the series' recent level, in units of its recent spread, so that one fleet
can have devices of any size.
"""

import math
from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.horizons import DAY, MONTH
from fedmocha.data.table import Table, Text
from fedmocha.preprocessing.forecasts.series import Series
from fedmocha.protocol.outline import Outlook

LEVEL, SCALE, STEPS_AHEAD, LAST_VALUE, LAST_SEASON, FLOOR = range(6)
"""The columns of `Table.origins`. The last three are measured as the target is."""

_LARGEST = 10.0  # Of a feature.
_LIVES = (1, 3, 10, 40, 160, 640)  # Steps in which a recent departure fades to a third.
_FEWEST_FOR_A_SPREAD = 8
_BLOCK_ROWS = 2_048


class Seasons(NamedTuple):
    """In steps."""

    short: int
    """A day; for daily rows a week, and for rarer ones a year."""
    long: int
    """A week; for daily rows four, and for rarer ones a year again."""
    year: int
    """0 where years are too many steps to be of use."""

    @property
    def are_years(self) -> bool:
        return self.short == self.year

    @property
    def memory(self) -> int:
        """No older step bears on a forecast."""
        return 4 * max(self.long, self.year, _FEWEST_FOR_A_SPREAD) + self.long


def seasons_of(step: float) -> Seasons:
    if step < DAY:
        day = max(round(DAY / step), 1)
        return Seasons(day, 7 * day, 0)
    if step == DAY:
        return Seasons(7, 28, 364)
    year = max(round(12 * MONTH / step), 1)
    return Seasons(year, year, year)


class _Past:
    """One column, as it is known at each of some origins."""

    def __init__(self, values: Array, origins: Indices) -> None:
        self._values, self._origins, seen = values, origins, ~np.isnan(values)
        self._base = float(values[seen.argmax()]) if seen.any() else 0.0
        centred = np.where(seen, values - self._base, 0.0)
        self._sums = [np.append(0, each.cumsum()) for each in (seen, centred, centred**2)]
        self._latest = np.maximum.accumulate(np.arange(len(values)) * seen)

    def from_origins(self, origins: Indices) -> None:
        self._origins = origins

    def at(self, steps: Indices) -> Array:
        """NaN before the series' start, and after the origin."""
        inside = (steps >= 0) & (steps <= self._origins)
        return np.where(inside, self._values[steps * inside], np.nan)

    def latest(self, lag: int = 0) -> Array:
        """The last reading that is at least so old, or else the first."""
        return np.asarray(self._values[self._latest[np.maximum(self._origins - lag, 0)]])

    def _means(self, width: int, lag: int, powers: int) -> list[Array]:
        end = np.maximum(self._origins + 1 - lag, 0)
        start = np.maximum(end - width, 0)
        count, *totals = (each[end] - each[start] for each in self._sums[: powers + 1])
        return [each / np.where(count > 0, count, np.nan) for each in totals]

    def mean(self, width: int, lag: int = 0) -> Array:
        return self._means(width, lag, 1)[0] + self._base

    def spread(self, width: int) -> Array:
        mean, square = self._means(max(width, _FEWEST_FOR_A_SPREAD), 0, 2)
        variance = square - mean**2
        return np.sqrt(np.where(variance > 1e-10 * square, variance, 0.0))  # The rest is rounding.

    def same_phase(self, targets: Indices, season: int, count: int, shift: int = 0) -> Array:
        """Seasons × origins: the last so many that are known, the latest first."""
        first = -((self._origins - targets - shift) // season)
        return self.at(targets + shift - (first + np.arange(count)[:, None]) * season)


def _mean(rows: Array) -> Array:
    """Of the first axis, without its NaNs."""
    count = (~np.isnan(rows)).sum(axis=0)
    return np.asarray(np.nansum(rows, axis=0) / np.where(count > 0, count, np.nan))


def _median(rows: Array) -> Array:
    ordered, count = np.sort(rows, axis=0), (~np.isnan(rows)).sum(axis=0)
    middle = np.take_along_axis(ordered, np.array([(count - 1) // 2, count // 2]).clip(0), axis=0)
    return np.asarray(middle.mean(axis=0))


def _or(values: Array, otherwise: Array) -> Array:
    return np.where(np.isnan(values), otherwise, values)


def _cycles(y: _Past, targets: Indices, seasons: Seasons) -> dict[str, Array]:
    """Guesses at the target from the last days and weeks. One that is not known is their mean."""
    short, long, _ = seasons
    days, weeks = y.same_phase(targets, short, 28), y.same_phase(targets, long, 4)
    usual = _mean(days)
    guesses = {f"season {k + 1} back": days[k] for k in range(7)}
    guesses |= {f"mean of {count} seasons": _mean(days[:count]) for count in (7, 14, 28)}
    guesses |= {f"median of {count} seasons": _median(days[:count]) for count in (7, 28)}
    for shift, side in ((-1, "before"), (1, "after")):
        guesses[f"mean of 7 seasons, a step {side}"] = _mean(y.same_phase(targets, short, 7, shift))
    guesses |= {f"long season {k + 1} back": weeks[k] for k in range(2)}
    guesses |= {"mean of 4 long seasons": _mean(weeks), "median of 4 long seasons": _median(weeks)}
    levels = {"level of a long season": y.mean(long), "level of 4 long seasons": y.mean(4 * long)}
    levels |= {"level a season back": y.mean(short, short)}
    levels |= {"level a long season back": y.mean(short, long)}
    guesses = {name: _or(each, usual) for name, each in guesses.items()}
    return guesses | {name: _or(each, y.mean(4 * long)) for name, each in levels.items()}


def _years(y: _Past, origins: Indices, targets: Indices, year: int, width: int) -> dict[str, Array]:
    """Guesses from earlier years, each moved by what the level has gained since."""
    guesses, level = {}, y.mean(width)
    for shift, name in ((0, ""), (-1, ", a step before"), (1, ", a step after")):
        earlier, first = (
            y.same_phase(targets, year, 3, shift),
            (targets + shift - origins - 1) // year,
        )
        gains = np.array([level - y.mean(width, k * year) for k in (1, 2, 3)])
        guesses[f"earlier years{name}"] = _mean(earlier + gains * (first <= 0))
    return guesses | {"a year back": y.same_phase(targets, year, 1)[0]}


def _levels(y: _Past, origins: Indices, year: int) -> dict[str, Array]:
    widths = sorted({2, 4, max(year // 2, 2), max(year, 2)})
    levels = {f"level of {width} steps": y.mean(width) for width in widths}
    return levels | {"recent median": _median(y.at(origins - np.arange(13)[:, None]))}


def _departures(y: _Past, origins: Indices, level: Array, seasons: Seasons) -> dict[str, Array]:
    """What is unusual at the origin. It matters less with each step ahead."""
    short, long, _ = seasons
    last, few = y.latest(), max(short // 4, 2) if not seasons.are_years else 6
    found = {f"step {lag + 1} back": y.latest(lag) - level for lag in range(3)}
    found["last few steps"] = y.mean(few) - level
    found["change over a season"] = last - y.at(origins - short)
    if seasons.are_years:
        return found
    back = np.arange(1, 8)[:, None] * short
    usual = _mean(np.array([y.mean(few, lag) for lag in back.ravel().tolist()]))
    return found | {
        "last step against 7 seasons": last - _mean(y.at(origins - back)),
        "change over a long season": last - y.at(origins - long),
        "level against a long season": y.mean(long) - level,
        "last few steps against 7 seasons": y.mean(few) - usual,
    }


class Features:
    """Of one series."""

    def __init__(self, series: Series, outlook: Outlook) -> None:
        self._series, self._outlook, self._seasons = series, outlook, seasons_of(outlook.step)
        none = np.empty(0, np.intp)
        self._y = _Past(series.values, none)
        numbers = {name: x for name, x in series.known.items() if not isinstance(x, Text)}
        self._columns = {name: _Past(x, none) for name, x in (series.others | numbers).items()}
        self._negative = np.maximum.accumulate(series.values < 0)

    def rows(self, origins: Indices, ahead: Indices) -> Table:
        """For the step so far ahead of each origin. Its target is NaN where that is not known."""
        blocks = [
            self._block(origins[start : start + _BLOCK_ROWS], ahead[start : start + _BLOCK_ROWS])
            for start in range(0, max(len(origins), 1), _BLOCK_ROWS)
        ]
        numbers, bases = (np.concatenate([each[i] for each in blocks]) for i in (1, 2))
        targets, values = origins + ahead, self._series.values
        actual = np.where(targets < len(values), values[targets.clip(max=len(values) - 1)], np.nan)
        words = {name: x[targets] for name, x in self._series.known.items() if isinstance(x, Text)}
        return Table(
            numbers,
            blocks[0][0],
            _in_units(actual - bases[:, LEVEL], bases[:, SCALE]),
            {name: column.compact() for name, column in words.items()},
            groups=targets,
            outlook=self._outlook,
            origins=bases,
        )

    def _block(self, origins: Indices, ahead: Indices) -> tuple[tuple[str, ...], Array, Array]:
        y, seasons, targets = self._y, self._seasons, origins + ahead
        for column in (y, *self._columns.values()):
            column.from_origins(origins)
        width = min(seasons.short, 8) if seasons.are_years else seasons.short
        level = _or(y.mean(width), y.latest())
        scale = np.nan_to_num(5 * y.spread(seasons.long) + y.spread(4 * seasons.long)) / 6
        if seasons.are_years:
            guesses = _levels(y, origins, seasons.year)
        else:
            guesses = _cycles(y, targets, seasons)
        if seasons.year:
            guesses |= _years(y, origins, targets, seasons.year, width)
        lives = [life for life in _LIVES if life <= self._outlook.steps][-4:]
        fades = {life: np.exp((1 - ahead) / life) for life in {1, *lives}}
        features = {name: _in_units(each - level, scale) for name, each in guesses.items()}
        for name, each in _departures(y, origins, level, seasons).items():
            each = _in_units(each, scale)
            features |= {f"{name}, fading in {life}": each * fades[life] for life in sorted(fades)}
        features |= self._of_time(targets, ahead) | self._of_columns(targets, width, fades)
        last = y.latest()
        naive = last, _or(y.same_phase(targets, seasons.short, 1)[0], last)
        floor = np.where(self._negative[origins], -math.inf, _in_units(-level, scale))
        bases = level, scale, ahead, *(_in_units(each - level, scale) for each in naive), floor
        numbers = np.nan_to_num(np.array(list(features.values()), np.float32).T)
        return tuple(features), numbers.clip(-_LARGEST, _LARGEST), np.column_stack(bases)

    def _of_time(self, targets: Indices, ahead: Indices) -> dict[str, Array]:
        features, short = {"horizon": ahead / self._outlook.steps}, self._seasons.short
        angle = 2 * np.pi * ((targets + self._series.first) % short) / short
        for k in range(1, 1 if self._seasons.are_years else min(short // 2, 4) + 1):
            features |= {f"season cos{k}": np.cos(k * angle), f"season sin{k}": np.sin(k * angle)}
        return features

    def _of_columns(
        self, targets: Indices, width: int, fades: dict[int, Array]
    ) -> dict[str, Array]:
        features, lives = {}, sorted(fades)[1:] or [1]
        for name, column in self._columns.items():
            usual, spread = column.mean(width), np.nan_to_num(column.spread(self._seasons.memory))
            if isinstance(known := self._series.known.get(name), np.ndarray):
                # A flag that has never been set has no spread yet.
                change = known[targets] - usual
                features[f"{name}: ahead"] = _in_units(change, np.hypot(spread, change / 3))
                continue
            departure = _in_units(column.latest() - usual, spread)
            features |= {f"{name}: fading in {life}": departure * fades[life] for life in lives}
            change = _in_units(column.latest() - column.latest(3), spread)
            features[f"{name}: change"] = change * fades[lives[-1]]
        return features


def _in_units(values: Array, scale: Array) -> Array:
    """A history that has never varied has no unit, and is forecast by its level."""
    return np.asarray(values / np.where(scale > 0, scale, math.inf))
