"""A forecast's errors: in the user's units, by horizon, and as the width of its intervals."""

import math
from itertools import pairwise
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from fedmocha.core.arrays import Array, Indices
from fedmocha.preprocessing.forecasts.features import (
    ACTUAL,
    FLOOR,
    LAST_SEASON,
    LAST_VALUE,
    MOST_SEASON_PARTS,
    SCALE,
    SEASON_PART,
    STEPS_AHEAD,
)

USUAL_INTERVAL = 0.9
FIGURES = ROWS, RMSE, OF_LAST_VALUE, OF_LAST_SEASON, JUDGED, HELD = range(6)
"""Of each band of horizons, in `Scores.horizons`. The last two count rows that had an interval of
the usual share, and those that it held."""
_MOST_BANDS = 6
_ROWS_OF_THE_FLEETS = 12.0  # That the fleet's spread counts for, among a device's own errors.
_ROWS_OF_ALL_HORIZONS = 20.0  # And those of all horizons, among one band's.
_ROWS_OF_ALL_PARTS = 8.0  # And those of the whole season, among one part's.
_QUIET_PART = 0.35  # Of the usual error. The zeros of a closed shop say nothing of its open hours.
_STRETCHES = 4


def band_ends(steps: int) -> Indices:
    """The furthest horizon of each band. They widen, as the errors of neighbours grow alike."""
    ends = np.arange(1, steps + 1) if steps <= _MOST_BANDS else np.geomspace(1, steps, _MOST_BANDS)
    return np.unique(np.round(ends).astype(np.intp))


def misses(predicted: Array, origins: Array) -> Array:
    """As the target is measured. No forecast is below 0 where no reading has been."""
    return np.asarray(origins[:, ACTUAL] - np.maximum(predicted, origins[:, FLOOR]))


def squared_errors(predicted: Array, origins: Array) -> Array:
    """In the user's units."""
    return np.asarray((misses(predicted, origins) * origins[:, SCALE]) ** 2)


def naive_squared_errors(origins: Array) -> Array:
    """Two rows: of repeating the last value, and the last season."""
    return np.array([squared_errors(origins[:, c], origins) for c in (LAST_VALUE, LAST_SEASON)])


def naive_mean_square(origins: Array) -> float:
    """Of whichever of those two does better."""
    return float(naive_squared_errors(origins).mean(axis=1).min())


def margins(
    missed: Array,
    ahead: Array | Indices,
    steps: int,
    share: float,
    fleets_spread: float,
    times: int | None = None,
) -> NDArray[np.float64]:
    """Two rows, what to add to a forecast for its interval's ends, for each horizon. They are
    quantiles of the errors that were `missed` at the horizons `ahead`, with some of the fleet's.
    Errors at one of the `times` that were forecast count as one."""
    ends, sizes = band_ends(steps), np.abs(missed)
    bands, overall = ends.searchsorted(ahead), float(sizes.mean()) if sizes.any() else 1.0
    counts = np.bincount(bands, minlength=len(ends)) + _ROWS_OF_ALL_HORIZONS
    growth = (np.bincount(bands, sizes, len(ends)) / overall + _ROWS_OF_ALL_HORIZONS) / counts
    middles = np.sqrt(ends * (np.append(0, ends[:-1]) + 1))
    by_horizon = np.interp(np.log(np.arange(1, steps + 1)), np.log(middles), growth)
    tails = np.array([1 - share, 1 + share]) / 2
    fleets = fleets_spread * np.array([NormalDist().inv_cdf(each) for each in tails])
    if not len(missed):
        return np.outer(fleets, by_horizon)
    own = np.quantile(missed / by_horizon[ahead.astype(np.intp) - 1], tails, method="weibull")
    # The further out a quantile is, the more errors it takes to know it.
    fleets_rows = _ROWS_OF_THE_FLEETS * (1 - USUAL_INTERVAL) / (1 - share)
    weight = (times or len(missed)) / ((times or len(missed)) + fleets_rows)
    low, high = weight * own + (1 - weight) * fleets
    return np.outer([min(low, 0.0), max(high, 0.0)], by_horizon)


def interval_offsets(
    missed: Array,
    earlier: Array,
    later: Array,
    steps: int,
    share: float,
    fleets_spread: float,
    times: int | None = None,
) -> Array:
    """As `margins`, for the rows whose origins are `later`, from those that were `missed` earlier.
    A home's evenings are less sure than its nights, so each part of a season has its own width."""
    parts, sizes = earlier[:, SEASON_PART].astype(np.intp), np.abs(missed)
    usual = float(sizes.mean()) if sizes.any() else 1.0
    counts, totals = (np.bincount(parts, x, MOST_SEASON_PARTS) for x in (None, sizes / usual))
    gains = (totals + _ROWS_OF_ALL_PARTS) / (counts + _ROWS_OF_ALL_PARTS)
    telling = gains[parts] >= min(_QUIET_PART, gains[parts].max(initial=0))
    # An error has no say in its own gain, as a later one will have none.
    others = totals[parts] - sizes / usual + _ROWS_OF_ALL_PARTS
    others /= counts[parts] - 1 + _ROWS_OF_ALL_PARTS
    evened, ahead = (missed / others)[telling], earlier[telling, STEPS_AHEAD]
    widths = margins(evened, ahead, steps, share, fleets_spread, times)
    later_ahead, later_parts = later[:, [STEPS_AHEAD, SEASON_PART]].astype(np.intp).T
    return np.asarray(widths[:, later_ahead - 1] * gains[later_parts])


def by_horizon(predicted: Array, origins: Array, steps: int, fewest: int) -> tuple[float, ...]:
    """`FIGURES` for each band, end to end, of rows in order of time. Each stretch of the later half
    is given intervals from the errors before it. A band of under `fewest` rows has zeros."""
    missed, ahead = misses(predicted, origins), origins[:, STEPS_AHEAD]
    judged, held = np.zeros((2, len(origins)))
    for start, end in pairwise(
        np.linspace(len(origins) / 2, len(origins), _STRETCHES + 1).astype(int)
    ):
        spread = math.sqrt(np.mean(missed[:start] ** 2)) if start else 1.0  # For the fleet's.
        trials = missed[:start], origins[:start], origins[start:end]
        low, high = interval_offsets(*trials, steps, USUAL_INTERVAL, spread)
        judged[start:end] = 1
        held[start:end] = (low <= missed[start:end]) & (missed[start:end] <= high)
    squares = [squared_errors(predicted, origins), *naive_squared_errors(origins)]
    bands, figures = band_ends(steps).searchsorted(ahead), []
    for band in range(len(band_ends(steps))):
        inside = bands == band
        if (rows := int(inside.sum())) < max(fewest, 1):
            figures += [0.0] * len(FIGURES)
            continue
        errors = (math.sqrt(each[inside].mean()) for each in squares)
        figures += [rows, *errors, judged[inside].sum(), held[inside].sum()]
    return tuple(map(float, figures))
