"""What a model knows of the rows that it was trained on, and holds later rows to.

Each function takes the schema as one device has it, with its `DeviceScaling`, which is
`Model.transform_of(device).schema`. A model that was stored without guards has none.
"""

from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices, Mask
from fedmocha.core.columns import positions
from fedmocha.protocol.outline import UNBOUNDED, Schema, Sentinel, Summary, TimeColumn


class Limits(NamedTuple):
    """The lowest and highest cell that is believed in each column; infinite where any is."""

    low: Array
    high: Array

    def outside(self, cells: Floats) -> Mask:
        """For rows × those columns. An empty cell is not outside."""
        return (cells < self.low) | (cells > self.high)


def column_limits(schema: Schema) -> Limits | None:
    """For the `numeric_sources`: the numeric columns or, under a window, the stream's channels."""
    return Limits(*_ranges(schema)[:, :-1]) if schema.ranges.size else None


def target_limits(schema: Schema) -> Limits | None:
    return Limits(*_ranges(schema)[:, -1:]) if schema.ranges.size and not schema.classes else None


def never_negative(schema: Schema) -> bool:
    return (schema.scaling or schema).never_negative


def sentinels_of(schema: Schema) -> tuple[Sentinel, ...]:
    """The codes for a missing value: the fleet's, and the device's own."""
    return schema.sentinels + (schema.scaling.sentinels if schema.scaling else ())


def with_sentinels_emptied(cells: Floats, names: tuple[str, ...], schema: Schema) -> Floats:
    """Rows × the columns `names`, with NaN for each missing-value code. `cells` are not changed."""
    if not (codes := sentinels_of(schema)):
        return cells
    cells, columns = cells.copy(), positions(tuple(code.name for code in codes), names)
    for column, code in zip(columns.tolist(), codes, strict=True):
        if column >= 0:
            cells[cells[:, column] == code.value, column] = np.nan
    return cells


def sampling_steps(schema: Schema) -> tuple[float, ...]:
    """The least and the most seconds between the rows of a stream; empty where that is unknown."""
    own = schema.scaling.step if schema.scaling else 0.0
    return (own, own) if own else schema.steps


def time_lines(schema: Schema) -> tuple[TimeColumn, ...]:
    """The time columns, in the device's own zone."""
    own = {each.name: each for each in schema.scaling.times} if schema.scaling else {}
    return tuple(own.get(each.name, each) for each in schema.times)


def guarded_columns(outline: Summary | Schema) -> Indices:
    """For each range, the numeric column that it belongs with; one past the last is the target.
    A stream's channel belongs with its windows' mean."""
    width = len(outline.means)
    if not outline.window:
        return np.arange(width + 1)
    return np.array([*(i for i, name in enumerate(outline.names) if name.endswith(":mean")), width])


def _ranges(schema: Schema) -> Array:
    ranges = schema.ranges.astype(np.float64).reshape(2, -1)
    for own in schema.scaling.ranges if schema.scaling else ():
        ranges[:, own.column] = own.low, own.high
    return np.where(abs(ranges) >= UNBOUNDED, np.copysign(np.inf, ranges), ranges)
