"""Sparse rows in svmlight's format: `label [qid:device] index:value ... [# comment]`."""

import re
from array import array
from itertools import islice
from pathlib import Path

import numpy as np

from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_FEATURES
from fedmocha.core.words import is_number, quote
from fedmocha.data.table import Table, Text
from fedmocha.tables.arrays import assemble, column_of
from fedmocha.tables.cells import HEAD_ROWS
from fedmocha.tables.layout import Request
from fedmocha.tables.shaping import shape
from fedmocha.tables.streams import open_lines
from fedmocha.tables.values import as_names, as_text

_START = re.compile(
    r"\s*[^\s,;]+\s+(qid:\S+|[0-9]+:[^\s:,;]+)(?:\s+[0-9]+:[^\s:,;]+)*+\s*(#.*\s*)?"
)


def is_svmlight(path: Path) -> bool:
    with open_lines(path, lenient=True) as lines:
        rows = (
            line for line in islice(lines, HEAD_ROWS) if line.partition("#")[0].split(None, 1)[1:]
        )
        return _START.fullmatch(next(rows, "")) is not None


def read_svmlight(path: Path, request: Request) -> tuple[Table, Text | None]:
    """Feature i is column i, so that files agree whether or not each uses a feature 0."""
    from scipy.sparse import csr_array

    labels, owners = [], []
    starts, columns, values = array("q", [0]), array("i"), array("d")
    with request.open_lines(path) as lines:
        for number, line in enumerate(lines, 1):
            if not (cells := line.partition("#")[0].split()):
                continue
            labels.append("" if ":" in cells[0] else cells.pop(0))
            owners.append(cells.pop(0)[4:] if cells and cells[0].startswith("qid:") else "")
            for cell in cells:
                index, _, value = cell.partition(":")
                try:
                    values.append(float(value))
                    columns.append(_column(index))
                except ValueError:
                    raise InputError(
                        f"{path}: row {number}: {quote(cell)} is not index:value with an index "
                        f"below {MAX_FEATURES:,}"
                    ) from None
            if len(set(columns[starts[-1] :])) < len(cells):
                raise InputError(f"{path}: row {number} gives a feature twice")
            starts.append(len(values))
    size = (len(labels), max(columns, default=0) + 1)
    matrix = csr_array((np.asarray(values), np.asarray(columns), np.asarray(starts)), size)
    target = np.array(labels, float) if all(map(is_number, set(labels))) else as_text(labels)
    table = shape(assemble(matrix, target if request.need_target else None, str(path)), request)
    if table.names is not None:
        raise InputError(f"{path} is svmlight, whose columns go by position: none can be left out")
    if request.device_column is None:
        return table, None
    if request.device_column.casefold() != "qid":
        raise InputError(f"{path} is svmlight, whose only device column is qid")
    return table, column_of(as_names(owners), "qid", len(table), str(path))


def _column(index: str) -> int:
    if not 0 <= (column := int(index)) < MAX_FEATURES:
        raise ValueError
    return column
