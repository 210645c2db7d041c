"""FILE: one device's table, in any of the formats."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedmocha.core.errors import InputError
from fedmocha.core.messages import Schema
from fedmocha.core.summary import as_labels
from fedmocha.core.table import Table
from fedmocha.core.words import quote
from fedmocha.tables.archives import read_archive
from fedmocha.tables.cells import WORKBOOKS
from fedmocha.tables.declarations import Columns, read_columns
from fedmocha.tables.layout import Request
from fedmocha.tables.shaping import labelled
from fedmocha.tables.sheets import read_sheet
from fedmocha.tables.svmlight import is_svmlight, read_svmlight

ARCHIVES = (".npz", ".mat")
_SHEETS = (".csv", ".tsv", ".tab", *WORKBOOKS)
_PARQUET = (".parquet", ".pq")
_SVMLIGHT = (".svm", ".svmlight", ".libsvm")
TABLES = ARCHIVES + _SHEETS + _PARQUET + _SVMLIGHT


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
    return labelled(table)


def read_rows(path: Path, request: Request) -> tuple[Table, Any]:
    """All of a file's rows and, where it says, whose each is."""
    suffix = path.suffix.lower()
    if suffix in ARCHIVES:
        return read_archive(path, request)
    if suffix in _PARQUET:
        from fedmocha.tables.parquet import read_parquet

        return read_parquet(path, request)
    if suffix in _SVMLIGHT or (suffix not in _SHEETS and path.is_file() and is_svmlight(path)):
        return read_svmlight(path, request)
    return read_sheet(path, request)
