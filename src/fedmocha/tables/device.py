"""FILE: one device's table, in any of the formats."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedmocha.core.errors import InputError
from fedmocha.core.words import natural, quote
from fedmocha.data.table import Table
from fedmocha.preprocessing.summary import as_labels
from fedmocha.protocol.outline import Schema
from fedmocha.tables.archives import read_archive
from fedmocha.tables.cells import WORKBOOKS
from fedmocha.tables.declarations import Columns, read_columns
from fedmocha.tables.json_lines import read_json_lines
from fedmocha.tables.layout import Request
from fedmocha.tables.shaping import labelled
from fedmocha.tables.sheets import read_sheet
from fedmocha.tables.streams import unpacked
from fedmocha.tables.svmlight import is_svmlight, read_svmlight

ARCHIVES = (".npz", ".mat")
_SHEETS = (".csv", ".tsv", ".tab", *WORKBOOKS)
JSON_LINES = (".jsonl", ".ndjson")
PARQUET = (".parquet", ".pq")
_SVMLIGHT = (".svm", ".svmlight", ".libsvm")
TABLES = ARCHIVES + _SHEETS + JSON_LINES + PARQUET + _SVMLIGHT


def device_name(path: Path) -> str:
    return unpacked(path).stem


def is_line_by_line(path: Path) -> bool:
    """Whether it is plain text under a header, or JSON Lines, so that rows can be appended."""
    suffix = path.suffix.lower()
    if unpacked(path) != path or not path.is_file() or suffix in ARCHIVES + PARQUET + WORKBOOKS:
        return False
    return suffix in _SHEETS + JSON_LINES or not (suffix in _SVMLIGHT or is_svmlight(path))


def parquet_parts(folder: Path) -> list[Path]:
    """The files of a table that Spark, Dask or Arrow wrote as a folder."""
    parts = (each.relative_to(folder) for each in folder.rglob("*") if each.is_file())
    visible = [each for each in parts if not any(name[0] in "._" for name in each.parts)]
    found = [folder / each for each in visible if each.suffix.lower() in PARQUET]
    return sorted(found, key=lambda each: natural(str(each)))


def read_table(
    path: Path,
    *,
    label: str | None = None,
    ignore: Sequence[str] = (),
    need_target: bool = True,
    schema: Schema | None = None,
    columns: Columns = None,
) -> Table:
    """With a model's `schema`, the file needs the model's columns and may have others."""
    request = Request(label, ignore, None, need_target, schema, read_columns(columns))
    table = read_device(Path(path), request)
    if not len(table):
        raise table.error(f"no row has a label in {quote(request.target)}")
    request.check_found(path)
    return table


def read_device(path: Path, request: Request) -> Table:
    """The labelled rows, of which there may be none."""
    table, owners = read_rows(path, request)
    if owners is not None and (count := len(as_labels(owners).levels)) > 1:
        raise InputError(f"{path} holds the rows of {count:,} devices: see `fedmocha data split`")
    return table if request.unlabelled else labelled(table)


def read_rows(path: Path, request: Request) -> tuple[Table, Any]:
    """All of a file's rows and, where it says, whose each is."""
    suffix = request.suffix or unpacked(path).suffix.lower()
    if unpacked(path) != path and suffix in ARCHIVES + PARQUET + WORKBOOKS:
        raise InputError(f"{path}: only text is read compressed, so unpack it")
    if suffix in ARCHIVES:
        return read_archive(path, request)
    if suffix in PARQUET or path.is_dir():
        from fedmocha.tables.parquet import read_parquet

        return read_parquet(path, parquet_parts(path) if path.is_dir() else [path], request)
    if suffix in JSON_LINES:
        return read_json_lines(path, request)
    if suffix in _SVMLIGHT or (suffix not in _SHEETS and path.is_file() and is_svmlight(path)):
        return read_svmlight(path, request)
    return read_sheet(path, request)
