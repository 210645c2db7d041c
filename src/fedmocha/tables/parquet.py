"""Parquet files, whose columns state their types."""

from pathlib import Path
from typing import Any

import numpy as np
from arro3.core import DataType
from arro3.io import read_parquet as open_parquet

from fedmocha.core.errors import InputError
from fedmocha.core.table import Table, Text
from fedmocha.core.words import tidy
from fedmocha.tables.builder import Builder, Cells
from fedmocha.tables.cells import unreadable
from fedmocha.tables.layout import Request

_ENDING = b"PAR1"


def read_parquet(path: Path, request: Request) -> tuple[Table, Text | None]:
    try:
        with path.open("rb") as file:
            # arro3 prints a Rust panic for a file that is cut short, or is something else.
            file.seek(max(0, path.stat().st_size - len(_ENDING)))
            if file.read() != _ENDING:
                raise InputError(f"{path} is cut short, or is not a Parquet file")
            batches = open_parquet(file)
            names = batches.schema.names
            # pandas stores a frame's row numbers under such a name.
            header = ["" if name.startswith("__index_level_") else tidy(name) for name in names]
            builder = Builder(header, request, str(path))
            row = 1
            for batch in batches:
                columns = {
                    i: _cells(batch.column(i), exact=i == builder.device_position)
                    for i in builder.positions
                }
                builder.add(range(row, row + batch.num_rows), columns)
                row += batch.num_rows
    except (InputError, KeyboardInterrupt, SystemExit):
        raise
    except (
        BaseException
    ) as error:  # arro3 raises plain Exceptions, and panics that are not even that.
        raise unreadable(path, error) from error
    return builder.finish()


def _cells(column: Any, *, exact: bool) -> Cells:
    if DataType.is_numeric(column.type) and not exact:
        numbers = column.cast(DataType.float64())
        return np.array(numbers.to_pylist() if numbers.null_count else numbers.to_numpy(), float)
    return [cell or "" for cell in column.cast(DataType.string()).to_pylist()]
