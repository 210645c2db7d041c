"""The cells of a CSV, TSV or Excel file as text, before any of them is given a meaning."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_FEATURES
from fedmocha.tables.layout import NoRowsError, Request
from fedmocha.tables.streams import MAX_LINE, unpacked

Row = tuple[int, list[str]]
"""A row's number in its file, and its cells."""

_T = TypeVar("_T")

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
HEAD_ROWS = 50  # The separator and the header are looked for in this many.
_SEPARATORS = "\t;|,"  # On a tie the first wins: commas are the likeliest to be inside cells.
_ENDED = re.compile(r";(?=[\r\n]*$)")
_PLAIN_CELLS, _PLAIN_LINES = 2**17, 2**13
_LEAST_PLAIN = 2**14  # Fewer cells do not repay the import.
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)


@dataclass(frozen=True)
class Sheet:
    """A text file or a worksheet."""

    name: str
    head: list[Row]
    """The first rows that have anything in them."""
    rest: Iterator[Row]
    separator: str = ""
    records: "Records | None" = None
    """Where the rest of a text file comes from."""


def read_cells(path: Path) -> list[Row]:
    """Every row with anything in it, without the spaces around cells; a workbook's first sheet."""
    with open_sheets(Path(path), Request()) as (sheet, *_):
        rows = chain(sheet.head, sheet.rest)
        return [(number, [type(cell)(cell.strip()) for cell in cells]) for number, cells in rows]


@contextmanager
def open_sheets(path: Path, request: Request) -> Iterator[list[Sheet]]:
    """The file's sheets that have anything in them, of which there is at least one."""
    if path.suffix.lower() in WORKBOOKS:
        from fedmocha.tables.workbooks import read_worksheets

        yield _with_rows(path, (_sheet(name, rows) for name, rows in read_worksheets(path)))
    else:
        if request.lenient:  # No cell's length may decide whether the file is read.
            csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        with request.open_lines(path) as lines:
            yield _with_rows(path, [_delimited(path, lines, request)])


def _with_rows(path: Path, sheets: Iterable[Sheet]) -> list[Sheet]:
    if filled := [sheet for sheet in sheets if sheet.head]:
        return filled
    raise NoRowsError(f"{path} is empty")


def _sheet(name: str, rows: Iterable[Row], separator: str = "") -> Sheet:
    filled = _filled(rows)
    return Sheet(name, _head(filled, lambda row: len(row[1]), MAX_FEATURES), filled, separator)


def _filled(rows: Iterable[Row]) -> Iterator[Row]:
    return (row for row in rows if any(map(str.strip, row[1])))


def _head(rows: Iterator[_T], size: Callable[[_T], int], most: int) -> list[_T]:
    """The first rows, and fewer of them where they are very long."""
    head = []
    for row in islice(rows, HEAD_ROWS):
        head.append(row)
        most -= size(row)
        if most < 0:
            break
    return head


def _delimited(path: Path, lines: Iterator[str], request: Request) -> Sheet:
    head = _head(lines, len, MAX_LINE)
    usual = request.header.separator.strip(" ") if request.header else ""
    if head and (declared := _DECLARED.fullmatch(head[0])):
        separator, head[0] = declared[1], "\n"
    else:
        separator = max(usual + _SEPARATORS, key=lambda each: _even_rows(head, each))
        if not _even_rows(head, separator):
            suffix = request.suffix or unpacked(path).suffix.lower()
            separator = " " if suffix in (".txt", ".dat") else ","
    lines = chain(head, lines)
    if separator == "," and sum(bool(_ENDED.search(line)) for line in head) > len(head) / 2:
        lines = (_ENDED.sub("", line) for line in lines)
    records = Records(path, lines, separator)
    sheet = _sheet("", records.rows(), separator)
    return replace(sheet, rest=_filled(records.rows()), records=records)


