"""Tables from what is already in memory: arrays, sparse matrices and data frames."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from fedmocha.core.columns import among, without
from fedmocha.core.errors import InputError
from fedmocha.core.words import GAPS, key
from fedmocha.data.stamps import FEWEST_STAMPS, distinct, packed
from fedmocha.data.table import Declaration, Table, Text
from fedmocha.preprocessing.kinds.moments import parse_duration
from fedmocha.preprocessing.kinds.vector import stacked
from fedmocha.protocol.outline import Schema
from fedmocha.tables.declarations import Columns, read_columns
from fedmocha.tables.layout import Request
from fedmocha.tables.meanings import are_truths, lenient_numbers, numbers_of
from fedmocha.tables.shaping import empty_cells, shape
from fedmocha.tables.values import (
    as_text,
    check_names,
    clock_pattern,
    is_blank,
    is_empty,
    numbers_as_text,
)

_NUMERIC_KINDS = "biuf"
_LISTS = (list, tuple, np.ndarray)
_NUMBERS = (Real, Decimal, np.bool_)


def table_of(
    X: Any,
    y: Any,
    source: str = "",
    names: Sequence[str] | None = None,
    text: dict[str, Text] | None = None,
    *,
    columns: Columns = None,
    schema: Schema | None = None,
) -> Table:
    """All the rows as one table, without a copy where they are already floats.

    In `columns` the target is `label`, `y`, or the name that a series has. With a model's
    `schema`, each column is read as the kind that it had in training.
    """
    declared = read_columns(columns)
    features = list(map(str, getattr(X, "columns", [*(names or ()), *(text or ())])))
    label = target_name(declared, [str(getattr(y, "name", "y"))], features)
    request = Request(label, need_target=y is not None, schema=schema, columns=declared)
    table = shape(assemble(X, y, source, names, text, request), request)
    if y is not None and not request.lenient:
        _require_filled(table.target, "y", source)
    request.check_declared(source or "X")
    return table


class _Dicts:
    """Dicts, one a row, with as much of a data frame's interface as is read here."""

    def __init__(self, rows: Sequence[Mapping[Any, Any]]) -> None:
        if not all(isinstance(row, Mapping) for row in rows):
            raise InputError("either all of the rows are dicts, or none is")
        self._rows, self.columns = rows, list({name: 0 for row in rows for name in row})

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, name: Any) -> Any:
        return np.fromiter((row.get(name) for row in self._rows), object, len(self._rows))


def as_rows(rows: Any) -> Any:
    """Rows in a form that `assemble` takes. They may also be a list of dicts, or a single row."""
    if isinstance(rows, Mapping) or (hasattr(rows, "to_dict") and not hasattr(rows, "columns")):
        rows = [dict(rows)]
    if hasattr(rows, "columns") or hasattr(rows, "tocsr"):
        return rows
    if isinstance(rows, Sequence) and rows and isinstance(rows[0], Mapping):
        return _Dicts(rows)
    try:
        array = np.asarray(rows)
        array = array.astype(np.float64) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise InputError(
            "rows are a data frame, a list of dicts, or an array of numbers with one length"
        ) from error
    return array[None] if array.ndim == 1 and array.size else array


def target_name(declared: Iterable[str], names: Sequence[str], features: Sequence[str]) -> str:
    """What --columns calls a target that is no column of a table."""
    free = without([*names, "y", "label", "the target"], features)
    return (among(free, list(declared)) or free)[0]


def assemble(
    X: Any,
    y: Any,
    source: str,
    names: Sequence[str] | None = None,
    text: dict[str, Text] | None = None,
    request: Request | None = None,
) -> Table:
    """The arrays side by side, before `shape`."""
    text, request = text or {}, request or Request()
    if hasattr(X, "columns"):
        numbers, names, text = _from_frame(X, source, request)
    else:
        numbers = _matrix(X, source)
    if names is not None and len(names) != numbers.shape[1]:
        raise _error(source, f"X has {numbers.shape[1]:,} columns and {len(names):,} names")
    if any(len(column.codes) != numbers.shape[0] for column in text.values()):
        raise _error(source, "a text column and X have different numbers of rows")
    target = None
    if y is not None:
        if request.lenient and isinstance(y, list | tuple):
            y = np.fromiter(y, object, len(y))  # Or NumPy would give them all one label's type.
        target = _one_a_row(y, "y", numbers.shape[0], source)
        target = _typed(target, request.declared_target())
    return Table(numbers, None if names is None else tuple(names), target, text, source)


