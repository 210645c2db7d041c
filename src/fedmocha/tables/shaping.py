"""From a table as its source holds it to the one that --columns and --ignore ask for."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.core.columns import among, positions, without
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_FEATURES, MAX_MAGNITUDE
from fedmocha.core.words import key, listing, quote
from fedmocha.data.table import Declaration, Table, Text, column_names
from fedmocha.models.row_checks import too_large
from fedmocha.preprocessing.counters import in_one_direction, named_clocks
from fedmocha.preprocessing.kinds.dates import as_written_dates, epoch_seconds, since_1970
from fedmocha.preprocessing.kinds.vector import with_vectors, written_vectors
from fedmocha.protocol.outline import Schema
from fedmocha.tables.clocks import with_times_of_day
from fedmocha.tables.layout import Request
from fedmocha.tables.meanings import (
    are_truths,
    are_written_numbers,
    as_codes,
    lenient_numbers,
    number_in,
    numbers_of,
)
from fedmocha.tables.numbers import parse_number
from fedmocha.tables.overflows import with_overflows_bounded
from fedmocha.tables.values import as_name, check_names, merge_spellings, numbers_as_text

_DECADE = 3e8  # Seconds. A clock that has run for longer counts from 1970.


class _CellError(Exception):
    def __init__(self, row: int, column: str, fault: str) -> None:
        self.row, self.column, self.fault = row, column, fault


def shape(table: Table, request: Request, rows: Sequence[int] | None = None) -> Table:
    """Apply the request, changing no given array. Errors cite `rows`, the file's row numbers."""
    count, width = table.numbers.shape
    if count == 0:
        raise table.error("there are no rows")
    if width > MAX_FEATURES:
        raise table.error(f"there are {width:,} columns, and the limit is {MAX_FEATURES:,}")
    try:
        table = _with_written_vectors(table, request)
        if request.declares_any:
            table = _declared(table, request)
        if request.schema:
            table = _with_dates_of(request.schema, table)
        if table.text and not (table.sparse or request.lenient):
            table = with_times_of_day(table, request.words if request.schema else None)
            table = _with_written_numbers(table, request)
        table = _with_clocks_in_seconds(table, request)
    except _CellError as error:
        row = error.row + 1 if rows is None else rows[error.row]
        raise table.error(f"row {row}, column {quote(error.column)}: {error.fault}") from None
    table = with_overflows_bounded(table, request.target, rows, for_model=bool(request.schema))
    if table.numbers.shape[1] == 0 and not table.text:
        raise table.error("there are no columns to learn from")
    check_names([*(table.names or ()), *table.text], table.source)
    return replace(table, label=request.target)


def _with_written_vectors(table: Table, request: Request) -> Table:
    vectors = {}
    for name, column in table.text.items():
        kind = (request.declared(name) or Declaration()).kind
        if kind in (None, "vector") and not among(request.words, [name]):
            try:
                found = written_vectors(name, column, declared=kind is not None)
            except InputError as error:
                raise table.error(str(error)) from error
            if found is not None:
                vectors[name] = found
    return with_vectors(table, vectors)


def _with_dates_of(schema: Schema, table: Table) -> Table:
    """Where a model has dates, a spreadsheet's count of days is one, whatever the column's name."""
    dated = [each.name for each in schema.times if max((each.centre, *each.range[:1])) > _DECADE]
    if table.sparse or not dated:
        return table
    for name in among(table.names or (), dated):
        if (dates := as_written_dates(np.asarray(table.column(name)))) is not None:
            table = table.with_column(name, dates)
    return table


def _with_written_numbers(table: Table, request: Request) -> Table:
    """Numbers that their source holds as text. A model says which columns those are."""
    schema, found = request.schema, {}
    words = without(request.words, [each.name for each in schema.times]) if schema else []
    for name, column in table.text.items():
        said = table.declared.get(name, Declaration())
        if schema and among([name], request.numbers):
            found[name] = _column(name, column, replace(said, kind="number"))
        elif said.kind not in (None, "time") or said.format or among([name], words):
            continue
        elif are_truths(column.levels) or are_written_numbers(column.levels):
            found[name] = numbers_of(column)
    if not found:
        return table
    return replace(
        table,
        numbers=np.column_stack([table.numbers, *found.values()]),
        names=(*column_names(table.names, table.numbers.shape[1]), *found),
        text={name: column for name, column in table.text.items() if name not in found},
    )