def _even_rows(lines: Sequence[str], separator: str) -> int:
    """How many of these lines the separator cuts into one and the same number of cells."""
    bare = [re.sub(r'"[^"]*"', "", line) for line in lines]
    if not any(separator in line.rstrip("\r\n")[:-1] for line in bare):
        return 0  # At most it ends the lines, as some loggers' semicolons do.
    counts = Counter(line.count(separator) for line in bare)
    return max((rows for count, rows in counts.items() if count), default=0)


def _has_leading_zero(lines: list[str]) -> bool:
    """Whether a cell starts with 0 and another digit. A regular expression takes far longer."""
    text = np.frombuffer(f",{''.join(lines)}".encode(), np.uint8)
    starts = (text[:-2] == ord(",")) | (text[:-2] == ord("\n"))
    return bool((starts & (text[1:-1] == ord("0")) & (text[2:] - ord("0") < 10)).any())


def floats_of(column: Any) -> Array:
    """An Arrow column of floats, with NaN for null."""
    return np.array(column.to_pylist() if column.null_count else column.to_numpy(), float)


class Records:
    """A text file's lines, which Arrow reads for as long as they are plain, and `csv` otherwise."""

    def __init__(self, path: Path, lines: Iterator[str], separator: str) -> None:
        self._path, self._lines, self._separator = path, lines, separator
        self._next = 1

    def rows(self) -> Iterator[Row]:
        reader = csv.reader(
            self._lines, delimiter=self._separator, skipinitialspace=True, strict=True
        )
        first = self._next
        try:
            for cells in reader:
                number, self._next = self._next, first + reader.line_num
                yield number, cells
        except csv.Error as error:
            raise InputError(
                f"{self._path}: row {self._next}: {error}; is a quote left open?"
            ) from error

    def plain_batches(
        self, width: int, numeric: Sequence[int], coded: set[int]
    ) -> Iterator[tuple[Indices, list[Any]]]:
        """Rows' numbers and their columns, of which the `numeric` are arrays. Those that may be
        `coded` come as text instead wherever they could have lost a leading zero."""
        while lines := list(islice(self._lines, min(_PLAIN_CELLS // width + 1, _PLAIN_LINES))):
            worthwhile = (self._next + len(lines)) * width >= _LEAST_PLAIN
            columns = self._columns(lines, width, set(numeric)) if worthwhile else None
            if not columns:
                self._lines = chain(lines, self._lines)
                return
            whole = {
                i for i in coded & set(numeric) if not (np.floor(columns[i]) < columns[i]).any()
            }
            if whole and _has_leading_zero(lines):
                columns = self._columns(lines, width, set(numeric) - whole) or columns
                coded = coded - whole
            self._next += len(lines)
            yield np.arange(self._next - len(lines), self._next), columns

    def _columns(self, lines: list[str], width: int, numeric: set[int]) -> list[Any] | None:
        from arro3.core import DataType, Field, Schema
        from arro3.io import read_csv

        text = "".join(lines)
        # Arrow would end the whole process over a NUL, which a power cut may leave in a log.
        if '"' in text or "\0" in text or re.search("total|sum", lines[-1], re.IGNORECASE):
            return None
        kinds = (DataType.float64() if i in numeric else DataType.string() for i in range(width))
        schema = Schema([Field(str(i), kind) for i, kind in enumerate(kinds)])
        try:
            (batch,) = read_csv(
                io.BytesIO(text.encode()),
                schema,
                has_header=False,
                batch_size=len(lines),
                delimiter=self._separator,
            )
        except Exception:  # arro3 raises nothing narrower.
            return None
        columns = [
            floats_of(each) if i in numeric else [cell or "" for cell in each.to_pylist()]
            for i, each in enumerate(batch.columns)
        ]
        has_blank_row = numeric and np.all([np.isnan(columns[i]) for i in numeric], axis=0).any()
        return None if batch.num_rows != len(lines) or has_blank_row else columns
