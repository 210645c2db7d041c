"""A table without its wild times, or without all of its wild cells."""

from dataclasses import replace

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.columns import positions
from fedmocha.data.table import Declaration, Table, Text, column_names
from fedmocha.preprocessing.cleaning import with_targets
from fedmocha.preprocessing.counters import in_one_direction
from fedmocha.preprocessing.kinds.dates import DAY
from fedmocha.preprocessing.kinds.time import read_times, time_columns
from fedmocha.preprocessing.wild import NO_ROWS, Witness, suspects, wild_rows
from fedmocha.preprocessing.wild_cells import (
    outside,
    rows_to_set_aside,
    wild_in_columns,
    with_cells_emptied,
)
from fedmocha.protocol.outline import Wild

_LONGEST_PAUSE = 730 * DAY


def without_wild_rows(table: Table, asked: str) -> Table:
    """The rows that training would use, for fitting a model whose columns are already agreed."""
    table, spoiled = without_wild_times(with_targets(table, asked))
    target, classes = table.target, None
    if isinstance(target, Text):
        classes = target.codes
    elif asked == "classes":
        classes = np.unique(target, return_inverse=True)[1]
    wild = wild_in_columns(table, classes, time_positions(table))
    aside = rows_to_set_aside([*spoiled, *wild.values()], len(table))
    table = with_cells_emptied(table, wild)
    if classes is not None or not len(aside):
        return table
    return table.take(np.delete(np.arange(len(table)), aside))


def time_positions(table: Table) -> list[int]:
    """Of the numeric columns that are times, which are judged by the seconds they stand for."""
    if not (times := tuple(time_columns(table))):
        return []
    found = positions(times, column_names(table.names, table.numbers.shape[1]))
    return list(found[found >= 0].tolist())


def without_wild_times(table: Table) -> tuple[Table, list[Indices]]:
    """With those cells emptied and counted. Also returns their rows, for each column."""
    found = []
    for name in () if table.is_derived else time_columns(table):
        if not len(rows := _wild_times(table, name)):
            continue
        if name in table.text:
            codes = table.text[name].codes.copy()
            codes[rows] = -1
            column = Text(table.text[name].levels, codes).compact()
            table = replace(table, text=table.text | {name: column})
        else:
            names = column_names(table.names, table.numbers.shape[1])
            table = with_cells_emptied(table, {int(positions((name,), names)[0]): rows})
        table = replace(table, wild=(*table.wild, Wild(name, len(rows))))
        found.append(rows)
    return table, found


def _wild_times(table: Table, name: str) -> Indices:
    times = read_times(table, name)[0]
    if limits := table.declared.get(name, Declaration()).range:
        return outside(times, limits)
    if not suspects(times[:, None]):
        return NO_ROWS
    return wild_rows(times, _time_witness(times), clock=True)


def _time_witness(times: Array) -> Witness | None:
    """Rows in no order cannot show whether a time is out of its place, so a pause is believed."""
    known = times[~np.isnan(times)]
    if in_one_direction(known):
        return None
    middle = np.median(known)
    return lambda _, cells: bool(abs(cells - middle).max() < _LONGEST_PAUSE)
