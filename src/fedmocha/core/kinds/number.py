"""Numbers: filled, centred and scaled by the fleet's statistics."""

from functools import cached_property
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices, Singles
from fedmocha.core.columns import among, mismatch, positions, without
from fedmocha.core.kinds.part import Part
from fedmocha.core.kinds.vector import element_of
from fedmocha.core.outline import Features, Schema
from fedmocha.core.table import Table, column_names

# A spread that is this small beside its mean is the rounding of a constant column.
_ROUNDING = 2e-7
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
        # The kernel ignores a shift, and single precision needs one.
        self.centred = features.scale != "none" or features.components > 0
        self.scaled = features.scale == "standard" or bool(schema.units or unused_columns(schema))

    @cached_property
    def means(self) -> Singles:
        """What stands in for each column's empty cells."""
        if (units := self._schema.units) is None:
            return self._schema.means
        means = self._schema.means.copy()
        means[list(units.columns)] = units.means
        return means

    @cached_property
    def factor(self) -> Array:
        factor = self._fleets_factor.copy()
        if units := self._schema.units:
            factor[list(units.columns)] *= units.gains
        return factor

    @cached_property
    def variance(self) -> float:  # type: ignore[override]
        spreads = self._schema.spreads if len(self._schema.spreads) else 1.0
        return float(np.sum((spreads * self._fleets_factor) ** 2))

    @cached_property
    def length(self) -> float:  # type: ignore[override]
        level = 0.0 if self.centred else np.sum((self._schema.means * self._fleets_factor) ** 2)
        return self.variance + float(level)

    @cached_property
    def _fleets_factor(self) -> Array:
        factor = np.ones(self.size)
        factor[unused_columns(self._schema)] = 0
        if self._scale == "standard":
            spreads, sizes = self._schema.spreads, np.abs(self._schema.means)
            varies = spreads > _ROUNDING * sizes + _LEAST_SPREAD
            factor /= np.where(varies, spreads, np.maximum(sizes, 1))
        return factor

    @cached_property
    def _sentinels(self) -> list[tuple[int, float]]:
        """Each code for an empty cell, after the position of its column."""
        schema = self._schema
        codes = schema.sentinels + (schema.units.sentinels if schema.units else ())
        if not codes:
            return []
        where = positions(tuple(c.name for c in codes), tuple(self.names()))
        return [(i, code.value) for i, code in zip(where.tolist(), codes, strict=True) if i >= 0]

    def names(self) -> list[str]:
        return list(column_names(self._schema.names, self.size))

    def export(self) -> list[dict[str, Any]]:
        inputs: list[dict[str, Any]] = []
        for name, mean in zip(self.names(), self.means.tolist(), strict=True):
            inputs.append({"column": name, "fill": mean})
            if element := element_of(name):
                inputs[-1] |= {"vector": element[0], "index": element[1]}
        for column, value in self._sentinels:
            inputs[column].setdefault("missing", []).append(value)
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
        matrix.data[empty] = self.means[matrix.indices[empty]]
        return matrix

    def _filled(self, table: Table, rows: Indices | slice) -> Floats:
        numbers: Floats = table.numbers[rows]
        if (order := self._order(table)) is not None:
            # A position of -1 picks the added column, which is empty.
            numbers = np.pad(numbers, ((0, 0), (0, 1)), constant_values=np.nan)[:, order]
        if self._sentinels:
            numbers = numbers.copy()
            for column, value in self._sentinels:
                numbers[numbers[:, column] == value, column] = np.nan
        if np.isnan(numbers.sum()):
            numbers = np.where(np.isnan(numbers), self.means, numbers)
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
