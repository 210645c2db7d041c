"""The fleet's one map from a table to a design matrix and its targets."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fedmocha.core import fourier
from fedmocha.core.arrays import Array, Floats, Indices, Mask, Singles
from fedmocha.core.columns import among, mismatch, positions, without
from fedmocha.core.errors import PeerError
from fedmocha.core.job import SCALES
from fedmocha.core.limits import MAX_COMPONENTS
from fedmocha.core.outline import Features, Schema
from fedmocha.core.rows import Rows
from fedmocha.core.schema import unused_columns
from fedmocha.core.summary import as_labels
from fedmocha.core.table import Table, Text, column_names
from fedmocha.core.words import key

# A spread that is this small beside its mean is the rounding of a constant column.
_ROUNDING = 2e-7
_LEAST_SPREAD = 1e-20


class Transform:
    """Inputs are the numeric columns and then each text column's indicators.

    A linear design is (input - shift) · factor, and an rbf design is random features of that.
    """

    def __init__(
        self, schema: Schema, features: Features, directions: Singles | None = None
    ) -> None:
        self.schema = schema
        self.features = features
        self._directions = directions
        self._numeric = len(schema.means)
        self.inputs = self._numeric + sum(len(column.values) for column in schema.text)
        self.size = (features.components or self.inputs) + 1
        if features.scale not in SCALES or not 0 <= features.components <= MAX_COMPONENTS:
            raise PeerError("the features asked for have an unknown scale, or are too many")
        if features.components and not (self.inputs and 0 < features.width < np.inf):
            raise PeerError("the rbf kernel needs columns and a positive width")
        needs_spreads = features.scale == "standard" or features.components
        if needs_spreads and len(schema.spreads) != self._numeric:
            raise PeerError("the features asked for need the columns' spreads")
        fourier.check_size(self.inputs, features.components)
        # The kernel ignores a shift, and single precision needs one.
        self._centred = features.scale != "none" or features.components > 0
        units = schema.units
        self._scaled = features.scale == "standard" or bool(units or unused_columns(schema))
        self.target_centre = 0.0 if features.scale == "none" else (units or schema).target_mean
        self.target_gain = units.target_gain if units else 1.0

    @cached_property
    def means(self) -> Singles:
        """What stands in for each numeric column's empty cells."""
        if (units := self.schema.units) is None:
            return self.schema.means
        means = self.schema.means.copy()
        means[list(units.columns)] = units.means
        return means

    @cached_property
    def sentinels(self) -> list[tuple[int, float]]:
        """Each code for an empty cell, after the position of its column."""
        schema = self.schema
        codes = schema.sentinels + (schema.units.sentinels if schema.units else ())
        if not codes:
            return []
        where = positions(tuple(c.name for c in codes), column_names(schema.names, self._numeric))
        return [(i, code.value) for i, code in zip(where.tolist(), codes, strict=True) if i >= 0]

    @cached_property
    def shift(self) -> Array:
        shift = np.zeros(self.inputs)
        if self._centred:
            shift[: self._numeric] = self.means
        return shift

    @cached_property
    def factor(self) -> Array:
        if (units := self.schema.units) is None:
            return self._fleets_factor
        factor = self._fleets_factor.copy()
        factor[list(units.columns)] *= units.gains
        return factor

    @cached_property
    def _fleets_factor(self) -> Array:
        factor = np.ones(self.inputs)
        factor[unused_columns(self.schema)] = 0
        if self.features.scale == "standard":
            spreads, sizes = self.schema.spreads, np.abs(self.schema.means)
            varies = spreads > _ROUNDING * sizes + _LEAST_SPREAD
            factor[: self._numeric] /= np.where(varies, spreads, np.maximum(sizes, 1))
        return factor

    @property
    def directions(self) -> Singles:
        """Of the random features, before the kernel's width."""
        if self._directions is not None:
            return self._directions
        return fourier.draw_directions(self.inputs, self.features.components, self.features.seed)

    @cached_property
    def gain(self) -> Array:
        """An rbf design's angles are ((input - shift) · gain) @ directions."""
        variance = np.sum((self.schema.spreads * self._fleets_factor[: self._numeric]) ** 2)
        variance += sum(1 - 1 / len(column.values) for column in self.schema.text if column.values)
        typical_distance = float(np.sqrt(2 * variance)) or 1.0
        return self.factor / (self.features.width * typical_distance)

    def input_names(self) -> tuple[str, ...]:
        indicators = (f"{each.name}={value}" for each in self.schema.text for value in each.values)
        return (*column_names(self.schema.names, self._numeric), *indicators)

    def rows(self, table: Table, which: Indices | None) -> Rows:
        order, text = self._match(table)
        if table.sparse:
            return self._sparse_rows(table, which, order)
        components = self.features.components
        count = len(table if which is None else which)
        design = np.empty((count, self.size), np.float32 if components else table.numbers.dtype)
        for place, piece in table.blocks(which, max(self.size, self.inputs)):
            numbers = table.numbers[piece]
            out = design[place, :-1]
            inputs = np.empty((len(numbers), self.inputs)) if components else out
            self._write_numbers(numbers if order is None else numbers[:, order], inputs)
            if self.schema.text:
                self._write_indicators([each[piece] for each in text], inputs)
            if components:
                fourier.write_waves((inputs * self.gain).astype(np.float32) @ self.directions, out)
            elif self._scaled:
                out *= self.factor.astype(out.dtype, copy=False)
        design[:, -1] = 1
        return Rows(design)

    def targets(self, table: Table, which: Indices | None) -> Array:
        """Outputs × rows. A row of a class that the fleet does not know is -1 throughout."""
        values = table.target if which is None else table.target[which]
        classes = self.schema.classes
        if not classes:
            if isinstance(values, Text):
                raise table.error("its target is words, and the fleet's is a quantity")
            centred = np.asarray(values, np.float64) - self.target_centre
            return np.atleast_2d(centred * self.target_gain)
        labels = as_labels(values)
        wanted = classes if len(classes) > 2 else classes[1:]
        own = positions(labels.levels, wanted)[labels.codes]
        return np.where(own == np.arange(len(wanted))[:, None], 1.0, -1.0)

    def labelled(self, table: Table) -> Mask | None:
        """The rows whose label is one of the fleet's classes; None for all of them."""
        if not self.schema.classes or self.schema.positive is not None:
            return None
        labels = as_labels(table.target)
        known = positions(labels.levels, self.schema.classes) >= 0
        return None if known.all() else np.asarray(known[labels.codes])

    def _match(self, table: Table) -> tuple[Indices | None, list[Text]]:
        """Where the table has each numeric column (None: all in place), and each text column."""
        schema, width = self.schema, table.numbers.shape[1]
        same = (table.names or ()) == schema.names and (table.sparse or width == self._numeric)
        if same and not schema.text:
            return None, []
        numbers, words = column_names(table.names, width), tuple(table.text)
        fleet_numbers = column_names(schema.names, self._numeric)
        fleet_words = tuple(column.name for column in schema.text)
        doubtful = among(numbers, fleet_words)
        if fault := mismatch(
            missing=without(fleet_numbers + fleet_words, numbers + words),
            extra=[] if table.names else without(numbers, fleet_numbers),
            words=among(words, fleet_numbers),
            numbers=doubtful if table.sparse else [],
        ):
            raise table.error(fault)
        text = {key(name): column for name, column in table.text.items()}
        for name in doubtful:
            # A few rows of a text column can all be empty, or all look like numbers.
            values = table.numbers[:, numbers.index(name)]
            labels = as_labels(np.nan_to_num(values))
            text[key(name)] = Text(labels.levels, np.where(np.isnan(values), -1, labels.codes))
        return positions(fleet_numbers, numbers), [text[key(name)] for name in fleet_words]

    def _write_numbers(self, numbers: Floats, inputs: Floats) -> None:
        means = self.means
        if self.sentinels:
            numbers = numbers.copy()
            for column, value in self.sentinels:
                numbers[numbers[:, column] == value, column] = np.nan
        if np.isnan(numbers.sum()):
            numbers = np.where(np.isnan(numbers), means, numbers)
        if self._centred:
            np.subtract(numbers, means, out=inputs[:, : self._numeric])
        else:
            inputs[:, : self._numeric] = numbers

    def _write_indicators(self, text: Sequence[Text], inputs: Floats) -> None:
        start = self._numeric
        inputs[:, start:] = 0
        for levels, column in zip(self.schema.text, text, strict=True):
            # The extra -1 is what an empty cell's code picks.
            found = np.append(positions(column.levels, levels.values), -1)[column.codes]
            (rows,) = np.nonzero(found >= 0)
            inputs[rows, start + found[rows]] = 1
            start += len(levels.values)

    def _sparse_rows(self, table: Table, which: Indices | None, order: Indices | None) -> Rows:
        from scipy import sparse

        matrix: Any = table.numbers.copy() if which is None else table.numbers[which]
        if order is not None:
            matrix = matrix[:, order]
        count = matrix.shape[0]
        matrix.resize(count, self.inputs)
        empty = np.isnan(matrix.data)
        for column, value in self.sentinels:
            empty |= (matrix.indices == column) & (matrix.data == value)
        matrix.data[empty] = self.means[matrix.indices[empty]]
        factor = self.gain if self.features.components else self.factor
        matrix.data *= factor[matrix.indices]
        offset = self.shift * factor
        if not self.features.components:
            ones = sparse.csr_array(np.ones((count, 1), matrix.dtype))
            design = sparse.hstack([matrix, ones], format="csr")
            return Rows(design, np.append(offset, 0) if self._centred else None)
        design = np.ones((count, self.size), np.float32)
        matrix, turn = matrix.astype(np.float32), offset.astype(np.float32) @ self.directions
        for place, _ in table.blocks(which, self.size):
            fourier.write_waves(matrix[place] @ self.directions - turn, design[place, :-1])
        return Rows(design)
