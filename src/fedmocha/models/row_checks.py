"""Whether the rows that a model is given are of the sort that it was trained on."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Floats
from fedmocha.core.columns import positions
from fedmocha.core.limits import MAX_MAGNITUDE
from fedmocha.core.words import listing, quote
from fedmocha.data.table import Table, column_names
from fedmocha.models.other_units import Usual, in_other_units
from fedmocha.preprocessing.guards import (
    Limits,
    column_limits,
    sampling_steps,
    time_lines,
    with_sentinels_emptied,
)
from fedmocha.preprocessing.kinds.time import read_times
from fedmocha.preprocessing.ranges import OPEN_RANGE
from fedmocha.preprocessing.schema import numeric_sources
from fedmocha.preprocessing.windows import spacing_of
from fedmocha.protocol.outline import UNBOUNDED, DeviceScaling, Range, Schema, TimeColumn

_OVERRULE = "or give `as_is=` to take the rows as they are"
_Q5_TO_Q95 = 3.29  # Spreads, in a bell curve.


class RowChecks:
    """The checks for one device, whose `scaling` is in `schema`. Without guards, all rows pass."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._names = tuple(numeric_sources(schema))
        self._limits = limits = column_limits(schema)
        if limits is not None:
            # Another device's own column has a range of no width. It is unused here, and not wild.
            unused = limits.low == limits.high
            self._limits = Limits(
                np.where(unused, -np.inf, limits.low), np.where(unused, np.inf, limits.high)
            )

    def check(self, table: Table) -> Counter[str]:
        """Refuse a stream at another rate, or a column in other units. Returns how many cells of
        each column are outside its range, and so will count as empty."""
        if table.window:
            return Counter()
        if self._schema.window:
            self._check_rate(table)
        self._check_overflows(table)
        if self._limits is None or table.sparse:
            return self._wild_times(table)
        cells = self._cells(table)
        if fault := self.other_units(cells):
            raise table.error(fault)
        wild = np.bincount(np.flatnonzero(self._limits.outside(cells)) % len(self._names))
        counts = Counter({self._names[i]: int(wild[i]) for i in np.flatnonzero(wild)})
        return counts + self._wild_times(table)

    def other_units(self, cells: Floats) -> str:
        """What is wrong with these rows × the model's columns, if any is in other units."""
        if self._usual is None or not (odd := in_other_units(cells, self._usual)):
            return ""
        first, *others = odd
        mean, spread = self._usual.means[first.column], self._usual.spreads[first.column]
        trained = f"{mean:.4g} ± {spread:.2g}" if spread else f"about {mean:.4g}"
        likewise = f" (likewise {listing([self._names[each.column] for each in others])})"
        return (
            f"{quote(self._names[first.column])} seems to be in other units: it is "
            f"{first.mean:.4g} ± {first.spread:.2g} here, and was {trained} in training"
            f"{likewise if others else ''}. Convert it, {_OVERRULE}"
        )

    def _check_overflows(self, table: Table) -> None:
        """A cell past the limit on a number is let in only where a range will empty it."""
        stored = table.numbers.data if table.sparse else table.numbers
        if not too_large(stored):
            return
        past = abs(stored) > MAX_MAGNITUDE
        names = column_names(table.names, table.numbers.shape[1])
        columns = table.numbers.indices[past] if table.sparse else past.nonzero()[1]
        limits, where = column_limits(self._schema), positions(names, self._names)
        for i in np.unique(columns).tolist():
            cells, at = np.asarray(table.column(names[i]), np.float64), where[i]
            cells = cells[abs(cells) > MAX_MAGNITUDE]
            ranged = limits and at >= 0 and Limits(limits.low[at], limits.high[at])
            if not (ranged and ranged.outside(cells).all()):
                raise table.error(
                    f"a cell of {quote(names[i])} is past the limit of ±{MAX_MAGNITUDE:g}, and no "
                    "range makes it an empty one"
                )

    def _wild_times(self, table: Table) -> Counter[str]:
        wild: Counter[str] = Counter()
        for line in time_lines(self._schema):
            # A range of no width is that of another device's own column.
            if line.range and line.range[0] < line.range[1]:
                times = read_times(table, line.name, line.order, line.zone)[0]
                wild[line.name] = int(Limits(*np.array(line.range)).outside(times).sum())
        return +wild

    def _check_rate(self, table: Table) -> None:
        if not (steps := sampling_steps(self._schema)):
            return
        spacing = spacing_of(table, self._schema)
        if spacing.step > 0 and not spacing.fits(steps):
            trained = " to ".join(dict.fromkeys(map(_rate, sorted(steps, reverse=True))))
            raise table.error(
                f"its rows come at {_rate(spacing.step)}, and the model was trained at {trained}. "
                f"Resample the stream or check its clock's units, {_OVERRULE}"
            )

    def _cells(self, table: Table) -> Floats:
        """Rows × the model's columns, with NaN for an absent column or a missing-value code."""
        cells = table.numbers
        own = column_names(table.names, cells.shape[1])
        if own != self._names:
            where = positions(self._names, own)
            cells = np.pad(cells, ((0, 0), (0, 1)), constant_values=np.nan)[:, where]
        return with_sentinels_emptied(cells, self._names, self._schema)

    @cached_property
    def _usual(self) -> Usual | None:
        if self._limits is None or not np.isfinite(self._limits).any():
            return None
        means, spreads = _moments(self._schema)
        if self._schema.window:
            means, spreads = self._of_channels(means, spreads)
        bounded = np.isfinite(self._limits.low) | np.isfinite(self._limits.high)
        return Usual(means, np.where(bounded, spreads, 0), self._limits)

    def _of_channels(self, means: Array, spreads: Array) -> tuple[Array, Array]:
        """Each raw channel's mean and spread, which is that between windows and within them."""
        mean, low, high = (
            positions(tuple(f"{name}:{feature}" for name in self._names), self._schema.names)
            for feature in ("mean", "q5", "q95")
        )
        within = (means[high] - means[low]) / _Q5_TO_Q95
        total = np.hypot(spreads[mean], within)
        return means[mean], np.where(spreads[mean] > 0, total, 0)