def column_of(values: Any, name: str, rows: int, source: str, *, names: bool = False) -> Any:
    """One value for each row, none of them empty: a float array or `Text`.

    `names` are taken exactly as they are: `A` is not `a`, and no digit of a long number is lost.
    """
    values = _one_a_row(values, name, rows, source)
    if not isinstance(values, Text):
        values = _names(values) if names else _typed(values)
    _require_filled(values, name, source)
    return values


def _one_a_row(values: Any, name: str, rows: int, source: str) -> Any:
    if not isinstance(values, Text):
        values = np.asarray(values)
        if values.ndim > 1 and values.size == max(values.shape):
            values = values.ravel()
        if values.ndim != 1:
            raise _error(source, f"{name} must have one value a row, not the shape {values.shape}")
    if (count := len(values.codes if isinstance(values, Text) else values)) != rows:
        raise _error(source, f"X has {rows:,} rows, and {name} has {count:,}")
    return values


def _require_filled(values: Any, name: str, source: str) -> None:
    if (empty := empty_cells(values)).any():
        raise _error(source, f"{name} is empty or NaN in row {empty.argmax() + 1}")


def _error(source: str, message: str) -> InputError:
    return InputError(f"{source}: {message}" if source else message)


def _matrix(X: Any, source: str) -> Any:
    sparse = hasattr(X, "tocsr")
    X = X if sparse else np.asarray(X)
    if X.ndim != 2 or X.dtype.kind not in _NUMERIC_KINDS:
        raise _error(source, f"X must be rows × columns of numbers, not {X.dtype} of {X.shape}")
    dtype = np.float32 if X.dtype == np.float32 else np.float64
    if not sparse:
        return np.ascontiguousarray(X, dtype)
    from scipy.sparse import csr_array

    matrix = csr_array(X, dtype=dtype)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _typed(values: Any, said: Declaration | None = None) -> Any:
    """A column that states its type: numbers stay numbers, and anything else is words."""
    if isinstance(values, Text):
        return values
    said = said or Declaration()
    if said.kind == "group":
        return _names(values)
    if values.dtype.kind == "m":
        values = values / np.timedelta64(1, "s")
    if said.lenient and said.kind:
        return _cell_by_cell(values, said)
    if values.dtype.kind in _NUMERIC_KINDS and (values.dtype != bool or said.kind != "category"):
        return values.astype(np.float64, copy=False)
    allowed = set(map(key, said.values))

    def empty(cell: str) -> bool:
        return is_empty(cell) and key(cell) not in allowed

    if values.dtype.kind == "M":
        return Text(*distinct(values.astype("datetime64[us]")))
    cells = _cells(values)
    if values.dtype.kind == "O" and set(map(type, cells)) <= {float, int}:  # As dicts mostly have.
        with suppress(OverflowError):
            return np.array(cells, np.float64)
    if len(cells) >= FEWEST_STAMPS and not allowed and (clock := _clock(cells)):
        return clock
    if values.dtype.kind == "O":
        cells = [None if cell is None or empty(str(cell)) else cell for cell in cells]
        if said.kind is None:
            cells = _durations(cells)
        filled = [cell for cell in cells if cell is not None]
        words = [str(cell) for cell in filled if not isinstance(cell, _NUMBERS)]
        among_numbers = said.kind is None and len(words) < len(filled)
        if not words or (among_numbers and all(key(word) in GAPS for word in words)):
            return np.array([_as_float(cell) for cell in cells])
    return as_text(["" if cell is None else str(cell) for cell in cells], empty=empty)


def _clock(cells: list[Any]) -> Text | None:
    """If all are strings that give a date and a time in one way."""
    pattern = set(map(type, cells)) == {str} and clock_pattern(cells)
    stamps = packed(cells, pattern) if pattern else None
    return None if stamps is None else Text(*distinct(stamps))


def _cells(values: Any) -> list[Any]:
    if values.dtype.kind == "M":
        values = np.datetime_as_string(values, "us")
    if values.dtype.kind == "S":
        values = np.char.decode(values, errors="replace")
    return list(values.tolist())


def _as_float(cell: Any) -> float:
    """NaN for anything but a number."""
    try:
        return float(cell) if isinstance(cell, _NUMBERS) else math.nan
    except OverflowError:
        return math.inf if cell > 0 else -math.inf
    except (TypeError, ValueError):
        return math.nan


