"""Categories: an indicator for each value, of those that several devices hold, and no others."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedmocha.core.arrays import Floats, Indices
from fedmocha.core.columns import positions
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_LEVELS
from fedmocha.core.words import in_order, key, quote
from fedmocha.data.table import Table
from fedmocha.preprocessing.kinds.part import Part
from fedmocha.preprocessing.sealing import copies_of, unseal
from fedmocha.preprocessing.summary import as_words
from fedmocha.protocol.outline import Category, Levels, Summary

_MANY_VALUES = 10  # On one device.
_FEW_ROWS = 10  # Of one value on one device.


def pool_categories(summaries: Mapping[str, Summary]) -> tuple[list[Levels], list[str]]:
    """Each text column's values, which may be none, and the columns with values left unread."""
    columns: dict[str, dict[str, Category]] = defaultdict(dict)
    for device, summary in summaries.items():
        for column in summary.text:
            columns[key(column.name)][device] = column
    pooled, partial = [], []
    for sent in columns.values():
        name = next(iter(sent.values())).name
        holders = copies_of({device: column.sealed for device, column in sent.items()})
        values = [value for column in sent.values() for value in column.values]
        shared = [copies for copies in holders if len(copies) > 1]
        lone = len(holders) - len(shared)
        rows = sum(summaries[device].rows for device in sent)
        vouched = any(column.declared for column in sent.values())
        if vouched or not _are_identifiers(lone, lone + sum(map(len, shared)), len(sent), rows):
            values += (value for copies in shared for value in unseal(copies))
        pooled.append(Levels(name, in_order(values)))
        if (count := len(pooled[-1].values)) > MAX_LEVELS:
            raise InputError(
                f"the column {quote(name)} has {count:,} distinct values, "
                f"and the limit is {MAX_LEVELS:,}: leave it out with `ignore=`"
            )
        if lone and count:
            partial.append(name)
    return pooled, partial


def _are_identifiers(lone: int, sent: int, devices: int, rows: int) -> bool:
    """Kinds recur from device to device, and people mostly do not. Two sites may well share a
    patient, so of such a column not even the shared values are read."""
    thin = sent >= _MANY_VALUES * devices and rows <= _FEW_ROWS * sent
    return lone > (0.2 if thin else 0.5) * sent


class CategoryPart(Part):
    length = 1.0

    def __init__(self, levels: Levels) -> None:
        self._name, self._values, self.size = levels.name, levels.values, len(levels.values)
        self.variance = 1 - 1 / max(self.size, 1)

    def names(self) -> list[str]:
        return [f"{self._name}={value}" for value in self._values]

    def export(self) -> list[dict[str, Any]]:
        return [{"column": self._name, "equals": value} for value in self._values]

    def write(self, table: Table, rows: Indices | slice, out: Floats) -> None:
        column = as_words(table.column(self._name)[rows])
        # The extra -1 is what an empty cell's code picks.
        found = np.append(positions(column.levels, self._values), -1)[column.codes]
        (filled,) = np.nonzero(found >= 0)
        out[:] = 0
        out[filled, found[filled]] = 1
