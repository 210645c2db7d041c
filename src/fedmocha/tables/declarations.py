"""--columns: what the user says of a table's columns."""

import codecs
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from fedmocha.core.columns import among
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_MAGNITUDE, MAX_TEXT_LENGTH
from fedmocha.core.words import listing, quote, tidy
from fedmocha.data.table import Declaration
from fedmocha.preprocessing.kinds.dates import declared_seconds
from fedmocha.tables.streams import open_lines
from fedmocha.tables.values import check_names

Columns = str | os.PathLike[str] | Mapping[str, Any] | None
"""A TOML file's path, or a mapping with the same contents."""

OTHERS = "*"
_KINDS = ("number", "category", "text", "time", "vector", "group", "ignore")
_KEYS = ("kind", "values", "range", "missing", "header", "day_first", "format", "calendar", "known")
_TIME_KEYS = ("day_first", "format", "calendar")


class Declarations(dict[str, Declaration]):
    """Each column's declaration by its name, and what is said of the files as a whole."""

    encoding = ""
    """The encoding of the files that are not UTF-8."""


def read_columns(columns: Columns) -> Declarations:
    """Read and check the declarations. The result is itself a valid `columns`."""
    declarations = Declarations()
    if columns is None:
        return declarations
    source = "columns"
    if isinstance(columns, str | os.PathLike):
        source = os.fspath(columns)
        with open_lines(Path(source)) as lines:
            try:
                columns = tomllib.loads("".join(lines))
            except tomllib.TOMLDecodeError as error:
                raise InputError(f"{source} is not TOML: {error}") from error
    if not isinstance(columns, Mapping):
        raise InputError("columns must be a TOML file's path, or a mapping from columns' names")
    check_names(list(map(str, columns)), source)
    declarations.encoding = columns.encoding if isinstance(columns, Declarations) else ""
    for name, said in columns.items():
        if name == "encoding" and isinstance(said, str):
            declarations.encoding = _encoding(said, source)
            continue
        try:
            declarations[str(name)] = _declaration(str(name), said)
        except InputError as error:
            raise InputError(f"{source}: column {quote(str(name))}: {error}") from None
    return declarations


def _encoding(name: str, source: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise InputError(
            f'{source}: {quote(name)} is not the name of an encoding, as "gbk" and "cp1250" are'
        ) from None
    return codecs.lookup(name).name


def _declaration(name: str, said: Any) -> Declaration:
    if isinstance(said, Declaration):
        return said
    if not isinstance(said, Mapping):
        raise InputError(f"it needs a table of its own, with any of {listing(_KEYS)}")
    for each in said:
        if each not in _KEYS:
            dotted = " (a name with a dot needs quotes)" if isinstance(said[each], Mapping) else ""
            hint = " (it goes above the first table)" if each == "encoding" else dotted
            raise InputError(f"{quote(str(each))} is not one of the keys {listing(_KEYS)}{hint}")
    values, missing = _cells(said, "values"), _cells(said, "missing")
    timed = any(each in said for each in _TIME_KEYS)
    kind = said.get("kind", "category" if values else "time" if timed else None)
    for each in ("day_first", "calendar"):
        if each in said and not (kind == "time" and isinstance(said[each], bool)):
            raise InputError(f"`{each}` is true or false, and is for a time column")
    if "format" in said and not (kind == "time" and _is_format(said["format"])):
        raise InputError('`format` is a pattern such as "%d/%m/%Y %H:%M", and is for a time column')
    if "known" in said and (kind == "time" or not isinstance(said["known"], bool)):
        raise InputError("`known` is true or false, and is for a number or a category")
    if "header" in said and (name == OTHERS or not isinstance(said["header"], str)):
        raise InputError('`header` is what files call one column, such as "Temp*"')
    if kind is not None and kind not in _KINDS:
        raise InputError(f"{quote(str(kind))} is not one of the kinds {listing(_KINDS)}")
    if "values" in said and not (values and kind == "category"):
        raise InputError("`values` lists all that a category may hold, and is for no other kind")
    if both := among(values, missing):
        raise InputError(f"{listing(both)} cannot be in both `values` and `missing`")
    if name == OTHERS and kind == "group":
        raise InputError("a group column must be named")
    if "range" in said and kind not in (None, "number", "time"):
        raise InputError("`range` is for numbers and times")
    limits = _range(said["range"], of_times=kind == "time") if "range" in said else None
    as_given = {each: said[each] for each in (*_TIME_KEYS, "header", "known") if each in said}
    return Declaration(kind, values, missing, range=limits, **as_given)


def _is_format(form: Any) -> bool:
    """Whether `strptime` can read what it writes."""
    try:
        datetime.strptime(datetime.now(UTC).strftime(form), form)
    except (TypeError, ValueError, re.error):
        return False
    return "%" in form and len(form) <= MAX_TEXT_LENGTH


def _range(given: Any, *, of_times: bool) -> tuple[float, float]:
    with suppress(TypeError, ValueError):
        low, high = map(_seconds if of_times else float, () if isinstance(given, str) else given)
        if -MAX_MAGNITUDE <= low < high <= MAX_MAGNITUDE:
            return low, high
    if of_times:
        raise InputError("`range` is two times, the earliest first: [1970-01-01, 2030-01-01]")
    raise InputError("`range` is two numbers, the lowest first, such as [0, 100]")


def _seconds(end: Any) -> float:
    return float(end) if isinstance(end, Real) else declared_seconds(str(end), Declaration())


def private_columns(columns: Columns) -> Declarations:
    """The declarations as private training reads them: a cell that does not fit is empty."""
    declarations = read_columns(columns)
    for name, said in declarations.items():
        if said.kind == "time":
            declarations[name] = replace(said, range=None, lenient=True)
        else:
            kind = "number" if said.range else said.kind
            declarations[name] = replace(said, kind=kind, lenient=True)
    return declarations


def _cells(said: Mapping[str, Any], name: str) -> tuple[str, ...]:
    cells = said.get(name, ())
    if not isinstance(cells, list | tuple) or not all(map(np.isscalar, cells)):
        raise InputError(f"`{name}` must be a list of words or numbers")
    return tuple(tidy(str(cell)) for cell in cells)
