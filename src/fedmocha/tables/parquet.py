"""Parquet files, whose columns state their types, and folders of them that are one table."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote
from uuid import UUID

import numpy as np
from arro3.core import DataType, struct_field
from arro3.io import read_parquet as open_parquet

from fedmocha.core.errors import InputError
from fedmocha.core.words import key, quote, tidy
from fedmocha.data.table import Table, Text
from fedmocha.preprocessing.kinds.moments import parse_duration
from fedmocha.tables.builder import Builder, Cells, Lists, Words
from fedmocha.tables.cells import floats_of
from fedmocha.tables.layout import Request
from fedmocha.tables.streams import FREE_ARRAYS, check_growth, unreadable

log = logging.getLogger(__name__)

_STDERR = 2
_BATCH_ROWS = 1024
_BATCH_BYTES = 2**25
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read_parquet(path: Path, parts: list[Path], request: Request) -> tuple[Table, Text | None]:
    """`parts` is the file itself, or the files in the folder."""
    builder, names, row = None, [], 1
    for part in parts:
        partition = _partition(part.relative_to(path))
        with _batches(part) as batches:
            leaves = list(_leaves(batches.schema, request))
            where = dict(leaves)
            own = [name for name, _ in leaves] + [name for name in partition if name not in where]
            if builder is None:
                names = own
                builder = Builder(_header(names, batches.schema, request, path), request, str(path))
            elif set(own) != set(names):
                raise InputError(f"{part} has other columns than {parts[0]}")
            unpacked = 0
            for batch in batches:
                count = batch.num_rows
                unpacked += max(batch.nbytes, 8 * count * (len(builder.kinds) + 1))
                check_growth(part, unpacked, FREE_ARRAYS)
                columns = {
                    i: _leaf(batch, where[names[i]], kind, f"{part}: column {quote(names[i])}")
                    if names[i] in where
                    else [partition[names[i]]] * count
                    for i, kind in builder.kinds.items()
                }
                builder.add(range(row, row + count), columns)
                row += count
    if builder is None:
        raise InputError(f"{path} is a folder, and not one of Parquet files")
    return builder.finish()


@contextmanager
def _batches(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            # A long cell may be stored once, and be copied into every row of a batch.
            widest = next((row.nbytes for row in _open(file, path, 1)), 0)
            yield _open(file, path, min(_BATCH_ROWS, 1 + _BATCH_BYTES // (1 + widest)))
    except (InputError, KeyboardInterrupt, MemoryError, SystemExit):
        raise
    # arro3 raises plain Exceptions, and panics that are not even that.
    except BaseException as error:
        raise unreadable(path, error) from error


def _open(file: IO[bytes], path: Path, rows: int) -> Any:
    """Read the footer. If that is damaged, arro3 panics, and Rust prints straight to stderr."""
    kept = os.dup(_STDERR)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        return open_parquet(file, batch_size=rows)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise InputError(f"{path} is damaged, cut short, or not a Parquet file") from error
    finally:
        os.dup2(kept, _STDERR)
        os.close(kept)


def _partition(part: Path) -> dict[str, str]:
    """The cells that folders such as `year=2020` give to every row below them."""
    pairs = (folder.split("=", 1) for folder in part.parent.parts if "=" in folder)
    return {unquote(name): "" if cell == _NO_PARTITION else unquote(cell) for name, cell in pairs}


def _header(names: list[str], schema: Any, request: Request, path: Path) -> list[str]:
    """A pandas frame's index is row names, unless it is asked for by name."""
    index = json.loads(schema.metadata.get(b"pandas", b"{}")).get("index_columns", [])
    header, known = [], request.known_names()
    for name in names:
        unwanted = (name in index or name.startswith("__index_level_")) and key(name) not in known
        if unwanted:
            log.info("%s: %s is the index, and is left out as row names", path, quote(name))
        header.append("" if unwanted else tidy(name))
    return header


def _leaves(
    fields: Iterable[Any], request: Request, prefix: str = ""
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each column's name and place. A struct's fields are columns, such as `acc.x`, unless it is
    named as a whole, as it is to be ignored."""
    for i, field in enumerate(fields):
        name = prefix + field.name
        if DataType.is_struct(field.type) and key(name) not in request.known_names():
            for leaf, place in _leaves(field.type.fields, request, f"{name}."):
                yield leaf, (i, *place)
        else:
            yield name, (i,)


def _leaf(batch: Any, place: tuple[int, ...], wanted: str, source: str) -> Any:
    column, absent = batch.column(place[0]), set()
    for i in place[1:]:
        if column.null_count:
            absent |= {row for row in range(len(column)) if not column[row].is_valid}
        column = struct_field(column, i)
    try:
        cells: Any = _cells(column, wanted)
    except Exception as error:  # arro3 raises nothing narrower.
        raise InputError(
            f"{source} cannot be read ({error}): leave it out with `ignore=`"
        ) from error
    for row in absent:
        cells[row] = np.nan if isinstance(cells, np.ndarray) else [] if type(cells) is Lists else ""
    return cells


def _written(value: Any) -> str:
    """A UUID, a map or a list of words, as the text that JSON Lines would give."""
    if not isinstance(value, bytes):
        return "" if value is None else json.dumps(value, default=str)
    return str(UUID(bytes=value)) if len(value) == 16 else value.hex()


def _cells(column: Any, wanted: str) -> Cells:
    kind = column.type.value_type if DataType.is_dictionary(column.type) else column.type
    if DataType.is_numeric(kind) and wanted != "names":
        return floats_of(column.cast(DataType.float64()))
    if DataType.is_duration(kind):
        ticks = column.cast(DataType.duration("us")).cast(DataType.int64())
        return np.asarray(np.array(ticks.to_pylist(), float) / 1e6)
    listed = (
        DataType.is_list(kind) or DataType.is_large_list(kind) or DataType.is_fixed_size_list(kind)
    )
    if listed and DataType.is_numeric(kind.value_type) and wanted not in ("names", "words"):
        lists = Lists(cell and np.array(cell, float) for cell in column.to_pylist())
        lists.fixed = DataType.is_fixed_size_list(kind)
        return lists
    if DataType.is_nested(kind) or DataType.is_fixed_size_binary(kind):
        return Words(map(_written, column.to_pylist()))
    if DataType.is_timestamp(kind) and kind.tz in ("UTC", "Etc/UTC"):
        column = column.cast(DataType.timestamp(kind.time_unit, tz="+00:00"))
    cells = [cell or "" for cell in column.cast(DataType.string()).to_pylist()]
    durations = all(parse_duration(cell) is not None for cell in cells if cell)
    return cells if durations else Words(cells)
