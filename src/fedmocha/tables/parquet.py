"""Parquet files, whose columns state their types."""

import os
from pathlib import Path
from typing import IO, Any

import numpy as np
from arro3.core import DataType
from arro3.io import read_parquet as open_parquet

from fedmocha.core.errors import InputError
from fedmocha.core.table import Table, Text
from fedmocha.core.words import tidy
from fedmocha.tables.builder import Builder, Cells, Words
from fedmocha.tables.layout import Request
from fedmocha.tables.streams import FREE_ARRAYS, check_growth, unreadable

_STDERR = 2


def _open(file: IO[bytes], path: Path) -> Any:
    """Read the footer. If that is damaged, arro3 panics, and Rust prints straight to stderr."""
    kept = os.dup(_STDERR)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        return open_parquet(file)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise InputError(f"{path} is damaged, cut short, or not a Parquet file") from error
    finally:
        os.dup2(kept, _STDERR)
        os.close(kept)


def read_parquet(path: Path, request: Request) -> tuple[Table, Text | None]:
    try:
        with path.open("rb") as file:
            batches = _open(file, path)
            names = batches.schema.names
            # pandas stores a frame's row numbers under such a name.
            header = ["" if name.startswith("__index_level_") else tidy(name) for name in names]
            builder = Builder(header, request, str(path))
            row, unpacked = 1, 0
            for batch in batches:
                unpacked += max(batch.nbytes, 8 * batch.num_rows * (len(builder.kinds) + 1))
                check_growth(path, unpacked, FREE_ARRAYS)
                columns = {i: _cells(batch.column(i), kind) for i, kind in builder.kinds.items()}
                builder.add(range(row, row + batch.num_rows), columns)
                row += batch.num_rows
    except (InputError, KeyboardInterrupt, SystemExit):
        raise
    # arro3 raises plain Exceptions, and panics that are not even that.
    except BaseException as error:
        raise unreadable(path, error) from error
    return builder.finish()


def _cells(column: Any, wanted: str) -> Cells:
    kind = column.type.value_type if DataType.is_dictionary(column.type) else column.type
    if DataType.is_numeric(kind) and wanted != "names":
        numbers = column.cast(DataType.float64())
        return np.array(numbers.to_pylist() if numbers.null_count else numbers.to_numpy(), float)
    return Words(cell or "" for cell in column.cast(DataType.string()).to_pylist())
