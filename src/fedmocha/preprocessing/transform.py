"""The fleet's one map from a table to a design matrix and its targets."""

from functools import cached_property
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices, Mask, Singles
from fedmocha.core.columns import positions
from fedmocha.core.errors import InputError, PeerError
from fedmocha.core.job import SCALES
from fedmocha.core.limits import MAX_COMPONENTS
from fedmocha.data.table import Table, Text
from fedmocha.preprocessing import fourier
from fedmocha.preprocessing.guards import never_negative, time_lines
from fedmocha.preprocessing.kinds.category import CategoryPart
from fedmocha.preprocessing.kinds.number import NumberPart
from fedmocha.preprocessing.kinds.part import Part
from fedmocha.preprocessing.kinds.text import TextPart
from fedmocha.preprocessing.kinds.time import TimePart
from fedmocha.preprocessing.rows import Rows
from fedmocha.preprocessing.summary import as_labels
from fedmocha.preprocessing.unshared import without_withheld
from fedmocha.protocol.outline import Features, Schema

_MOST_FILLED = 0.25  # Of a design's cells, for it to be worth holding without its zeros.
MOST_SMALL_CELLS = 100_000
"""Of one device's design matrix. Up to it, what takes the time is Python, and zeros cost little."""
FORECASTS_ONLY = (
    "this model forecasts from a history, and does not score rows: use `fedmocha forecast`, or "
    "`forecast` in Python"
)


