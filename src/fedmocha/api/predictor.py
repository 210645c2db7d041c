"""A stored model's answers for rows in memory."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmocha.core.arrays import Array
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_MAGNITUDE
from fedmocha.core.model import Model
from fedmocha.core.schema import numeric_sources
from fedmocha.core.table import Table
from fedmocha.core.words import is_number, key, listing
from fedmocha.storage.model_file import model_path, read_model
from fedmocha.tables.arrays import as_rows, assemble
from fedmocha.tables.layout import Request
from fedmocha.tables.shaping import shape

Rows = Any
"""A data frame, an array, a sparse matrix or a list of dicts; or one row, as a dict or a list."""

_FEW_ROWS = 64


def load_model(path: str | os.PathLike[str]) -> "Predictor":
    """From a `model.npz`, or the folder that holds one."""
    return Predictor(read_model(model_path(Path(path))))


class Predictor:
    """Never changes, so any thread may use it. Without `device`, the fleet's mean model answers."""

    def __init__(self, model: Model) -> None:
        self._model, schema = model, model.schema
        self.devices: tuple[str, ...] = model.devices
        self.classes: NDArray[Any] = _typed(schema.classes)
        """Numbers if every label is one, and otherwise strings. Empty for a quantity."""
        self.columns: tuple[str, ...] = tuple(numeric_sources(schema))
        """The numeric ones, in the order that an array is to have them in."""
        self.privacy: str = model.privacy
        """`released` for a private model, which may be published; `finished` for one that was then
        fitted to a device's rows, and is not private; empty where training was not private."""
        others = schema.text or schema.times or schema.prose or schema.window
        self._plain = model.has_coef and not (others or model.features.components)
        self._cells = itemgetter(*self.columns) if self.columns else None
        self._lines: dict[str | None, tuple[Array, Array] | None] = {}

    def predict(self, rows: Rows, device: str | None = None) -> NDArray[Any]:
        """Each row's class, or its quantity. In a stream's stretch that is too short for a window,
        these are None and NaN."""
        scores = self._scores(rows, device)
        if not len(self.classes):
            return np.asarray(scores[0])
        return self._model.chosen(self.classes, scores)

    def predict_proba(self, rows: Rows, device: str | None = None) -> Array:
        """Rows × `classes`."""
        if self._model.loss not in ("logistic", "softmax"):
            raise InputError(f"a model with the {self._model.loss} loss has no probabilities")
        return self._model.probabilities(self._scores(rows, device)).T

    def decision_function(self, rows: Rows, device: str | None = None) -> Array:
        """A score a row or, with more than two classes, rows × `classes`."""
        scores = self._scores(rows, device)
        return np.asarray(scores[0] if len(scores) == 1 else scores.T)

    def _scores(self, rows: Rows, device: str | None) -> Array:
        if device not in self._lines:
            self._lines[device] = self._line(device)
        if (line := self._lines[device]) and (numbers := self._numbers(rows)) is not None:
            # An empty cell, or one past the limit, takes the long way.
            flat = numbers.ravel()
            if flat.dot(flat) < MAX_MAGNITUDE**2:
                return np.asarray(line[0].dot(numbers.T) + line[1])
        rows = as_rows(rows)
        if not (rows.shape[0] if hasattr(rows, "shape") else len(rows)):
            return np.empty((self._model.weights.shape[1], 0))
        return self._model.scores(self._table(rows), device)

    def _line(self, device: str | None) -> tuple[Array, Array] | None:
        """The coefficients and intercepts, where they are all that there is to the model."""
        self._model.weights_of(device)
        schema = self._model.transform_of(device).schema
        if not self._plain or schema.sentinels or (schema.units and schema.units.sentinels):
            return None
        coef, intercept = self._model.in_users_units(device)
        return coef, intercept[:, None]

    def _numbers(self, rows: Rows) -> Array | None:
        """The rows as an array, if they plainly are one."""
        try:
            if type(rows) is not np.ndarray:
                rows = [rows] if isinstance(rows, dict) else rows
                if hasattr(rows, "columns"):
                    rows = rows.to_numpy() if tuple(rows.columns) == self.columns else None
                elif not (isinstance(rows, list) and 0 < len(rows) <= _FEW_ROWS):
                    return None
                elif isinstance(rows[0], Mapping) and self._cells:
                    rows = np.array(list(map(self._cells, rows))).reshape(len(rows), -1)
                rows = np.asarray(rows)
        except (KeyError, TypeError, ValueError):
            return None
        rows = rows[None] if rows.ndim == 1 else rows
        fits = rows.ndim == 2 and rows.shape[1] == len(self.columns) and rows.dtype.kind in "fiub"
        return rows.astype(np.float64, copy=False) if fits else None

    def _table(self, rows: Any) -> Table:
        schema = self._model.schema
        request = Request(need_target=False, schema=schema)
        table = assemble(rows, None, "", request=request)
        if table.names is None and (schema.names or not table.sparse):
            if request.words or table.numbers.shape[1] != len(self.columns):
                raise InputError(
                    f"the rows have {table.numbers.shape[1]:,} columns without names, and the "
                    f"model's are {listing([*self.columns, *request.words], 30)}"
                )
            table = replace(table, names=self.columns if schema.names else None)
        return shape(table, request)


def _typed(labels: tuple[str, ...]) -> NDArray[Any]:
    if not all(map(is_number, labels)):
        return np.array(labels)
    numbers = [float(key(label)) for label in labels]
    whole = all(math.isfinite(each) and each % 1 == 0 and abs(each) < 2**53 for each in numbers)
    return np.array(numbers, np.int64 if whole else np.float64)
