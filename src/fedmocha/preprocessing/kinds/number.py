"""Numbers: filled, centred and scaled by the fleet's statistics."""

from functools import cached_property
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices, Singles
from fedmocha.core.columns import among, mismatch, positions, without
from fedmocha.core.errors import InputError
from fedmocha.data.table import Table, column_names
from fedmocha.preprocessing.guards import (
    Limits,
    column_limits,
    sentinels_of,
    with_sentinels_emptied,
)
from fedmocha.preprocessing.kinds.part import Part
from fedmocha.preprocessing.kinds.vector import element_of
from fedmocha.preprocessing.ranges import ROUNDING
from fedmocha.protocol.outline import RANKS, Features, Schema

_LEAST_SPREAD = 1e-20


def unused_columns(schema: Schema) -> list[int]:
    """Those that were left out, but keep their place for want of names."""
    if schema.names or not schema.left_out:
        return []
    left_out = tuple(each.name for each in schema.left_out)
    found = positions(left_out, column_names(None, len(schema.means)))
    return list(found[found >= 0].tolist())


class NumberPart(Part):
    """All of the numeric columns, the elements of vectors among them."""

    def __init__(self, schema: Schema, features: Features) -> None:
        self._schema, self._scale, self.size = schema, features.scale, len(schema.means)
        self._ranked = features.scale == "rank"
        if self._ranked and schema.quantiles.size != RANKS * self.size:
            raise InputError("ranks need dense columns, and a device with five rows or more")
        # The kernel ignores a shift, and single precision needs one.
        self.centred = not self._ranked and (features.scale != "none" or features.components > 0)
        self.scaled = features.scale == "standard" or bool(schema.scaling or unused_columns(schema))

    @cached_property
    def means(self) -> Singles:
        """What stands in for each column's empty cells."""
        if (scaling := self._schema.scaling) is None:
            return self._schema.means
        means = self._schema.means.copy()
        means[list(scaling.columns)] = scaling.means
        return means

    @cached_property
    def factor(self) -> Array:
        factor = self._fleets_factor.copy()
        if (scaling := self._schema.scaling) and not self._ranked:
            factor[list(scaling.columns)] *= scaling.gains
        return factor

    @cached_property
    def variance(self) -> float:  # type: ignore[override]
        spreads = self._schema.spreads if len(self._schema.spreads) and not self._ranked else 1.0
        return float(np.sum((spreads * self._fleets_factor) ** 2))

    @cached_property
    def length(self) -> float:  # type: ignore[override]
        if self.centred or self._ranked:
            return self.variance
        return self.variance + float(np.sum((self._schema.means * self._fleets_factor) ** 2))

    @cached_property
    def _fleets_factor(self) -> Array:
        factor = np.ones(self.size)
        factor[unused_columns(self._schema)] = 0
        if self._scale == "standard":
            spreads, sizes = self._schema.spreads, np.abs(self._schema.means)
            varies = spreads > ROUNDING * sizes + _LEAST_SPREAD
            factor /= np.where(varies, spreads, np.maximum(sizes, 1))
        return factor

    @cached_property
    def _sentinels(self) -> list[tuple[int, float]]:
        """Each code for an empty cell, after the position of its column."""
        if not (codes := sentinels_of(self._schema)):
            return []
        where = positions(tuple(code.name for code in codes), tuple(self.names()))
        return [(i, code.value) for i, code in zip(where.tolist(), codes, strict=True) if i >= 0]

    @cached_property
    def _limits(self) -> Limits | None:
        """A cell outside them is an empty one. A stream's apply before its windows are cut."""
        return None if self._schema.window else column_limits(self._schema)

    @cached_property
    def _ranks(self) -> list[tuple[Array, Array]]:
        """For each column, the points of a line from its values to their ranks in the fleet. Ranks
        have a mean of 0 and a variance of 1, and equal quantiles share one."""
        knots = self._schema.quantiles.reshape(-1, RANKS).astype(np.float64)
        if scaling := self._schema.scaling:
            own = list(scaling.columns)
            knots[own] -= self._schema.means[own, None]
            knots[own] = knots[own] / np.array(scaling.gains)[:, None] + self.means[own, None]
            if scaling.quantiles:
                unshared = [i for i in own if i in self._schema.unshared]
                knots[unshared] = np.reshape(scaling.quantiles, (-1, RANKS))
        levels, lines = np.linspace(-(3**0.5), 3**0.5, RANKS), []
        for row in knots:
            values, which = np.unique(row, return_inverse=True)
            lines.append((values, np.bincount(which, levels) / np.bincount(which)))
        return lines

    def names(self) -> list[str]:
        return list(column_names(self._schema.names, self.size))

    def export(self) -> list[dict[str, Any]]:
        inputs: list[dict[str, Any]] = []
        for name, mean in zip(self.names(), self.means.tolist(), strict=True):
            inputs.append({"column": name, "fill": mean})
            if element := element_of(name):
                inputs[-1] |= {"vector": element[0], "index": element[1]}
        for each, (values, ranks) in zip(inputs, self._ranks if self._ranked else (), strict=False):
            each |= {"quantiles": values.tolist(), "ranks": ranks.tolist()}
        for column, value in self._sentinels:
            inputs[column].setdefault("missing", []).append(value)
        for each, *ends in zip(inputs, *self._limits, strict=True) if self._limits else ():
            if np.isfinite(ends).any():
                each["range"] = [float(end) if np.isfinite(end) else None for end in ends]
        return inputs

    def write(self, table: Table, rows: Indices | slice, out: Floats) -> None:
        numbers = self._filled(table, rows)
        if self.centred:
            np.subtract(numbers, self.means, out=out)
        else:
            out[:] = numbers

    def matrix(self, table: Table, rows: Indices) -> Any:
        from scipy.sparse import csr_array

        if not table.sparse:
            return csr_array(self._filled(table, rows), dtype=np.float64)
        matrix = table.numbers[rows]
        if (order := self._order(table)) is not None:
            matrix = matrix[:, order]
            matrix.data[order[matrix.indices] < 0] = 0
        matrix.resize(len(rows), self.size)
        empty = np.isnan(matrix.data)
        for column, value in self._sentinels:
            empty |= (matrix.indices == column) & (matrix.data == value)
        if limits := self._limits:
            empty |= Limits(*(ends[matrix.indices] for ends in limits)).outside(matrix.data)
        matrix.data[empty] = self.means[matrix.indices[empty]]
        return matrix

    def _filled(self, table: Table, rows: Indices | slice) -> Floats:
        numbers: Floats = table.numbers[rows]
        if (order := self._order(table)) is not None:
            # A position of -1 picks the added column, which is empty.
            numbers = np.pad(numbers, ((0, 0), (0, 1)), constant_values=np.nan)[:, order]
        if self._sentinels:
            numbers = with_sentinels_emptied(numbers, tuple(self.names()), self._schema)
        if self._limits:
            # An empty cell fails both comparisons.
            sound = (numbers >= self._limits.low) & (numbers <= self._limits.high)
            numbers = numbers if sound.all() else np.where(sound, numbers, self.means)
        elif np.isnan(numbers.sum()):
            numbers = np.where(np.isnan(numbers), self.means, numbers)
        if self._ranked:
            lines = zip(numbers.T, self._ranks, strict=True)
            numbers = np.stack([np.interp(column, *line) for column, line in lines], axis=1)
        return numbers

    def _order(self, table: Table) -> Indices | None:
        """Where the table has each column; None if all are in place."""
        width = table.numbers.shape[1]
        if (table.names or ()) == self._schema.names and (table.sparse or width == self.size):
            return None
        own, fleets = column_names(table.names, width), tuple(self.names())
        if fault := mismatch(
            missing=[] if table.names or not width else without(fleets, own),
            extra=[] if table.names else without(own, fleets),
            words=among(list(table.text), fleets),
            numbers=[],
        ):
            raise table.error(fault)
        return positions(fleets, own)
