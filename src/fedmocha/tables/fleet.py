"""DATA: every device's table."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedmocha.core.arrays import Indices
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_DEVICES, check_device_name
from fedmocha.core.summary import as_labels
from fedmocha.core.table import Table
from fedmocha.core.words import listing, natural, quote
from fedmocha.tables.arrays import column_of, table_of
from fedmocha.tables.declarations import Columns, read_columns
from fedmocha.tables.device import ARCHIVES, TABLES, read_device, read_rows
from fedmocha.tables.layout import NoTargetError, Request
from fedmocha.tables.shaping import labelled

log = logging.getLogger(__name__)

_PLAIN_TEXT = (".txt", ".dat", "")
# Hidden files, Office's lock files, Windows' own, and what people write about their data.
CLUTTER = re.compile(r"\..*|~\$.*|thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\..*)?", re.I)


def read_fleet(
    path: Path,
    *,
    label: str | None = None,
    ignore: Sequence[str] = (),
    device_column: str | None = None,
    columns: Columns = None,
) -> dict[str, Table]:
    """Each device's table by its name, in natural order."""
    path, request = Path(path), Request(label, ignore, device_column, columns=read_columns(columns))
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    if path.is_dir():
        tables = _read_folder(path, request)
    elif device_column is None and path.suffix.lower() not in ARCHIVES:
        raise InputError(
            f"{path} is one table: say whose each row is with --device-column, or give a folder "
            "with one table a device"
        )
    else:
        table, owners = read_rows(path, request)
        if owners is None:
            raise InputError(f"{path} has no array 'task' to say whose each row is")
        parts = split_table(table, rows_by_device(owners))
        tables = {name: labelled(part) for name, part in parts.items()}
    request.check_found(path)
    if unused := [name for name, table in tables.items() if not len(table)]:
        if len(unused) == len(tables):
            raise InputError(f"{path}: no row has a label in {quote(request.target)}")
        log.warning("left out for having no labelled row: %s", listing(unused))
    return {name: table for name, table in tables.items() if len(table)}


def from_arrays(X: Any, y: Any, devices: Any, *, columns: Columns = None) -> dict[str, Table]:
    """Split arrays, a sparse matrix or a data frame by each row's device."""
    table = table_of(X, y, columns=columns)
    owners = column_of(devices, "devices", len(table), "", names=True)
    return split_table(table, rows_by_device(owners))


def rows_by_device(owners: Any) -> dict[str, Indices]:
    """The rows that belong to each distinct value, in natural order."""
    labels = as_labels(owners)
    if len(labels.levels) > MAX_DEVICES:
        raise InputError(f"there are {len(labels.levels):,} devices; the limit is {MAX_DEVICES:,}")
    alike: dict[str, str] = {}
    for name in labels.levels:
        if (other := alike.setdefault(name.casefold(), name)) != name:
            log.warning("%s and %s are taken for two devices", quote(other), quote(name))
            break
    order = np.argsort(labels.codes, kind="stable")
    ends = np.bincount(labels.codes).cumsum().tolist()
    spans = dict(zip(labels.levels, map(slice, [0, *ends], ends), strict=True))
    return {name: order[spans[name]] for name in sorted(spans, key=natural)}


def split_table(table: Table, groups: Mapping[str, Indices]) -> dict[str, Table]:
    tables = {}
    for name, rows in groups.items():
        check_device_name(name)
        # Rows that lie together are shared, not copied.
        together = rows[-1] - rows[0] < len(rows)
        tables[name] = table.take(slice(rows[0], rows[-1] + 1) if together else rows)
    return tables


def _read_folder(folder: Path, request: Request) -> dict[str, Table]:
    if request.device_column is not None:
        raise InputError(
            f"{folder} is a folder, whose files are the devices: leave out --device-column, or "
            "--ignore that column"
        )
    files = [
        each for each in folder.iterdir() if not (each.is_dir() or CLUTTER.fullmatch(each.name))
    ]
    mixed = any(each.suffix.lower() in TABLES for each in files)
    tables: dict[str, Table] = {}
    for file in sorted(files, key=lambda each: (natural(each.stem), each.suffix)):
        table = _read_if_table(file, request, mixed)
        if table is None:
            log.warning("%s is not a table, and is left out", quote(file.name))
            continue
        check_device_name(file.stem)
        if file.stem in tables:
            raise InputError(f"{tables[file.stem].source} and {file} name the same device")
        tables[file.stem] = table
    if not tables:
        raise InputError(f"{folder} has no tables: CSV, TSV, Excel, Parquet, svmlight or .npz")
    return tables


def _read_if_table(file: Path, request: Request, mixed: bool) -> Table | None:
    suffix = file.suffix.lower()
    if suffix not in TABLES + _PLAIN_TEXT:
        return None
    try:
        return read_device(file, request)
    except NoTargetError:
        if mixed and suffix in _PLAIN_TEXT:
            return None
        raise