class Transform:
    """Inputs are those of its parts, side by side: numbers, categories, times and free text.

    A linear design is (input - shift) · factor, and an rbf design is random features of that.
    """

    def __init__(
        self, schema: Schema, features: Features, directions: Singles | None = None
    ) -> None:
        self.schema = schema = without_withheld(schema)
        self.features = features
        self._directions = directions
        self._numbers = NumberPart(schema, features)
        parts: list[Part] = [self._numbers, *map(CategoryPart, schema.text)]
        parts += (TimePart(each, trend=features.trend) for each in time_lines(schema))
        parts += map(TextPart, schema.free_text)
        self.parts = [part for part in parts if part.size]
        self.inputs = sum(part.size for part in parts)
        self.size = (features.components or self.inputs) + 1
        self.sparse = any(part.sparse for part in self.parts)
        """Whether a linear design is sparse even for a dense table."""
        if features.scale not in SCALES or not 0 <= features.components <= MAX_COMPONENTS:
            raise PeerError("the features asked for have an unknown scale, or are too many")
        if features.components and not (self.inputs and 0 < features.width < np.inf):
            raise PeerError("the rbf kernel needs columns and a positive width")
        needs_spreads = features.scale == "standard" or features.components
        if needs_spreads and len(schema.spreads) != len(schema.means):
            raise PeerError("the features asked for need the columns' spreads")
        fourier.check_size(self.inputs, features.components)
        scaling = schema.scaling
        self.target_centre = 0.0 if features.scale == "none" else (scaling or schema).target_mean
        self.target_gain = scaling.target_gain if scaling else 1.0
        self.floor = -self.target_centre * self.target_gain if never_negative(schema) else -np.inf
        """The least that is predicted, in the scale of `targets`."""

    @cached_property
    def shift(self) -> Array:
        shift = np.zeros(self.inputs)
        if self._numbers.centred:
            shift[: self._numbers.size] = self._numbers.means
        return shift

    @cached_property
    def factor(self) -> Array:
        factor = np.ones(self.inputs)
        factor[: self._numbers.size] = self._numbers.factor
        return factor

    @property
    def narrows(self) -> bool:
        """Whether a device has only some of the design's columns."""
        return (self.schema.sparse or self.sparse) and not self.features.components

    @cached_property
    def filled(self) -> int:
        """The cells that are held of each row, in a large design that does not narrow. A category
        fills one, however many values it has."""
        filled = 1 + sum(1 if isinstance(part, CategoryPart) else part.size for part in self.parts)
        is_thin = filled <= _MOST_FILLED * self.size and not self.features.components
        return filled if is_thin else self.size

    @cached_property
    def used(self) -> Indices:
        """The design's columns, but for sparse ones that are zero in all of the fleet's rows."""
        schema, used = self.schema, np.ones(self.size, bool)
        if self.narrows and schema.sparse and len(schema.spreads):
            used[: len(schema.means)] = (schema.means != 0) | (schema.spreads != 0)
        return np.flatnonzero(used)

    @cached_property
    def used_offset(self) -> Array:
        """What centring takes from each of those."""
        return np.asarray(np.append(self.shift * self.factor, 0)[self.used])

    @property
    def typical_length(self) -> float:
        """The mean squared length of a row of the design, less the constant."""
        return 1.0 if self.features.components else sum(part.length for part in self.parts)

    @property
    def directions(self) -> Singles:
        """Of the random features, before the kernel's width."""
        if self._directions is not None:
            return self._directions
        return fourier.draw_directions(self.inputs, self.features.components, self.features.seed)

    @cached_property
    def gain(self) -> Array:
        """An rbf design's angles are ((input - shift) · gain) @ directions."""
        typical_distance = float(np.sqrt(2 * sum(part.variance for part in self.parts))) or 1.0
        return self.factor / (self.features.width * typical_distance)

    def input_names(self) -> tuple[str, ...]:
        return tuple(name for part in self.parts for name in part.names())

    def rows(self, table: Table, which: Indices | None) -> Rows:
        if self.schema.outlook and not table.outlook:
            raise InputError(FORECASTS_ONLY)
        if table.window != self.schema.window:
            raise table.error("its rows are not cut into the fleet's windows")
        if table.sparse or self.sparse:
            return self._sparse_rows(table, np.arange(len(table)) if which is None else which)
        count = len(table if which is None else which)
        if self.filled < self.size and count * self.size > MOST_SMALL_CELLS:
            return Rows(self._without_zeros(table, np.arange(count) if which is None else which))
        return Rows(self._dense(table, which))

    def _without_zeros(self, table: Table, which: Indices) -> Any:
        from scipy.sparse import csr_array, vstack

        blocks = []
        for place, _ in table.blocks(which, self.size):
            block = self._dense(table, which[place])
            cells = np.flatnonzero(block != 0).astype(np.int32)
            starts = cells.searchsorted(np.arange(len(block) + 1) * self.size).astype(np.int32)
            values = block.ravel()[cells].astype(np.float64)
            blocks.append(csr_array((values, cells % self.size, starts), block.shape))
        return vstack(blocks, format="csr")

    def _dense(self, table: Table, which: Indices | None) -> Floats:
        components = self.features.components
        count = len(table if which is None else which)
        design = np.empty((count, self.size), np.float32 if components else table.numbers.dtype)
        for place, piece in table.blocks(which, max(self.size, self.inputs)):
            out = design[place, :-1]
            inputs, start = np.empty((len(out), self.inputs)) if components else out, 0
            for part in self.parts:
                part.write(table, piece, inputs[:, start : start + part.size])
                start += part.size
            if components:
                fourier.write_waves((inputs * self.gain).astype(np.float32) @ self.directions, out)
            elif self._numbers.scaled:
                out *= self.factor.astype(out.dtype, copy=False)
        design[:, -1] = 1
        return design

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

    def _sparse_rows(self, table: Table, which: Indices) -> Rows:
        from scipy import sparse

        matrix = sparse.hstack([part.matrix(table, which) for part in self.parts], format="csr")
        count = len(which)
        factor = self.gain if self.features.components else self.factor
        matrix.data *= factor[matrix.indices]
        offset = self.shift * factor
        if not self.features.components:
            ones = sparse.csr_array(np.ones((count, 1), matrix.dtype))
            design = sparse.hstack([matrix, ones], format="csr")
            return Rows(design, np.append(offset, 0) if offset.any() else None)
        design = np.ones((count, self.size), np.float32)
        matrix, turn = matrix.astype(np.float32), offset.astype(np.float32) @ self.directions
        for place, _ in table.blocks(which, self.size):
            fourier.write_waves(matrix[place] @ self.directions - turn, design[place, :-1])
        return Rows(design)
