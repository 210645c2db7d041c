"""The rows that a device learns its forecasts from, and those that they are judged on."""

import math
from dataclasses import replace

import numpy as np

from fedmocha.core.arrays import Indices
from fedmocha.core.horizons import DAY
from fedmocha.data.table import Table
from fedmocha.preprocessing.forecasts.features import SCALE, Features
from fedmocha.preprocessing.forecasts.past import sampled, seasons_of
from fedmocha.preprocessing.forecasts.series import Series, outlook_of, series_of, times_of
from fedmocha.protocol.outline import Outlook, Wild

_MOST_ROWS = 2**15
_HORIZONS_A_RARE_TARGET = 8
_SHORTEST_HISTORY = 4  # Steps.


def training_rows(table: Table, spec: str, outlook: Outlook | None = None) -> Table:
    """There may be none. A model's `outlook` stands in for the one that the table would give."""
    outlook = outlook or outlook_of(table, spec)
    if not (outlook and (series := series_of(table, outlook, times_of(table, outlook)))):
        return replace(table.take(slice(0)), text={})
    origins, ahead = trials(series, outlook, _MOST_ROWS)
    # Rows without a season behind them would teach the fleet to do without its seasons.
    seasons = seasons_of(outlook.step)
    for history in (seasons.long + _SHORTEST_HISTORY, seasons.short + _SHORTEST_HISTORY):
        if 3 * (seasoned := origins + ahead >= history).sum() >= len(origins):
            origins, ahead = origins[seasoned], ahead[seasoned]
            break
    rows = Features(series, outlook).rows(origins, ahead)
    assert rows.origins is not None
    sound = rows.origins[:, SCALE] > 0
    declared = {name: table.declared[name] for name in rows.text if name in table.declared}
    rows = replace(rows, source=table.source, unlabelled=table.unlabelled, declared=declared)
    if series.disbelieved:
        rows = replace(rows, wild=(Wild("", series.disbelieved),))
    return rows if sound.all() else rows.take(np.flatnonzero(sound))


def trials(series: Series, outlook: Outlook, most: int, since: int = 0) -> tuple[Indices, Indices]:
    """Origins and horizons for the targets from step `since` on, the oldest first."""
    values = series.values[since:]
    repeats = min(outlook.steps, _HORIZONS_A_RARE_TARGET) if outlook.step >= DAY else 1
    possible = repeats * np.count_nonzero(~np.isnan(values))
    stride = 2 ** math.ceil(math.log2(max(possible / most, 1)))
    targets, chances = sampled(values, series.first + since, stride)
    targets += since
    spread_out = np.arange(repeats) * outlook.steps // repeats
    ahead = ((chances[:, None] + spread_out) % outlook.steps + 1).ravel()
    origins = targets.repeat(repeats) - ahead
    usable = (origins >= _SHORTEST_HISTORY - 1) & ~np.isnan(series.values[origins.clip(0)])
    return origins[usable], ahead[usable]
