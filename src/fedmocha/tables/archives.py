"""NumPy's .npz and MATLAB's .mat: named arrays."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from fedmocha.core.errors import InputError
from fedmocha.core.table import Table, column_names
from fedmocha.core.words import listing
from fedmocha.tables.arrays import check_table, column_of, table_of
from fedmocha.tables.cells import unreadable
from fedmocha.tables.layout import Request
from fedmocha.tables.values import as_text

_VERSION = 1
_SPARSE_PARTS = ("data", "indices", "indptr")


def read_archive(path: Path, request: Request) -> tuple[Table, Any]:
    """All the rows and, where the file says, whose each is."""
    source = str(path)
    arrays = _load_mat(path) if path.suffix.lower() == ".mat" else _load_npz(path)
    found = {name.casefold(): value for name, value in arrays.items()}
    target = (request.label or "y").casefold()
    target = "y" if target == "label" and target not in found else target
    device = (request.device_column or "task").casefold()
    wanted = ["x", *[target] * request.need_target, *[device] * bool(request.device_column)]
    if missing := [name for name in wanted if name not in found]:
        raise InputError(f"{path} has no array {listing(missing)}: it has {listing(list(arrays))}")
    X, y, owners = found["x"], found[target] if request.need_target else None, found.get(device)
    if X.dtype == object:
        X, y, owners = _join_cells(X, y, source)
    names = list(map(str, found["features"].ravel())) if "features" in found else None
    words = {name[5:]: cells for name, cells in arrays.items() if name.startswith("text/")}
    text = {name: as_text(list(map(str, cells.ravel()))) for name, cells in words.items()}
    table = _select(table_of(X, y, source, names, text), request)
    return table, None if owners is None else column_of(
        owners, device, len(table), source, names=True
    )


def write_npz(path: Path, table: Table) -> None:
    """One device's table, as a file that is read back exactly, quickly and with no options."""
    numbers = table.numbers
    arrays: dict[str, Any] = {"table_version": _VERSION, "y": table.target}
    if table.sparse:
        arrays |= {f"X_{part}": getattr(numbers, part) for part in (*_SPARSE_PARTS, "shape")}
    else:
        arrays["X"] = numbers
    if table.names is not None:
        arrays["features"] = np.array(table.names, np.str_)
    arrays |= {f"text/{name}": column for name, column in table.text.items()}
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **{k: np.asarray(v) for k, v in arrays.items()})


def _select(table: Table, request: Request) -> Table:
    width = table.numbers.shape[1]
    if request.ignore:
        names = column_names(table.names, width)
        kept = set(request.kept([*names, *table.text]))
        numeric = [i for i, name in enumerate(names) if name in kept]
        text = {name: column for name, column in table.text.items() if name in kept}
        names = tuple(names[i] for i in numeric)
        table = Table(table.numbers[:, numeric], names, table.target, text, table.source)
        check_table(table)
    elif table.names is None and request.schema and len(request.schema.names) == width:
        # Columns without names can only go by their order.
        table = replace(table, names=request.schema.names)
    return table


def _load_npz(path: Path) -> Mapping[str, Any]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {name: np.asarray(value) for name, value in archive.items()}
        if "X_data" in arrays:
            from scipy.sparse import csr_array

            parts = tuple(arrays[f"X_{part}"] for part in _SPARSE_PARTS)
            matrix = arrays["X"] = csr_array(parts, tuple(arrays["X_shape"]))
            matrix.check_format()
    except (OSError, BadZipFile, EOFError, KeyError, ValueError, zlib.error) as error:
        if "allow_pickle" in str(error):
            advice = "save its text with .astype(str) and its numbers with .astype(float)"
            raise InputError(f"{path} holds Python objects, which are unsafe: {advice}") from error
        raise unreadable(path, error) from error
    if not np.array_equal(arrays.get("table_version", _VERSION), _VERSION):
        raise InputError(f"{path} was written by a newer fedmocha: upgrade this one")
    return arrays


def _load_mat(path: Path) -> Mapping[str, Any]:
    from scipy.io import loadmat

    try:
        with path.open("rb") as file:
            arrays = loadmat(file)
    except NotImplementedError as error:
        raise InputError(f"{path} is in MATLAB's -v7.3 format: save it with -v7") from error
    except Exception as error:  # SciPy raises half a dozen kinds for a damaged file.
        raise unreadable(path, error) from error
    return {name: value for name, value in arrays.items() if not name.startswith("__")}


def _join_cells(X: Any, Y: Any, source: str) -> tuple[Any, Any, Any]:
    """MATLAB cell arrays with one cell a device, which is named by its number, from 1."""
    from scipy import sparse

    if X.size == 0 or (Y is not None and (Y.dtype != object or Y.size != X.size)):
        raise InputError(f"{source}: X and Y must be cell arrays with one cell a device each")
    tables = [
        table_of(x, None if Y is None else Y.flat[i], f"{source}, cell {i + 1}")
        for i, x in enumerate(X.flat)
    ]
    for table in tables:
        if table.numbers.shape[1] != (width := tables[0].numbers.shape[1]):
            raise table.error(f"X has {table.numbers.shape[1]} columns, and cell 1 has {width}")
    stack = sparse.vstack if any(table.sparse for table in tables) else np.vstack
    y = None if Y is None else np.concatenate([table.target for table in tables])
    owners = np.repeat(np.arange(len(tables)) + 1, list(map(len, tables)))
    return stack([table.numbers for table in tables]), y, owners