def _cell_by_cell(values: Any, said: Declaration) -> Any:
    """A column of the declared kind, whatever its cells are."""
    numeric = said.kind in ("number", "time") and not said.format
    if numeric and values.dtype.kind in _NUMERIC_KINDS:
        return values.astype(np.float64, copy=False)
    cells = [
        repr(_as_float(cell)).removesuffix(".0") if isinstance(cell, _NUMBERS) else str(cell)
        for cell in ("" if each is None else each for each in _cells(values))
    ]
    listed = set(map(key, said.values))
    column = as_text(cells, same=str, empty=lambda c: is_empty(c) and key(c) not in listed)
    return lenient_numbers(column, said) if numeric else column


def _durations(cells: list[Any]) -> list[Any]:
    """The cells in seconds if all are durations, and otherwise unchanged."""
    seconds: list[Any] = []
    for cell in cells:
        value = cell.total_seconds() if isinstance(cell, timedelta) else parse_duration(str(cell))
        if value is None and cell is not None:
            return cells
        seconds.append(value)
    return seconds


def _names(values: Any) -> Text:
    if values.dtype.kind == "O":
        cells = [
            "" if c is None or (not isinstance(c, str) and is_empty(str(c))) else str(c)
            for c in values
        ]
        return as_text(cells, str, str, is_blank)
    if values.dtype.kind == "f":
        return numbers_as_text(values)
    distinct, codes = np.unique(values, return_inverse=True)
    return as_text(distinct.astype(np.str_).tolist(), str, str, is_blank)[codes]


def _from_frame(
    frame: Any, source: str, request: Request
) -> tuple[Any, list[str], dict[str, Text]]:
    check_names(list(map(str, frame.columns)), source)
    cells = [
        pair
        for label in frame.columns
        for pair in _unnested(request.renamed(str(label)), np.asarray(frame[label]), request)
    ]
    header = [name for name, _ in cells]
    check_names(header, source)
    wanted = set(among(header, request.sources(header)) or header)
    hours = request.times_of_day(header)
    columns: dict[str, Any] = {}
    for name, values in cells:
        if name in wanted or request.declared(name):
            columns |= _feature(name, values, _expected(name, request, name in hours))
    text = {name: column for name, column in columns.items() if isinstance(column, Text)}
    names = [name for name in columns if name not in text]
    numbers = np.empty((len(frame), len(names)))
    for i, name in enumerate(names):
        numbers[:, i] = columns[name]
    return numbers, names, text


def _unnested(name: str, values: Any, request: Request) -> Iterator[tuple[str, Any]]:
    """Dicts within a column are columns of their own, such as `acc.x`, as in JSON Lines."""
    held = values.tolist() if values.dtype == object and values.ndim == 1 else []
    if dict not in set(map(type, held)) or (request.declared(name) or Declaration()).kind:
        yield name, values
        return
    inner = _Dicts([cell if isinstance(cell, dict) else {} for cell in held])
    for label in inner.columns:
        yield from _unnested(f"{name}.{label}", inner[label], request)


def _expected(name: str, request: Request, beside_date: bool) -> Declaration:
    """The user's declaration or, failing that, what keeps a model's words from becoming numbers."""
    said = request.declared(name) or Declaration()
    if said.kind:
        return said
    if schema := request.schema:
        for each in schema.text:
            if key(each.name) == key(name):
                return Declaration("category", each.values)
        if among([name], [each.name for each in schema.free_text]):
            return Declaration("text")
    return Declaration("time") if beside_date else said


def _feature(name: str, values: Any, said: Declaration) -> dict[str, Any]:
    """The column under its name or, if it holds lists, one column for each element."""
    held = values.tolist() if values.dtype == object and said.kind in (None, "vector") else []
    if values.ndim == 2 or any(issubclass(kind, _LISTS) for kind in set(map(type, held))):
        lists = [cell if isinstance(cell, _LISTS) else None for cell in held]
        elements = (values if values.ndim == 2 else stacked(name, lists)).T
        return {f"{name}[{i}]": each for i, each in enumerate(elements)}
    column = _typed(values, said)
    truths = isinstance(column, Text) and not said.kind and are_truths(column.levels)
    return {name: numbers_of(column) if truths else column}
