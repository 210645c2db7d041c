"""A stored model's answers for rows in memory."""

import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmocha.api.stream import Stream, forecasts_stream, windows_stream
from fedmocha.core.arrays import Array
from fedmocha.core.columns import among
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_MAGNITUDE
from fedmocha.core.words import is_number, key, listing, quote
from fedmocha.data.table import Table
from fedmocha.models.forecasting import forecast, outlook_of
from fedmocha.models.model import Model
from fedmocha.models.other_units import FEWEST_CELLS
from fedmocha.models.row_checks import wild_note
from fedmocha.preprocessing.guards import column_limits, never_negative, sentinels_of
from fedmocha.preprocessing.schema import numeric_sources
from fedmocha.preprocessing.transform import FORECASTS_ONLY
from fedmocha.protocol.outline import Schema
from fedmocha.storage.model_file import model_path, read_model
from fedmocha.tables.arrays import as_rows, assemble
from fedmocha.tables.layout import Request
from fedmocha.tables.shaping import shape

Rows = Any
"""A data frame, an array, a sparse matrix or a list of dicts; or one row, as a dict or a list."""

_FEW_ROWS = 64
_BLOCK_CELLS = 2**17
_FEW_CELLS = 2**13
_LONG_ROW = 2**10
_FALSE = 0  # As a byte of a mask.


def load_model(path: str | os.PathLike[str]) -> "Predictor":
    """Load a `model.npz`, given the file or the folder that holds it."""
    return Predictor(read_model(model_path(Path(path))))


class Predictor:
    """Never changes, so any thread may use it. Without `device`, the fleet's mean model answers.

    A cell far outside the range of training counts as empty, with a warning. A column in other
    units, or a stream at another rate, is refused. `as_is` takes the rows as they are.
    """

    def __init__(self, model: Model) -> None:
        self._model, schema = model, model.schema
        self.devices: tuple[str, ...] = model.devices
        self.classes: NDArray[Any] = _typed(schema.classes)
        """Numbers if every label is one, and otherwise strings. Empty for a regression."""
        self.columns: tuple[str, ...] = tuple(numeric_sources(schema))
        """The numeric columns, in the order that an array is to have them in."""
        self.privacy: str = model.privacy
        """`released` for a private model, which may be published; `finished` for one that was then
        fitted to a device's rows, and is not private; empty where training was not private."""
        others = schema.text or schema.times or schema.free_text or schema.window
        self._plain = model.has_coef and not (others or model.features.components)
        self._cells = itemgetter(*self.columns) if self.columns else None
        self._lines: dict[bool, dict[str | None, _Line | None]] = {False: {}, True: {}}
        """Each fast path, by `as_is` and then by device."""

    def predict(
        self, rows: Rows, device: str | None = None, *, as_is: bool = False
    ) -> NDArray[Any]:
        """Each row's class, or its predicted value. In a stream's stretch that is too short for a
        window, these are None and NaN."""
        scores = self._scores(rows, device, as_is)
        if not len(self.classes):
            return np.asarray(scores[0])
        return self._model.chosen(self.classes, scores)

    def predict_proba(self, rows: Rows, device: str | None = None, *, as_is: bool = False) -> Array:
        """Rows × `classes`."""
        if self._model.privacy == "released":
            raise InputError(
                "a released private model has no probabilities, but a finished one has"
            )
        if not self._model.has_probabilities:
            raise InputError(f"a model with the {self._model.loss} loss has no probabilities")
        return self._model.probabilities(self._scores(rows, device, as_is)).T

    def predict_interval(
        self, rows: Rows, device: str | None = None, interval: float = 0.9, *, as_is: bool = False
    ) -> tuple[Array, Array]:
        """Of a quantity: the ends between which that share of the true values should lie."""
        lower, upper = self._model.interval(self._scores(rows, device, as_is)[0], device, interval)
        return lower, upper

    def forecast(
        self,
        rows: Rows,
        device: str | None = None,
        interval: float = 0.9,
        *,
        label: str | None = None,
    ) -> dict[str, NDArray[Any]]:
        """`time`, `forecast`, `lower` and `upper` for each step after the last labelled row. The
        rows are the history so far, as a data frame or dicts with their clock and their target.
        `label` names that, where it is not called as it was in training."""
        outlook = outlook_of(self._model.of(device))
        if hasattr(getattr(rows, "index", None), "to_timestamp"):  # It holds periods.
            rows = rows.to_timestamp()
        if hasattr(rows, "reset_index") and rows.index.dtype.kind == "M":
            rows = _with_index_as_clock(rows, outlook.clock)
        found = forecast(self._model, _history(rows, label or outlook.target), device, interval)
        clock = rows[outlook.clock] if outlook.clock in getattr(rows, "columns", ()) else None
        if clock is not None and np.asarray(clock[:1]).dtype.kind == "M":
            found["time"] = found["time"].astype("datetime64[us]")
        return found

    def stream(self, device: str | None = None, interval: float = 0.9) -> Stream:
        """For an app that has one sample at a time, under `window=` or `forecast=`."""
        model = self._model.of(device)
        model.weights_of(device)  # Refuses an unknown device.
        if outlook := model.schema.outlook:
            answer = partial(self.forecast, device=device, interval=interval)
            return forecasts_stream(outlook, answer)
        return windows_stream(
            model.transform_of(device).schema, partial(self.predict, device=device)
        )

    def decision_function(
        self, rows: Rows, device: str | None = None, *, as_is: bool = False
    ) -> Array:
        """A score a row or, with more than two classes, rows × `classes`."""
        scores = self._scores(rows, device, as_is)
        return np.asarray(scores[0] if len(scores) == 1 else scores.T)

    def _scores(self, rows: Rows, device: str | None, as_is: bool) -> Array:
        model = self._model.as_is if as_is else self._model
        if model.schema.outlook:
            raise InputError(FORECASTS_ONLY)
        lines = self._lines[bool(as_is)]
        if device not in lines:
            lines[device] = self._line(model, device)
        if (line := lines[device]) and (numbers := self._numbers(rows)) is not None:
            scores = line.scores(numbers)
            if scores is not None:
                return scores
        rows = as_rows(rows)
        if not (rows.shape[0] if hasattr(rows, "shape") else len(rows)):
            return np.empty((model.weights.shape[1], 0))
        table = _table(rows, model.of(device).schema)
        if wild := model.check_rows(table, device):
            warnings.warn(wild_note(wild), stacklevel=3)
        return model.scores(table, device)

    def _line(self, model: Model, device: str | None) -> "_Line | None":
        """None where there is more to the model than its coefficients and intercepts."""
        model.weights_of(device)  # Refuses an unknown device.
        plain = self._plain and model.of(device) is model
        if not plain or sentinels_of(model.transform_of(device).schema):
            return None
        return _Line(model, device)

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


