"""Tables of one shape, side by side.

A statistic of each column of many small tables is that of each column of one wide table. So the
same functions serve a simulated fleet and a real device, whose table is a batch of one.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fedmocha.core.arrays import Indices
from fedmocha.data.table import Table, Text

# Few enough to stay in the cache, and for no statistic to be taken from a sample of the columns.
_BATCH_CELLS = 2**16


class TableBatch:
    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables, self.first = tables, tables[0]

    def __len__(self) -> int:
        return len(self.tables)

    @cached_property
    def wide(self) -> Table:
        """Its `numbers` are the numeric columns of every table."""
        if len(self) == 1:
            return self.first
        return Table(np.concatenate([table.numbers for table in self.tables], axis=1), None, None)

    @cached_property
    def targets(self) -> Any:
        """Tables × rows. Words are their codes."""
        if isinstance(self.first.target, Text):
            return np.array([table.target.codes for table in self.tables])
        return np.array([table.target for table in self.tables])

    def by_table(self, by_column: Any) -> Any:
        """From the wide table's columns, or rows × those, to the same with the tables first."""
        shape = (*by_column.shape[:-1], len(self), self.first.numbers.shape[1])
        return by_column.reshape(shape).swapaxes(0, -2)

    def rows(self, which: Sequence[Indices | None]) -> tuple[Table, Indices | None, Any]:
        """Equally many rows of each table, or None for all: a wide table that has them, which of
        its rows they are, and their targets. A table that is alone is not copied."""
        if which[0] is None:
            return self.wide, None, self.targets
        chosen = np.array(which)
        targets = np.take_along_axis(self.targets, chosen, axis=1)
        if len(self) == 1:
            return self.first, which[0], targets
        numbers = [table.numbers[rows] for table, rows in zip(self.tables, chosen, strict=True)]
        return Table(np.concatenate(numbers, axis=1), None, None), None, targets


def batches_of(
    tables: Sequence[Table], kinds: Sequence[Hashable | None]
) -> Iterator[tuple[list[int], TableBatch]]:
    """Each batch, after the places of its tables. Those have one shape and one of the `kinds`. A
    table of the kind None is alone, and so is a sparse one."""
    alike: dict[object, list[int]] = defaultdict(list)
    for place, (table, kind) in enumerate(zip(tables, kinds, strict=True)):
        types = table.numbers.dtype, getattr(table.target, "dtype", type(table.target))
        alone = kind is None or table.sparse
        alike[place if alone else (table.numbers.shape, types, kind)].append(place)
    for places in alike.values():
        rows, width = tables[places[0]].numbers.shape
        size = max(_BATCH_CELLS // max(rows * (width + 1), 1), 1)
        for start in range(0, len(places), size):
            own = places[start : start + size]
            yield own, TableBatch([tables[place] for place in own])
