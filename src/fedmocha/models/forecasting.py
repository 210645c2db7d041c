"""A model's forecast from a history, with intervals from its errors on the latest of that."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.columns import without
from fedmocha.core.errors import InputError
from fedmocha.core.horizons import span_text
from fedmocha.core.words import listing, quote
from fedmocha.data.table import Table, Text
from fedmocha.models.model import Model, check_share
from fedmocha.preprocessing.forecasts.errors import (
    interval_offsets,
    misses,
    naive_mean_square,
    squared_errors,
)
from fedmocha.preprocessing.forecasts.features import BASELINE, FLOOR, SCALE, Features
from fedmocha.preprocessing.forecasts.past import seasons_of
from fedmocha.preprocessing.forecasts.series import (
    Series,
    distinct_times,
    series_of,
    step_of,
    times_of,
)
from fedmocha.preprocessing.forecasts.stamps import next_stamps
from fedmocha.preprocessing.forecasts.training import trials
from fedmocha.protocol.outline import Outlook

_MOST_TRIALS = 800
# The latest history is so many horizons long, and at least so many long seasons or steps.
_HORIZONS_JUDGED, _SEASONS_JUDGED, _FEWEST_JUDGED = 10, 2, 60
_MOST_EVALUATED = 2**16
_ROWS_FOR_A_STEP = 10
_MORE_GAPS_AHEAD = 0.3
_READINGS_FOR_A_SCALE = 8
_GOLDEN = (5**0.5 - 1) / 2


class Forecast(NamedTuple):
    """For each step after the last labelled row."""

    forecast: Array
    lower: Array
    upper: Array


def outlook_of(model: Model) -> Outlook:
    if model.schema.outlook is None:
        raise InputError(
            "this model scores rows, with `predict`: train with `forecast=` to forecast"
        )
    return model.schema.outlook


def history_of(model: Model, table: Table, times: Array | None = None) -> Series:
    """Refuses rows at another step than the model's, or without its columns."""
    outlook = outlook_of(model)
    if isinstance(table.target, Text):
        raise table.error(f"{quote(outlook.target)} holds words, and the model's is a quantity")
    times = times_of(table, outlook) if times is None else times
    if (series := series_of(table, outlook, times)) is None:
        raise table.error(f"no row has both a time and a value of {quote(outlook.target)}")
    distinct = distinct_times(times)
    if len(distinct) >= _ROWS_FOR_A_STEP and (step := step_of(distinct)) != outlook.step:
        raise table.error(
            f"its rows are {span_text(step)} apart, and the model's {span_text(outlook.step)}"
        )
    columns = (
        name.rpartition(": ")[0] for name in without(model.schema.names, model.schema.optional)
    )
    if lacking := without([each for each in dict.fromkeys(columns) if each], table.headings):
        raise table.error(f"its columns differ from the fleet's: it lacks {listing(lacking)}")
    return series


def forecast(
    model: Model, table: Table, device: str | None, share: float
) -> dict[str, NDArray[Any]]:
    """The columns of `fedmocha forecast`, for the steps after the table's last labelled row."""
    check_share(share)
    model = model.of(device)
    model.weights_of(device)  # Refuses an unknown device.
    outlook = outlook_of(model)
    table, times = _latest_rows(table, outlook)
    series = history_of(model, table, times)
    _check_known_future(series, table)
    found = Forecaster(model, series, device).latest(share)
    return {"time": next_stamps(table, times, series, outlook), **found._asdict()}


def _latest_rows(table: Table, outlook: Outlook) -> tuple[Table, Array]:
    """Those that bear on the next forecast, with their times. A known column's effect may have been
    seen long ago, and so may the spread, where there are long gaps."""
    times, steps = times_of(table, outlook), history_used(outlook)
    if len(table) <= steps or outlook.known or isinstance(table.target, Text):
        return table, times
    last = np.fmax.reduce(times, where=~np.isnan(table.target), initial=-np.inf)
    rows = np.flatnonzero(times > last - steps * outlook.step)
    return (table.take(rows), times[rows]) if len(rows) >= steps // 2 else (table, times)