def _table(rows: Any, schema: Schema) -> Table:
    request = Request(need_target=False, schema=schema)
    table, columns = assemble(rows, None, "", request=request), request.numbers
    if table.names is None and (schema.names or not table.sparse):
        if request.words or table.numbers.shape[1] != len(columns):
            raise InputError(
                f"the rows have {table.numbers.shape[1]:,} columns without names, and the "
                f"model's are {listing([*columns, *request.words], 30)}"
            )
        table = replace(table, names=columns if schema.names else None)
    return shape(table, request)


def _with_index_as_clock(rows: Any, clock: str) -> Any:
    """Of a frame or a series of pandas."""
    return rows if clock in getattr(rows, "columns", ()) else rows.rename_axis(clock).reset_index()


def _history(rows: Any, label: str) -> Table:
    if isinstance(rows, Mapping) and all(np.ndim(each) == 1 for each in rows.values()):
        raise InputError("a history is a data frame or a list of dicts, and not a dict of columns")
    rows = as_rows(rows)
    if not hasattr(rows, "columns") or not len(rows):
        raise InputError("a history is a data frame or a list of dicts, with one row or more")
    request = Request(label, need_target=False)
    table = assemble(rows, None, "", request=request)
    if not (named := among(table.headings, [label]) or among(table.headings, ["label"])):
        raise InputError(f"the history lacks the target, {quote(label)}: name it with `label=`")
    table = shape(table, request)
    return replace(table.without(named[0]), target=table.column(named[0]))


class _Line:
    """The quick way to one device's scores, for plain numbers that are all in range."""

    def __init__(self, model: Model, device: str | None) -> None:
        schema = model.transform_of(device).schema
        coef, intercept = model.in_users_units(device)
        self._coef, self._intercept = coef, intercept[:, None]
        self._checks, self._floor = model.checks_of(device), never_negative(schema)
        low, high = column_limits(schema) or np.outer([-np.inf, np.inf], np.ones(coef.shape[1]))
        low, high = np.maximum(low, -MAX_MAGNITUDE), np.minimum(high, MAX_MAGNITUDE)
        self._low, self._high = low[None], high[None]

    def scores(self, numbers: Array) -> Array | None:
        """None where the rows must take the long way: for an empty or wild cell, or other units."""
        if len(numbers) == 1:
            # One row is the commonest call, and this is the fewest steps of NumPy's that it takes.
            if _FALSE in (numbers >= self._low).tobytes() + (numbers <= self._high).tobytes():
                return None
            scores: Array = self._coef.dot(numbers.T) + self._intercept
            return np.zeros((1, 1)) if self._floor and scores.item() < 0 else scores
        scores = np.empty((len(self._coef), len(numbers)))
        step = max(_BLOCK_CELLS // max(numbers.shape[1], 1), 1)
        for start in range(0, len(numbers), step):
            # A block is checked and scored while it is in the cache.
            block = numbers[start : start + step]
            if not _in_range(block, self._low, self._high):
                return None
            scores[:, start : start + step] = self._coef.dot(block.T)
        if len(numbers) >= FEWEST_CELLS and self._checks.other_units(numbers):
            return None
        scores += self._intercept
        return np.asarray(np.maximum(scores, 0.0)) if self._floor else scores


def _in_range(numbers: Array, low: Array, high: Array) -> bool:
    """An empty cell is not in range, since NumPy's `min` and `max` pass a NaN on."""
    if numbers.size > _FEW_CELLS:
        # NumPy reduces long rows several times as fast as short ones, so many are laid end to end.
        width = numbers.shape[1]
        step = max(_LONG_ROW // width, 1) if numbers.flags.c_contiguous else 1
        spare = len(numbers) % step
        long = numbers[spare:].reshape(-1, step * width)
        extremes = np.reshape([long.min(axis=0), long.max(axis=0)], (-1, width))
        numbers = np.concatenate([numbers[:spare], extremes])
    return bool(np.count_nonzero((numbers >= low) & (numbers <= high)) == numbers.size)


def _typed(labels: tuple[str, ...]) -> NDArray[Any]:
    if not all(map(is_number, labels)):
        return np.array(labels)
    numbers = [float(key(label)) for label in labels]
    whole = all(math.isfinite(each) and each % 1 == 0 and abs(each) < 2**53 for each in numbers)
    return np.array(numbers, np.int64 if whole else np.float64)
