"""The part of a device's summary from which a model's guards are made."""

from itertools import starmap
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Singles
from fedmocha.data.table import Table, column_names
from fedmocha.preprocessing.batches import TableBatch
from fedmocha.preprocessing.ranges import declared_range, in_singles, ranges_of
from fedmocha.preprocessing.windows import channels_of
from fedmocha.protocol.outline import Wild


def outline_guards(
    batch: TableBatch, times: Array | None, *, regression: bool
) -> list[dict[str, Any]]:
    """Those fields of the Summary, for each cleaned table. `times` are when the rows were recorded,
    for a table that is alone, and `regression` is whether the target may be a quantity."""
    targets = batch.targets if regression else np.zeros(batch.targets.shape)
    lowest_declared, _ = batch.first.declared_target.range or (0.0, 0.0)
    never_negative = (targets.min(axis=1) >= 0) & (regression and lowest_declared >= 0)
    found, fields = _found_ranges(batch, targets.T, times), []
    for table, ranges, positive in zip(batch.tables, found, never_negative.tolist(), strict=True):
        if declared := _declared_ranges(table):
            ranges[:, list(declared)] = in_singles(np.array(list(declared.values())).T)
        wild: dict[str, int] = {}
        for each in table.wild:
            wild[each.name] = wild.get(each.name, 0) + each.cells
        fields.append(
            {
                "wild": tuple(starmap(Wild, wild.items())),
                "ranges": ranges.ravel(),
                "declared_ranges": tuple(declared),
                "never_negative": positive,
                "step": table.step and float(f"{table.step:.3g}"),
            }
        )
    return fields


def _found_ranges(batch: TableBatch, targets: Array, times: Array | None) -> Singles:
    """For each table: of the columns, or of a stream's channels, and then of the target."""
    if (first := batch.first).window:
        channels = [first.ranges.get(name, (0.0, 0.0)) for name in channels_of(first.names or ())]
        of_target = ranges_of(first.numbers[:, :0], targets, None)
        return np.hstack([np.array(channels, np.float32).T, of_target])[None]
    ranges = ranges_of(batch.wide.numbers, targets, times)
    of_columns, of_targets = ranges[:, : -len(batch)], ranges[:, -len(batch) :]
    return np.dstack([batch.by_table(of_columns), of_targets.T])


def _declared_ranges(table: Table) -> dict[int, tuple[float, float]]:
    """By their places among those."""
    if not table.declared and not declared_range(table.declared_target):
        return {}
    columns = column_names(table.names, table.numbers.shape[1])
    names = channels_of(columns) if table.window else columns
    said = [*(table.declared.get(name) for name in names), table.declared_target]
    return {i: ends for i, each in enumerate(said) if each and (ends := declared_range(each))}