def evaluate_forecasts(model: Model, table: Table, device: str | None) -> dict[str, Any]:
    """One device's figures, from origins all along its rows but the first season."""
    model = model.of(device)
    series, outlook = history_of(model, table), outlook_of(model)
    season = seasons_of(outlook.step).short
    rows = Features(series, outlook).rows(
        *trials(series, outlook, _MOST_EVALUATED, since=min(season, len(series.values) // 2))
    )
    if not len(rows):
        return {"rows": 0}
    predicted, bases = model.as_is.scores(rows, device)[0], rows.origins
    assert bases is not None
    error = squared_errors(predicted, bases).mean() ** 0.5
    naive = naive_mean_square(bases) ** 0.5
    return {"rows": len(rows), "error": float(error), "naive_error": naive}


def _check_known_future(series: Series, table: Table) -> None:
    """A known number that is missing would pass for its usual value. An empty word is a value."""
    for name, column in series.known.items():
        if isinstance(column, Text):
            continue
        past, ahead = np.split(np.isnan(column), [len(series.values)])
        # Where some steps never have a row, such as weekends, the future may lack those too.
        if ahead.mean() > past.mean() + _MORE_GAPS_AHEAD * past.any():
            raise table.error(
                f"the model needs the future of {quote(name)}: add a row with an empty label for "
                f"each of the next {len(ahead):,} steps"
            )


def _steps_judged(outlook: Outlook) -> int:
    seasons = seasons_of(outlook.step)
    long = seasons.long if seasons.are_years else _SEASONS_JUDGED * seasons.long
    return max(_HORIZONS_JUDGED * outlook.steps // (1 + seasons.are_years), long, _FEWEST_JUDGED)


def history_used(outlook: Outlook) -> int:
    """The steps that bear on a forecast and its intervals."""
    return seasons_of(outlook.step).memory + _steps_judged(outlook) + 2 * outlook.steps


class Forecaster:
    """Of one history. Nothing after an origin bears on its forecast or its interval."""

    def __init__(self, model: Model, series: Series, device: str | None) -> None:
        self._model, self._device, self._values = model.of(device), device, series.values
        self._outlook = outlook_of(self._model)
        self._features = Features(series, self._outlook)
        self._season = seasons_of(self._outlook.step).short

    def latest(self, share: float) -> Forecast:
        return self.at(len(self._values) - 1, share)

    def at(self, origin: int, share: float) -> Forecast:
        """`share` is that of later values which the intervals are to hold."""
        steps, (tried_at, tried_ahead) = self._outlook.steps, self._trials(origin)
        origins = np.append(np.full(steps, origin), tried_at)
        rows = self._features.rows(origins, np.append(np.arange(1, steps + 1), tried_ahead))
        predicted, bases = self._predict(rows), rows.origins
        assert bases is not None
        judged = steps + np.flatnonzero(bases[steps:, SCALE] > 0)
        missed = misses(predicted[judged], bases[judged])
        times = len(np.unique((tried_at + tried_ahead)[judged - steps]))
        spread = self._fleets_spread(origin)
        own = bases[:steps]
        widths = interval_offsets(missed, bases[judged], own, steps, share, spread, times)
        middle = own[:, BASELINE] + own[:, SCALE] * np.maximum(predicted[:steps], own[:, FLOOR])
        unit = own[:, SCALE]
        if (~np.isnan(self._values[: origin + 1])).sum() < _READINGS_FOR_A_SCALE:
            unit = np.maximum(unit, abs(own[:, BASELINE]) / 2)
        found = np.vstack([middle, middle + unit * widths])
        return Forecast(*np.where(np.isinf(own[:, FLOOR]), found, found.clip(0)))

    def _fleets_spread(self, origin: int) -> float:
        """Of its held-out errors. Before a whole season, a forecast is no better than its level."""
        of_targets = self._model.schema.target_spread
        if origin < self._season:
            return 2 * of_targets  # The scale has seen only a part of the season, too.
        return self._model.spreads.get("", of_targets)

    def _predict(self, rows: Table) -> Array:
        return np.asarray(self._model.as_is.scores(replace(rows, groups=None), self._device)[0])

    def _trials(self, origin: int) -> tuple[Indices, Indices]:
        """Forecasts whose targets have come by then, spread evenly over times and horizons. Those
        from much less history than there now is would say little of the next."""
        steps, length = self._outlook.steps, min(_steps_judged(self._outlook), origin)
        count = min(_MOST_TRIALS, length * steps)
        targets = origin - np.arange(count) * length // max(count, 1)
        ahead = (np.arange(count) * _GOLDEN % 1 * steps).astype(np.intp) + 1
        origins = targets - ahead
        usable = ~np.isnan(self._values[targets] + self._values[origins.clip(0)])
        usable &= origins >= max(self._season, origin // 2)
        return origins[usable], ahead[usable]
