"""Tables from what is already in memory: arrays, sparse matrices and data frames."""

from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_FEATURES, MAX_MAGNITUDE
from fedmocha.core.table import Table, Text, column_names
from fedmocha.core.words import quote
from fedmocha.tables.values import as_text, check_names, is_blank, is_empty

_NUMERIC_KINDS = "biuf"


def table_of(
    X: Any,
    y: Any,
    source: str = "",
    names: Sequence[str] | None = None,
    text: dict[str, Text] | None = None,
) -> Table:
    """All the rows as one table, without a copy where they are already floats."""
    text = text or {}
    if hasattr(X, "columns"):
        numbers, names, text = _from_frame(X, source)
    else:
        numbers = _matrix(X, source)
    if names is not None and len(names) != numbers.shape[1]:
        raise _error(source, f"X has {numbers.shape[1]:,} columns and {len(names):,} names")
    if any(len(column.codes) != numbers.shape[0] for column in text.values()):
        raise _error(source, "a text column and X have different numbers of rows")
    target = None if y is None else column_of(y, "y", numbers.shape[0], source)
    table = Table(numbers, None if names is None else tuple(names), target, text, source)
    check_table(table)
    return table


def column_of(values: Any, name: str, rows: int, source: str, *, names: bool = False) -> Any:
    """One value for each row, none of them empty: a float array or `Text`.

    `names` are taken exactly as they are: `A` is not `a`, and no digit of a long number is lost.
    """
    if not isinstance(values, Text):
        values = np.asarray(values)
        if values.ndim > 1 and values.size == max(values.shape):
            values = values.ravel()
        if values.ndim != 1:
            raise _error(source, f"{name} must have one value a row, not the shape {values.shape}")
        values = _names(values) if names else _typed(values)
    empty = values.codes < 0 if isinstance(values, Text) else np.isnan(values)
    if len(empty) != rows:
        raise _error(source, f"X has {rows:,} rows, and {name} has {len(empty):,}")
    if empty.any():
        raise _error(source, f"{name} is empty or NaN in row {empty.argmax() + 1}")
    return values


def check_table(table: Table) -> None:
    """Refuse a table with nothing in it, or with a number past the limit."""
    rows, width = table.numbers.shape
    if rows == 0:
        raise table.error("there are no rows")
    if width == 0 and not table.text:
        raise table.error("there are no columns to learn from")
    if width > MAX_FEATURES:
        raise table.error(f"there are {width:,} columns, and the limit is {MAX_FEATURES:,}")
    check_names([*(table.names or ()), *table.text], table.source)
    if _too_large(table.numbers.data if table.sparse else table.numbers):
        row, column = (each[0] for each in (abs(table.numbers) > MAX_MAGNITUDE).nonzero())
        name = quote(column_names(table.names, width)[column])
        raise table.error(f"row {row + 1}, column {name}: {too_large(table.numbers[row, column])}")
    if isinstance(table.target, np.ndarray) and _too_large(table.target):
        row = np.abs(table.target).argmax()
        raise table.error(f"row {row + 1}, the target: {too_large(table.target[row])}")


def too_large(number: float) -> str:
    return f"{number:g} is past the limit of ±{MAX_MAGNITUDE:g}"


def _too_large(values: Any) -> bool:
    highest = np.fmax.reduce(values, axis=None, initial=0)
    return bool(max(highest, -np.fmin.reduce(values, axis=None, initial=0)) > MAX_MAGNITUDE)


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


def _typed(values: Any) -> Any:
    """A column that states its type: numbers stay numbers, and anything else is words."""
    if values.dtype.kind in _NUMERIC_KINDS:
        return values.astype(np.float64, copy=False)
    if values.dtype.kind == "S":
        values = np.char.decode(values, errors="replace")
    cells = values.tolist()
    if values.dtype.kind == "O":
        cells = [None if cell is None or is_empty(str(cell)) else cell for cell in cells]
        if all(cell is None or isinstance(cell, Real | Decimal | np.bool_) for cell in cells):
            return np.array(cells, np.float64)
    return as_text(["" if cell is None else str(cell) for cell in cells])


def _names(values: Any) -> Text:
    if values.dtype.kind == "O":
        cells = [
            "" if c is None or (not isinstance(c, str) and is_empty(str(c))) else str(c)
            for c in values
        ]
        return as_text(cells, str, str, is_blank)
    distinct, codes = np.unique(values, return_inverse=True)
    if values.dtype.kind == "f":
        spelled = [str(int(each) if each.is_integer() else each) for each in distinct]
        return as_text(spelled, str, str)[codes]
    return Text(tuple(distinct.astype(np.str_).tolist()), codes)


def _from_frame(frame: Any, source: str) -> tuple[Any, list[str], dict[str, Text]]:
    labels = list(frame.columns)
    check_names(list(map(str, labels)), source)
    columns = {str(label): _typed(np.asarray(frame[label])) for label in labels}
    text = {name: column for name, column in columns.items() if isinstance(column, Text)}
    names = [name for name in columns if name not in text]
    numbers = np.empty((len(frame), len(names)))
    for i, name in enumerate(names):
        numbers[:, i] = columns[name]
    return numbers, names, text
