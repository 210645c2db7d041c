"""DATA: every device's table."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from fedmocha.core.arrays import Indices
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_DEVICES, check_device_name
from fedmocha.core.words import is_number, key, listing, natural, quote
from fedmocha.data.table import Declaration, Table
from fedmocha.preprocessing.kinds.text import with_free_text_declared
from fedmocha.preprocessing.summary import as_labels
from fedmocha.tables.arrays import column_of, table_of
from fedmocha.tables.declarations import Columns, read_columns
from fedmocha.tables.device import (
    ARCHIVES,
    PARQUET,
    TABLES,
    device_name,
    parquet_parts,
    read_device,
    read_rows,
)
from fedmocha.tables.layout import NoTargetError, Request
from fedmocha.tables.overflows import check_overflows, has_overflows
from fedmocha.tables.shaping import empty_cells, labelled
from fedmocha.tables.sheets import check_header
from fedmocha.tables.sites import of_one_kind
from fedmocha.tables.streams import unpacked

log = logging.getLogger(__name__)

_ALL = slice(0, None, 1)
_TEXT = (".txt", ".dat")
_PLAIN_TEXT = (*_TEXT, "")
# Hidden files, Office's lock files, Windows' own, and what people write about their data.
CLUTTER = re.compile(r"\..*|~\$.*|thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\..*)?", re.I)


@dataclass(frozen=True)
class FleetSource:
    """DATA and how to read it, whole or in shares."""

    path: Path
    label: str | None = None
    ignore: Sequence[str] = ()
    device_column: str | None = None
    columns: Mapping[str, Declaration] = field(default_factory=dict)

    def _request(self) -> Request:
        return Request(self.label, self.ignore, self.device_column, columns=self.columns)

    def read(self, index: int = 0, count: int = 1) -> tuple[dict[str, Table], set[str]]:
        """Every `count`th device from `index` on, and what `check` needs to know of them."""
        path, request, share = self.path, self._request(), slice(index, None, count)
        if not path.exists():
            raise InputError(f"there is no file or folder {path}")
        if is_folder_of_devices(path, self.device_column):
            tables = of_one_kind(read_folder(path, request, share))
        elif self.device_column is None and path.suffix.lower() not in ARCHIVES:
            if path.is_file() and path.suffix.lower() in (".csv", ".tsv", *_PLAIN_TEXT):
                check_header(path, request)
            raise InputError(
                f"{path} is one table: say whose each row is with `device_column=`, or give a "
                "folder with one table a device"
            )
        else:
            table, owners = read_rows(path, request)
            if owners is None:
                raise InputError(f"{path} has no array 'task' to say whose each row is")
            own = dict(list(rows_by_device(owners).items())[share])
            tables = _labelled_parts(table, own, copy=count > 1)
        unused = [name for name, table in tables.items() if not len(table)]
        if unused and (count > 1 or len(unused) < len(tables)):
            log.warning("left out for having no labelled row: %s", listing(unused))
        return {name: table for name, table in tables.items() if len(table)}, request.seen

    def check(self, devices: Sequence[str], seen: set[str]) -> None:
        """Of all the shares together."""
        request = replace(self._request(), seen=seen)
        request.check_found(self.path)
        if not devices:
            raise InputError(f"{self.path}: no row has a label in {quote(request.target)}")


def read_fleet(
    path: Path,
    *,
    label: str | None = None,
    ignore: Sequence[str] = (),
    device_column: str | None = None,
    columns: Columns = None,
    free_text: bool = True,
) -> dict[str, Table]:
    """Each device's table by its name, in natural order. `free_text` is whether to look for any."""
    source = FleetSource(Path(path), label, ignore, device_column, read_columns(columns))
    tables, seen = source.read()
    source.check(list(tables), seen)
    return with_free_text_declared(tables) if free_text else tables


def from_arrays(X: Any, y: Any, devices: Any, *, columns: Columns = None) -> dict[str, Table]:
    """Split arrays, a sparse matrix or a data frame by each row's device."""
    table = table_of(X, y, columns=columns)
    owners = column_of(devices, "devices", len(table), "", names=True)
    tables = _labelled_parts(table, rows_by_device(owners), copy=False)
    return with_free_text_declared({name: part for name, part in tables.items() if len(part)})