def too_large(values: Any) -> bool:
    """Whether any value is past the limit on a number, found without copying them."""
    highest = np.fmax.reduce(values, axis=None, initial=0)
    return bool(max(highest, -np.fmin.reduce(values, axis=None, initial=0)) > MAX_MAGNITUDE)


def wild_note(wild: Counter[str]) -> str:
    return (
        f"Cells far outside the range of training, and so taken for empty: {wild.total():,}, in "
        f"{listing([name for name, _ in wild.most_common()])}."
    )


def without_checks(schema: Schema) -> Schema:
    """The schema with every range open, and no sampling rate. A range of no width stays, since
    that is how one device's own column is kept from the others."""
    ranges = schema.ranges.reshape(2, -1)
    opened = np.where(ranges[0] < ranges[1], OPEN_RANGE, ranges)
    scaling = schema.scaling and scaling_without_checks(schema.scaling)
    times = _any_time(schema.times)
    return replace(schema, ranges=opened.ravel(), steps=(), times=times, scaling=scaling)


def scaling_without_checks(scaling: DeviceScaling) -> DeviceScaling:
    ranges = tuple(Range(each.column, -UNBOUNDED, UNBOUNDED) for each in scaling.ranges)
    return replace(scaling, ranges=ranges, step=0.0, times=_any_time(scaling.times))


def _any_time(lines: tuple[TimeColumn, ...]) -> tuple[TimeColumn, ...]:
    return tuple(replace(each, range=()) if len(set(each.range)) > 1 else each for each in lines)


def _moments(schema: Schema) -> tuple[Array, Array]:
    """Each numeric column's mean and spread in the device's own units; the spread may be 0."""
    means, spreads = schema.means.astype(np.float64), np.zeros(len(schema.means))
    if len(schema.spreads):
        spreads[:] = schema.spreads
    if schema.scaling:
        own = list(schema.scaling.columns)
        means[own] = schema.scaling.means
        spreads[own] /= schema.scaling.gains
    return means, spreads


def _rate(step: float) -> str:
    return f"{1 / step:.3g} Hz" if step <= 1 else f"one every {step:.4g} s"
