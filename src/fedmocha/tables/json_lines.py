"""JSON Lines: one object a row."""

import json
import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from fedmocha.core.errors import InputError
from fedmocha.core.words import tidy
from fedmocha.data.table import Table, Text
from fedmocha.tables.builder import Builder, batch_rows
from fedmocha.tables.declarations import OTHERS
from fedmocha.tables.layout import NoRowsError, Request
from fedmocha.tables.numbers import Number
from fedmocha.tables.streams import FREE_ARRAYS, check_growth

log = logging.getLogger(__name__)

_DECODER = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=str)


def read_json_lines(path: Path, request: Request) -> tuple[Table, Text | None]:
    # Any row may be the first to have a column, so the file is read twice.
    names: dict[str, str] = {}
    count = 0
    for _, cells in _rows(path, request):
        names |= cells
        count += 1
    if not (names or request.lenient):
        raise NoRowsError(f"{path} is empty")
    if request.lenient:
        if OTHERS in request.columns:
            raise InputError(
                f"any row of {path} may bring a column, so with `epsilon=` each must be named in "
                f'`columns=`, without "{OTHERS}"'
            )
        names = dict.fromkeys([*request.columns, request.target, *request.ignore], "")
    header = list(names)
    builder = Builder(list(map(tidy, header)), request, str(path))
    check_growth(path, 8 * count * len(builder.kinds), FREE_ARRAYS)
    rows = _rows(path, request)
    while batch := list(islice(rows, batch_rows(len(header)))):
        columns = {i: [cells.get(header[i], "") for _, cells in batch] for i in builder.kinds}
        builder.add([number for number, _ in batch], columns)
    return builder.finish()


def _rows(path: Path, request: Request) -> Iterator[tuple[int, dict[str, str]]]:
    with request.open_lines(path) as lines:
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            try:
                if not isinstance(record := _DECODER.decode(line), dict):
                    raise ValueError
                cells = {request.renamed(name): cell for name, cell in _cells(record, "")}
            except (ValueError, RecursionError) as error:
                if request.lenient:
                    log.warning("%s: row %d is not one JSON object, and is left out", path, number)
                    continue
                fault = f": {error.msg}" if isinstance(error, json.JSONDecodeError) else ""
                raise InputError(f"{path}: row {number} is not one JSON object{fault}") from error
            yield number, cells


def _cells(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _cells(value, f"{prefix}{name}.")
        elif isinstance(value, str):
            yield prefix + name, value
        elif isinstance(value, list) and all(isinstance(each, Number) for each in value):
            yield prefix + name, f"[{', '.join(value)}]" if value else ""
        else:
            yield prefix + name, "" if value is None else json.dumps(value)
