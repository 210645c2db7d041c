"""Which of a history's readings are believed. One false one would spoil hundreds of forecasts, but
a series' peaks are what it is forecast for."""

from collections.abc import Iterable

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.data.table import Declaration, Table, Text
from fedmocha.preprocessing.cleaning import without_coded_targets
from fedmocha.preprocessing.wild_cells import wild_in_target

_READINGS_OF_A_LEVEL = _READINGS_OF_A_HABIT = 3
_LARGEST_PEAK = 100.0  # Times the series' usual size.


def believed(cells: Array, in_order: Indices, said: Declaration, foretold: Mask) -> Array:
    """With codes such as -9999 emptied, and the wild cells that nothing explains."""
    rows = in_order[~np.isnan(cells)[in_order]]
    if not len(rows):
        return cells
    alone = Table(np.empty((len(rows), 0)), (), cells[rows], declared_target=said, places=rows)
    uncoded = without_coded_targets(alone)
    assert uncoded.places is not None
    wild = np.zeros(len(uncoded), bool)
    wild[wild_in_target(uncoded, "numbers")] = True
    if uncoded is alone and not wild.any():
        return cells
    if wild.any() and not said.range:
        readings = uncoded.target
        wild &= ~(_levels(readings, wild) | _peaks(readings, wild, foretold[uncoded.places]))
    found = np.full(len(cells), np.nan)
    found[uncoded.places[~wild]] = uncoded.target[~wild]
    return found


def _levels(readings: Array, wild: Mask) -> Mask:
    """A run of wild readings that vary is a change of level."""
    found = np.zeros(len(wild), bool)
    edges = np.flatnonzero(np.diff(wild, prepend=False, append=False))
    for start, end in edges.reshape(-1, 2).tolist():
        found[start:end] = len(np.unique(readings[start:end])) >= _READINGS_OF_A_LEVEL
    return found


def _peaks(readings: Array, wild: Mask, foretold: Mask) -> Mask:
    """Those that are foretold, or of a size that recurs, such as a boiler's every morning."""
    usual = readings[~wild]
    distances = readings[wild] - usual.mean()
    ordered, bounds = np.sort(distances), np.sort([distances / 2, distances * 2], axis=0)
    alike = ordered.searchsorted(bounds[1]) - ordered.searchsorted(bounds[0])
    is_possible = abs(distances) <= _LARGEST_PEAK * abs(usual).mean()
    found = np.zeros(len(wild), bool)
    found[wild] = is_possible & ((alike >= _READINGS_OF_A_HABIT) | foretold[wild])
    return found


def unusual_rows(columns: Iterable[Array | Text], rows: int) -> Mask:
    """Where a column that mostly has one value, as a holiday's has, has another."""
    found = np.zeros(rows, bool)
    for column in columns:
        cells = column.codes if isinstance(column, Text) else np.nan_to_num(column)
        others = cells != np.median(cells)
        found |= others & (2 * others.sum() < rows)
    return found