def _with_clocks_in_seconds(table: Table, request: Request) -> Table:
    """Microseconds and nanoseconds since 1970 are past the limit on a number."""
    if table.sparse or not table.names or not too_large(table.numbers):
        return table
    numbers, named = table.numbers.copy(), named_clocks(table.names)
    for i, name in enumerate(table.names):
        column, said = numbers[:, i], table.declared.get(name, Declaration())
        known = i in named or said.kind == "time" or among(request.words, [name])
        if too_large(column) and (known or in_one_direction(column)):
            seconds = since_1970(name, column)
            column[:] = column if seconds is None else seconds
    return replace(table, numbers=numbers)


def _declared(table: Table, request: Request) -> Table:
    names = column_names(table.names, table.numbers.shape[1])
    kept = request.kept([*names, *table.text])
    said = {name: each for name in kept if (each := request.declared(name)) is not None}
    numbers, position = table.numbers, {name: i for i, name in enumerate(names)}
    if gaps := {position[n]: each for n, each in said.items() if each.missing and n in position}:
        numbers = _without_missing(numbers, gaps)
    if not table.sparse and any(each.lenient for each in said.values()) and too_large(numbers):
        clocks = np.array([name in said and said[name].kind == "time" for name in names])
        numbers = np.where(
            clocks, _within_limit(numbers), numbers.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        )
    request.kept(list(table.grouped_by))
    numeric, grouped_by = [], dict(table.grouped_by)
    parsed: dict[str, Array] = {}
    text: dict[str, Text] = {}
    for name in kept:
        each = said.get(name, Declaration())
        if name in position and each.kind in (None, "number", "time", "vector") and not each.format:
            numeric.append(name)
            continue
        if name not in position:
            column = _column(name, table.text[name], each)
        elif not table.sparse:
            column = _column(name, numbers[:, position[name]], each)
        elif each.kind == "group":
            column = _column(name, numbers[:, [position[name]]].toarray().ravel(), each)
        else:
            raise table.error(f"its rows are sparse, so {quote(name)} cannot be a category")
        if each.kind == "group":
            grouped_by[name] = column
        elif isinstance(column, Text):
            text[name] = column
        else:
            parsed[name] = column
    moved = len(numeric) < len(names) or bool(parsed)
    if moved:
        numbers = numbers[:, [position[name] for name in numeric]]
        if parsed:
            numbers = np.column_stack([numbers, *parsed.values()])
        numbers = numbers if table.sparse else np.ascontiguousarray(numbers)
    of_target = request.declared_target()
    if (target := table.target) is not None:
        if of_target.missing and not isinstance(target, Text):
            target = _without_missing(target[:, None], {0: of_target}).ravel()
        target = _column(request.target, target, of_target)
    declared = {name: table.declared[name] for name in kept if name in table.declared} | said
    regrouped = any(each.kind == "group" for each in said.values())
    return replace(
        table,
        numbers=numbers,
        names=(*numeric, *parsed) if moved else table.names,
        target=target,
        text=text,
        groups=groups_of(list(grouped_by.values())) if regrouped else table.groups,
        grouped_by=grouped_by,
        declared={name: each for name, each in declared.items() if name not in grouped_by},
        declared_target=table.declared_target if of_target == Declaration() else of_target,
    )


