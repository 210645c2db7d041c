"""The part of a device's summary from which a model's guards are made."""

from collections import Counter
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Singles
from fedmocha.data.table import Table, column_names
from fedmocha.preprocessing.ranges import declared_range, in_singles, ranges_of
from fedmocha.preprocessing.windows import channels_of
from fedmocha.protocol.outline import Wild


def outline_guards(table: Table, times: Array | None, *, regression: bool) -> dict[str, Any]:
    """Those fields of the Summary, for a cleaned table. `times` are when its rows were recorded,
    and `regression` is whether its target may be one."""
    ranges = _found_ranges(table, times, regression=regression)
    if declared := _declared_ranges(table):
        ranges[:, list(declared)] = in_singles(np.array(list(declared.values())).T)
    wild: Counter[str] = Counter()
    for each in table.wild:
        wild[each.name] += each.cells
    lowest_declared, _ = table.declared_target.range or (0.0, 0.0)
    return {
        "wild": tuple(Wild(*each) for each in wild.items()),
        "ranges": ranges.ravel(),
        "declared_ranges": tuple(declared),
        "never_negative": regression and lowest_declared >= 0 and bool(table.target.min() >= 0),
        "step": float(f"{table.step:.3g}"),
    }


def _found_ranges(table: Table, times: Array | None, *, regression: bool) -> Singles:
    """Of the columns, or of a stream's channels, and then of the target."""
    target = table.target if regression else None
    if not table.window:
        return ranges_of(table.numbers, target, times)
    channels = [table.ranges.get(name, (0.0, 0.0)) for name in channels_of(table.names or ())]
    of_target = ranges_of(table.numbers[:, :0], target, None)
    return np.hstack([np.array(channels, np.float32).T, of_target])


def _declared_ranges(table: Table) -> dict[int, tuple[float, float]]:
    """By their places among those."""
    if not table.declared and not declared_range(table.declared_target):
        return {}
    columns = column_names(table.names, table.numbers.shape[1])
    names = channels_of(columns) if table.window else columns
    said = [*(table.declared.get(name) for name in names), table.declared_target]
    return {i: ends for i, each in enumerate(said) if each and (ends := declared_range(each))}