def rows_by_device(owners: Any) -> dict[str, Indices]:
    """The rows that belong to each distinct value, in natural order."""
    labels = as_labels(owners)
    if len(labels.levels) > MAX_DEVICES:
        raise InputError(f"there are {len(labels.levels):,} devices; the limit is {MAX_DEVICES:,}")
    alike: dict[str, str] = {}
    for name in labels.levels:
        if not is_number(name) and (other := alike.setdefault(key(name), name)) != name:
            log.warning("%s and %s are taken for two devices", quote(other), quote(name))
            break
    order = np.argsort(labels.codes, kind="stable")
    ends = np.bincount(labels.codes).cumsum().tolist()
    spans = dict(zip(labels.levels, map(slice, [0, *ends], ends), strict=True))
    return {name: order[spans[name]] for name in sorted(spans, key=natural)}


def split_table(
    table: Table, groups: Mapping[str, Indices], *, copy: bool = False
) -> dict[str, Table]:
    tables = {}
    for name, rows in groups.items():
        check_device_name(name)
        # Rows that lie together are shared, not copied.
        first, last = rows.item(0), rows.item(-1)
        together = not copy and last - first < len(rows)
        tables[name] = table.take(slice(first, last + 1) if together else rows)
    if has_overflows(table):
        for name, part in tables.items():
            source = f"{table.source}: on {quote(name)}" if table.source else f"on {quote(name)}"
            check_overflows(replace(part, source=source))
    return tables


def _labelled_parts(table: Table, groups: Mapping[str, Indices], copy: bool) -> dict[str, Table]:
    parts = split_table(table, groups, copy=copy)
    if table.target is None or not empty_cells(table.target).any():
        return parts
    return {name: labelled(part) for name, part in parts.items()}


def is_folder_of_devices(path: Path, device_column: str | None) -> bool:
    """And not one table, which Parquet may keep as a folder too."""
    return path.is_dir() and not (_is_spark(path) or (device_column and parquet_parts(path)))


def read_folder(folder: Path, request: Request, share: slice = _ALL) -> dict[str, Table]:
    """One table or subfolder a device."""
    if request.device_column is not None:
        raise InputError(
            f"{folder} is a folder, whose files are the devices: leave out `device_column=`, or "
            "`ignore=` that column"
        )
    files = _files(folder)
    named = [(device_name(each), each) for each in files]
    if not any(_suffix(each) in TABLES + _TEXT for each in files):
        named += _subfolders(folder)
    mixed = any(each.is_dir() or _suffix(each) in TABLES for _, each in named)
    tables: dict[str, Table] = {}
    named.sort(key=lambda each: (natural(each[0]), each[1].name))
    own = set(list(dict(named))[share])
    for name, file in (each for each in named if each[0] in own):
        table = _read_if_table(file, request, mixed)
        if table is None:
            log.warning("%s is not a table, and is left out", quote(file.name))
            continue
        check_device_name(name)
        if name in tables:
            raise InputError(f"{tables[name].source} and {file} name the same device")
        tables[name] = table
    if not (tables or (mixed and share.step > 1)) and not share.start:
        raise InputError(
            f"{folder} has no tables: CSV, TSV, Excel, Parquet, JSON Lines, svmlight or .npz"
        )
    return tables


def _files(folder: Path) -> list[Path]:
    entries = (each for each in folder.iterdir() if not CLUTTER.fullmatch(each.name))
    return [each for each in entries if not each.is_dir() or _suffix(each) in PARQUET]


def _subfolders(folder: Path) -> Iterator[tuple[str, Path]]:
    """Each subfolder's device and its one table."""
    for each in folder.iterdir():
        if not each.is_dir() or each.name[0] in "._":
            continue
        if ("=" in each.name or _is_spark(each)) and parquet_parts(each):
            yield unquote(each.name.split("=", 1)[-1]), each
            continue
        files = sorted(_files(each))
        tables = [file for file in files if _suffix(file) in TABLES]
        tables = tables or [file for file in files if _suffix(file) in _TEXT]
        if len(tables) > 1:
            raise InputError(
                f"{each} has several tables, {listing([file.name for file in tables], 3)}: give "
                "that folder if each is a device, or keep one table to a subfolder"
            )
        if tables:
            yield each.name, tables[0]
        else:
            log.warning("%s has no table, and is left out", quote(each.name))


def _is_spark(folder: Path) -> bool:
    """Whether a folder's files are pieces of one table."""
    return any(folder.glob("part-[0-9][0-9][0-9][0-9][0-9]*.parquet"))


def _suffix(file: Path) -> str:
    return unpacked(file).suffix.lower() or file.suffix.lower()


def _read_if_table(file: Path, request: Request, mixed: bool) -> Table | None:
    suffix = PARQUET[0] if file.is_dir() else _suffix(file)
    if suffix not in TABLES + _PLAIN_TEXT:
        return None
    try:
        return read_device(file, request)
    except NoTargetError:
        if mixed and suffix in _PLAIN_TEXT:
            return None
        raise
