"""A series' seasons, and what is known of it at an origin."""

from typing import Any, NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.horizons import DAY, MONTH

_FEWEST_FOR_A_SPREAD = 8
_BLOCK_STEPS = 2**15
_SPREADS_OF_A_BREAK, _READINGS_OF_A_BREAK = 6.0, 3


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
    def recent(self) -> int:
        """The steps whose mean is the series' level."""
        return min(self.short, 8) if self.are_years else self.short

    @property
    def memory(self) -> int:
        """But for a horizon more, no older step bears on a forecast."""
        return max(7 * max(self.long, _FEWEST_FOR_A_SPREAD), 4 * self.year)


def seasons_of(step: float) -> Seasons:
    if step < DAY:
        day = max(round(DAY / step), 1)
        return Seasons(day, 7 * day, 0)
    if step == DAY:
        return Seasons(7, 28, 364)
    year = max(round(12 * MONTH / step), 1)
    return Seasons(year, year, year)


class Past:
    """One column, as it is known at each of some origins."""

    def __init__(self, values: Array) -> None:
        self.values, seen = values, ~np.isnan(values)
        self._breaks: list[tuple[int, int, int]] = []
        """The step of each, and the first and the last origin for which it holds."""
        self._base = float(values[seen.argmax()]) if seen.any() else 0.0
        counts = np.zeros(len(values) + 1, np.int32)
        totals, squares = np.zeros((2, len(values) + 1))
        counts[1:] = seen
        np.subtract(values, self._base, out=totals[1:], where=seen)
        np.square(totals, out=squares)
        self._sums = [np.cumsum(each, out=each) for each in (counts, totals, squares)]
        self._latest = np.maximum.accumulate(np.arange(len(values), dtype=np.int32) * seen)

    def from_origins(self, origins: Indices) -> None:
        self._origins, self.starts = origins, np.zeros(len(origins), np.intp)
        """For each origin, the first step that counts."""
        for step, first, last in self._breaks:
            self.starts[(origins >= first) & (origins <= last)] = step

    def find_breaks(self, width: int) -> None:
        """From now on, what came before a great jump does not count while the series stays away, as
        after a meter's reset. A jump is judged by the spread of the `width` steps before it."""
        seen, counts = ~np.isnan(self.values), self._sums[0]
        readings = self.values if seen.all() else self.values[seen]
        before = _before_jumps(readings, max(width, _FEWEST_FOR_A_SPREAD))

        def step_of(reading: Indices | int) -> Any:
            return counts.searchsorted(np.asarray(reading + 1, np.int32)) - 1

        self.from_origins(step_of(before))
        least, later = _SPREADS_OF_A_BREAK * self.spread(width), readings[before + 1]
        departures = later - self.mean(width)
        sizes = np.minimum(abs(later - readings[before]), abs(departures))
        is_great = (sizes > least) & (least > 0)
        for first, departure in zip(before[is_great] + 1, departures[is_great], strict=True):
            away = _run_beyond(readings[first:], readings[first] - departure / 2, departure)
            if away >= _READINGS_OF_A_BREAK:
                sure = first + _READINGS_OF_A_BREAK - 1
                self._breaks.append((step_of(first), step_of(sure), step_of(first + away) - 1))

    def at(self, steps: Indices) -> Array:
        """NaN before the series' start, and after the origin."""
        inside = (steps >= self.starts) & (steps <= self._origins)
        return np.where(inside, self.values[steps * inside], np.nan)

    def latest(self, lag: int = 0) -> Array:
        """The last reading that is at least so old, or else the first."""
        return np.asarray(self.values[self.latest_step(lag)])

    def latest_step(self, lag: int = 0) -> Indices:
        return np.asarray(self._latest[np.maximum(self._origins - lag, self.starts)])

    def _means(self, start: Indices, end: Indices, powers: int) -> list[Array]:
        start, end = np.maximum(start, self.starts), np.maximum(end, self.starts)
        count, *totals = (each[end] - each[start] for each in self._sums[: powers + 1])
        return [each / np.where(count > 0, count, np.nan) for each in totals]

    def mean(self, width: int, lag: int = 0) -> Array:
        end = self._origins + 1 - lag
        return self._means(end - width, end, 1)[0] + self._base

    def spread(self, readings: int) -> Array:
        """Of the last so many, however long ago a gap may have put them."""
        counts, end = self._sums[0], self._origins + 1
        start = counts.searchsorted(counts[end] - np.int32(max(readings, _FEWEST_FOR_A_SPREAD)))
        mean, square = self._means(start, end, 2)
        variance = square - mean**2
        return np.sqrt(np.where(variance > 1e-10 * square, variance, 0.0))  # The rest is rounding.

    def same_phase(self, targets: Indices, season: int, count: int, shift: int = 0) -> Array:
        """Seasons × origins: the last so many that are known, the latest first."""
        first = -((self._origins - targets - shift) // season)
        return self.at(targets + shift - (first + np.arange(count)[:, None]) * season)


def _before_jumps(readings: Array, width: int) -> Indices:
    """The readings after which there may be a break. A spread is at least half of the usual change
    from one reading to the next, so most are ruled out at little cost."""
    squares = np.diff(readings) ** 2
    usual = squares.cumsum()
    usual -= squares
    usual[width - 1 :] -= usual[: max(len(usual) - width + 1, 0)]
    usual *= (_SPREADS_OF_A_BREAK / 2) ** 2 / width
    found = np.flatnonzero(squares > usual)
    return found[found >= _FEWEST_FOR_A_SPREAD]


def _run_beyond(readings: Array, limit: float, direction: float) -> int:
    """How many of the first readings lie beyond the limit. Most such runs are short."""
    for most in (64, len(readings)):
        if (back := (readings[:most] - limit) * direction <= 0).any():
            return int(back.argmax())
    return len(readings)


def mean_of(rows: Array) -> Array:
    """Of the first axis, without its NaNs."""
    count = (~np.isnan(rows)).sum(axis=0)
    return np.asarray(np.nansum(rows, axis=0) / np.where(count > 0, count, np.nan))


def median_of(rows: Array) -> Array:
    ordered, count = np.sort(rows, axis=0), (~np.isnan(rows)).sum(axis=0)
    middle = np.take_along_axis(ordered, np.array([(count - 1) // 2, count // 2]).clip(0), axis=0)
    return np.asarray(middle.mean(axis=0))


def or_else(values: Array, otherwise: Array) -> Array:
    return np.where(np.isnan(values), otherwise, values)


def sampled(values: Array, first: int, stride: int) -> tuple[Indices, Indices]:
    """About one in `stride` of the steps that have a reading, each with a random number. Both
    follow from a step's own time, so a history that grows keeps those that it had."""
    steps, chances = [], []
    for start in range(0, max(len(values), 1), _BLOCK_STEPS):
        own = start + np.flatnonzero(~np.isnan(values[start : start + _BLOCK_STEPS]))
        drawn = _scrambled(own + first)
        kept = (drawn >> 16) % stride == 0
        steps.append(own[kept])
        chances.append(drawn[kept])
    return np.concatenate(steps), np.concatenate(chances)


def _scrambled(numbers: Indices) -> Indices:
    """31 bits that are as good as random, by multiplicative hashing."""
    mixed = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray(mixed >> np.uint64(33), np.intp)
