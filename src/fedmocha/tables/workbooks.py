"""The rows of a workbook's sheets."""

import re
import zlib
from collections.abc import Iterable, Iterator
from functools import cache, reduce
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError, fromstring
from zipfile import BadZipFile, ZipFile

from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from fedmocha.core.errors import InputError
from fedmocha.core.words import quote
from fedmocha.tables.numbers import Number
from fedmocha.tables.streams import FREE_TEXT, check_growth, unreadable
from fedmocha.tables.values import UNCOMPUTED

Place = tuple[int, int]
"""A cell's row and column, from 0."""

# calamine takes 32 bytes for each cell, filled or not, up to a sheet's last row and column.
_FREE_CELLS = 2**23
_MOST_CELLS_TO_ONE_FILLED = 50
_ENCRYPTED = "EncryptedPackage".encode("utf-16-le")  # The stream that holds a locked .xlsx.
_FILLED = re.compile(rb"""<(?:\w+:)?c\s[^<>]*?\br=["']([A-Z]{1,3})([0-9]{1,9})["'][^<>/]*><(?!/)""")
_FORMULA = re.compile(
    rb'<c r="([A-Z]{1,3})([0-9]{1,9})"([^<>/]*)><f\b[^<>]*(?:/>|>[^<]*</f>)'
    rb"(?:<v>([^<]*)</v>|<v ?/>)?</c>"
)
_ODS_TAG = re.compile(rb"<table:(table-row|(?:covered-)?table-cell|table)\b([^<>]*)>")


def read_worksheets(path: Path) -> Iterator[tuple[str, Iterator[tuple[int, list[str]]]]]:
    """Each visible sheet's name, and its rows with their numbers."""
    try:
        with path.open("rb") as file:
            uncomputed = _survey(path) if file.read(2) == b"PK" else {}
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            merges = path.suffix.lower() != ".ods"
            for each in book.sheets_metadata:
                if each.visible == SheetVisibleEnum.Visible and each.typ == SheetTypeEnum.WorkSheet:
                    sheet = book.get_sheet_by_name(each.name, load_merged_cells=merges)
                    merged = sheet.merged_cell_ranges if merges else []
                    yield each.name, _rows(sheet, merged, uncomputed.get(each.name, []))
    except CalamineError as error:
        if isinstance(error, PasswordError) or _ENCRYPTED in path.read_bytes():
            raise InputError(f"{path} has a password: save a copy without one") from error
        raise unreadable(path, error) from error
    except (OSError, BadZipFile, KeyError, ParseError, zlib.error) as error:
        raise unreadable(path, error) from error


def _rows(
    sheet: Any, merged: list[tuple[Place, Place]], uncomputed: list[Place]
) -> Iterator[tuple[int, list[str]]]:
    if sheet.start is None:
        return
    margin = [""] * sheet.start[1]
    formulas: dict[int, list[int]] = {}
    for row, column in uncomputed:
        formulas.setdefault(row, []).append(column)
    merged_down: dict[int, dict[int, int]] = {}
    for (top, column), (bottom, _) in merged:
        if bottom > top:
            merged_down.setdefault(top, {})[column] = bottom
    # A cell that is merged down several rows holds for each of them.
    carried: dict[int, tuple[int, str]] = {}
    for row, values in enumerate(sheet.iter_rows()):
        if values.count("") == len(values):
            continue
        cells = margin + list(map(_cell, values))
        for column in formulas.get(row, ()):
            cells += [""] * (column + 1 - len(cells))
            cells[column] = UNCOMPUTED
        for column, (last, cell) in carried.items():
            if row <= last:
                cells[column] = cell
        for column, last in merged_down.get(row, {}).items():
            if column < len(cells):
                carried[column] = last, cells[column]
        yield row + 1, cells


def _cell(value: object) -> str:
    return Number(repr(value).removesuffix(".0")) if type(value) in (int, float) else str(value)


def _survey(path: Path) -> dict[str, list[Place]]:
    """Refuse what calamine would run out of memory on, and find what it would take for empty:
    each sheet's formulas that have no stored value.
    """
    with ZipFile(path) as book:
        check_growth(path, sum(part.file_size for part in book.infolist()), FREE_TEXT)
        if "content.xml" in book.namelist():
            _check_extent(path, "", _ods_cells(book.read("content.xml")))
        if "xl/workbook.xml" not in book.namelist():
            return {}
        links = fromstring(book.read("xl/_rels/workbook.xml.rels"))
        parts = {link.get("Id"): link.get("Target", "") for link in links}
        contents, found = book.read("xl/workbook.xml"), {}
        for sheet in fromstring(contents).iterfind("{*}sheets/{*}sheet"):
            link = next((value for name, value in sheet.items() if name.endswith("}id")), None)
            if sheet.get("state", "visible") != "visible" or link not in parts:
                continue
            name = sheet.get("name", "")
            xml = book.read("xl/" + parts[link].removeprefix("/").removeprefix("xl/"))
            cells = (_place(each[1], each[2]) for each in _FILLED.finditer(xml))
            _check_extent(path, name, cells)
            found[name] = _uncomputed(xml, b'fullCalcOnLoad="1"' in contents)
        return found


def _uncomputed(xml: bytes, stale: bool) -> list[Place]:
    formulas = _FORMULA.findall(xml) if b"<f" in xml else []
    # Some libraries store 0 for every formula, and ask whoever opens the file to work them out.
    zeros = stale and all(value == b"0" for *_, value in formulas)
    return [
        _place(letters, row)
        for letters, row, attributes, value in formulas
        if zeros or not (value or b't="str"' in attributes)
    ]


def _place(letters: bytes, row: bytes) -> Place:
    return int(row) - 1, _column(letters)


@cache
def _column(letters: bytes) -> int:
    return reduce(lambda column, letter: 26 * (column + 1) + letter - ord("A"), letters, -1)


def _ods_cells(xml: bytes) -> Iterator[Place]:
    """Where each run of filled cells ends."""
    rows = columns = 0
    for found in _ODS_TAG.finditer(xml):
        repeated = re.search(rb'-repeated="([0-9]{1,12})', found[2])
        times = int(repeated[1]) if repeated else 1
        if found[1] == b"table":
            rows = 0
        elif found[1] == b"table-row":
            rows, columns = rows + times, 0
        else:
            columns += times
            if b"value-type=" in found[2]:
                yield rows - 1, columns - 1


def _check_extent(path: Path, sheet: str, cells: Iterable[Place]) -> None:
    filled = last_row = last_column = 0
    for row, column in cells:
        filled += 1
        last_row = row if row > last_row else last_row
        last_column = column if column > last_column else last_column
    rows, columns = last_row + 1, last_column + 1
    if rows * columns > max(_FREE_CELLS, _MOST_CELLS_TO_ONE_FILLED * filled):
        raise InputError(
            f"{path}: {f'the sheet {quote(sheet)}' if sheet else 'a sheet'} reaches row {rows:,} "
            f"and column {columns:,} with only {filled:,} cells filled: delete the stray cells "
            "beyond the table, which may hold just a space"
        )