def _without_missing(numbers: Any, gaps: dict[int, Declaration]) -> Any:
    """A copy with NaN wherever a column holds one of its `missing` numbers."""
    numbers = numbers.copy()
    for missing in {each.missing for each in gaps.values()}:
        codes = [value for cell in missing if (value := parse_number(cell, ".")) is not None]
        codes += [float(cell) for cell in missing if key(cell).lstrip("+-") in ("inf", "infinity")]
        with np.errstate(over="ignore"):
            # The source may have kept them in single precision.
            codes += [each for each in np.array(codes, np.float32).tolist() if np.isfinite(each)]
        chosen = np.zeros(numbers.shape[1], bool)
        chosen[[i for i, each in gaps.items() if each.missing == missing]] = True
        if isinstance(numbers, np.ndarray):
            numbers[np.isin(numbers, codes) & chosen] = np.nan
        elif 0 in codes:
            raise InputError("0 cannot be `missing` in sparse rows, which do not store it")
        else:
            numbers.data[np.isin(numbers.data, codes) & chosen[numbers.indices]] = np.nan
    return numbers


def _within_limit(clock: Array) -> Array:
    """A time past the limit on a number is an epoch in a fine unit, or else empty."""
    seconds = epoch_seconds(clock.ravel()).reshape(clock.shape)
    return np.where(abs(clock) > MAX_MAGNITUDE, seconds, clock)


def _column(name: str, column: Text | Array, said: Declaration) -> Any:
    if not isinstance(column, Text):
        if said.kind in (None, "number"):
            return column.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE) if said.lenient else column
        column = numbers_as_text(column)
        column = merge_spellings(column) if said.kind in ("category", "text") else column
    elif said.missing:
        missing = set(map(key, said.missing))
        column = _only(column, [key(level) not in missing for level in column.levels])
    if said.format and (sample := datetime(2000, 1, 1).strftime(said.format)).isdigit():
        column = as_codes(column, len(sample))  # Stored as numbers, they lost their zeros.
    if said.lenient and said.kind in ("number", "time"):
        values = lenient_numbers(column, said)
        return _within_limit(values) if said.kind == "time" else _column(name, values, said)
    if said.kind == "number":
        _require(name, column, [number_in(each) is not None for each in column.levels], "a number")
        return _without_missing(numbers_of(column)[:, None], {0: said}).ravel()
    if said.values:
        places = positions(column.levels, said.values)
        if said.lenient:
            return Text(said.values, np.append(places, -1).astype(np.int32)[column.codes])
        _require(name, column, places >= 0, f"one of its `values`, {listing(said.values)}")
    return column


def _only(column: Text, keep: list[bool]) -> Text:
    codes = np.append(np.where(keep, np.cumsum(keep) - 1, -1), -1).astype(np.int32)
    levels = tuple(level for level, kept in zip(column.levels, keep, strict=True) if kept)
    return Text(levels, codes[column.codes])


def _require(name: str, column: Text, fit: Mask | list[bool], what: str) -> None:
    if (unfit := ~np.array([*fit, True])[column.codes]).any():
        row = int(unfit.argmax())
        raise _CellError(row, name, f"{quote(column.levels[column.codes[row]])} is not {what}")


def groups_of(columns: list[Text]) -> Indices:
    """Rows that share a value of any column are one group. An empty cell joins nothing."""
    rows = np.arange(len(columns[0].codes))
    firsts = []
    for column in columns:
        # To join two groups in error is safe, and to part one is not.
        codes = merge_spellings(column, as_name, str.casefold).codes
        _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
        firsts.append(np.where(codes < 0, rows, first[inverse]))
    if len(firsts) == 1:
        return np.unique(firsts[0], return_inverse=True)[1]
    from scipy.sparse import coo_array, csgraph

    ends = np.tile(rows, len(firsts)), np.concatenate(firsts)
    links = coo_array((np.ones(len(ends[0])), ends), (len(rows), len(rows)))
    return np.asarray(csgraph.connected_components(links, directed=False)[1], np.intp)


def empty_cells(column: Text | Array) -> Any:
    return column.codes < 0 if isinstance(column, Text) else np.isnan(column)


def labelled(table: Table) -> Table:
    """The rows that have a label, with a count of those that have none."""
    if table.target is None or not (empty := empty_cells(table.target)).any():
        return table
    unlabelled = table.unlabelled + int(empty.sum())
    places = np.flatnonzero(~empty)
    return replace(table.take(places), unlabelled=unlabelled, places=places)
