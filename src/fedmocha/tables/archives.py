"""NumPy's .npz and MATLAB's .mat: named arrays."""

import json
import math
import struct
import zlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from fedmocha.core.columns import without
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_FEATURES
from fedmocha.core.words import key, listing, quote
from fedmocha.data.table import Declaration, Table, Text, column_names
from fedmocha.tables.arrays import assemble, column_of, target_name
from fedmocha.tables.layout import Request
from fedmocha.tables.shaping import shape
from fedmocha.tables.streams import FREE_ARRAYS, check_growth, unreadable
from fedmocha.tables.values import as_text, is_blank

_VERSION = 2  # Adds the arrays under `table/` and `group/`. A table with none is written as 1.
_MAT_COMPRESSED = 15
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
    # What `write_npz` wrote has been read once, and is not interpreted again.
    own = "table_version" in arrays
    if own and y is not None and y.dtype.kind == "U":
        y = _text(y, own)
    text = {name[5:]: _text(each, own) for name, each in arrays.items() if name.startswith("text/")}
    label = target_name(request.columns, [request.target], [*(names or ()), *text])
    request = replace(request, label=label)
    table = _restored(assemble(X, y, source, names, text, request), arrays)
    table = shape(_named(table, request), request)
    request.seen.add(key(label))
    if owners is not None:
        owners = column_of(owners, device, len(table), source, names=True)
    return table, owners


def write_npz(path: Path, table: Table) -> None:
    """One device's table, as a file that is read back exactly, quickly and with no options."""
    numbers = table.numbers
    arrays: dict[str, Any] = {"y": table.target}
    if table.sparse:
        arrays |= {f"X_{part}": getattr(numbers, part) for part in (*_SPARSE_PARTS, "shape")}
    else:
        arrays["X"] = numbers
    if table.names is not None:
        arrays["features"] = np.array(table.names, np.str_)
    arrays |= {f"text/{name}": column for name, column in table.text.items()}
    more: dict[str, Any] = {f"group/{name}": each for name, each in table.grouped_by.items()}
    if table.groups is not None:
        more["table/groups"] = table.groups
    if table.declared or table.declared_target != Declaration():
        said = [table.declared_target, dict(table.declared)]
        more["table/declared"] = json.dumps(said, default=asdict).encode()
    if table.places is not None:
        more["table/places"] = table.places
    if table.unlabelled:
        more["table/unlabelled"] = table.unlabelled
    arrays |= more | {"table_version": _VERSION if more else 1}
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **{k: np.asarray(v) for k, v in arrays.items()})


def _text(cells: Any, exact: bool) -> Text:
    words = list(map(str, cells.ravel()))
    return as_text(words, str, str, is_blank) if exact else as_text(words)


def _restored(table: Table, arrays: Mapping[str, Any]) -> Table:
    """With all that `write_npz` keeps besides the cells."""

    def declaration(said: dict[str, Any]) -> Declaration:
        of_times = {key: said[key] for key in ("day_first", "format", "calendar") if key in said}
        values, missing, limits = tuple(said["values"]), tuple(said["missing"]), said.get("range")
        return Declaration(
            said["kind"], values, missing, range=limits and tuple(limits), **of_times
        )

    by = {name[6:]: _text(each, True) for name, each in arrays.items() if name.startswith("group/")}
    groups, places = arrays.get("table/groups"), arrays.get("table/places")
    try:
        for each in (groups, places, *(column.codes for column in by.values())):
            if each is not None and (each.shape != (len(table),) or each.dtype.kind != "i"):
                raise ValueError("groups need a whole number for each row")
        if "table/declared" in arrays:
            target, features = json.loads(arrays["table/declared"].item())
            declared = {name: declaration(said) for name, said in features.items()}
            table = replace(table, declared=declared, declared_target=declaration(target))
        unlabelled = int(arrays.get("table/unlabelled", 0))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{table.source} is damaged: {error}") from error
    return replace(table, groups=groups, grouped_by=by, unlabelled=unlabelled, places=places)


def _named(table: Table, request: Request) -> Table:
    """Give columns that have no names those of the model."""
    width, schema = table.numbers.shape[1], request.schema
    if table.names is not None or not (schema and schema.names) or schema.window:
        return table
    if width <= MAX_FEATURES and not without(request.numbers, names := column_names(None, width)):
        return replace(table, names=names)
    # Otherwise they can only go by their order.
    fits = len(request.numbers) == width and not request.ignore
    return replace(table, names=request.numbers) if fits else table


def _load_npz(path: Path) -> Mapping[str, Any]:
    try:
        check_growth(path, _npz_size(path), FREE_ARRAYS)
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {name: np.asarray(value) for name, value in archive.items()}
        if "X_data" in arrays:
            from scipy.sparse import csr_array

            parts = tuple(arrays[f"X_{part}"] for part in _SPARSE_PARTS)
            matrix = arrays["X"] = csr_array(parts, tuple(arrays["X_shape"]))
            matrix.check_format()
    except InputError:
        raise
    except (OSError, BadZipFile, EOFError, KeyError, TypeError, ValueError, zlib.error) as error:
        if "allow_pickle" in str(error):
            advice = "save its text with .astype(str) and its numbers with .astype(float)"
            raise InputError(f"{path} holds Python objects, which are unsafe: {advice}") from error
        raise unreadable(path, error) from error
    if not any(np.array_equal(arrays.get("table_version", 1), each) for each in (1, _VERSION)):
        raise InputError(f"{path} was written by a newer fedmocha: upgrade this one")
    return arrays


def _npz_size(path: Path) -> int:
    """The memory that its arrays would take as floats, by their headers, which NumPy trusts."""
    size = 0
    with ZipFile(path) as archive:
        for part in archive.infolist():
            claimed = 0
            if part.filename.endswith(".npy"):
                with archive.open(part) as file:
                    old = npy.read_magic(file) == (1, 0)
                    read = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
                    extent, _, dtype = read(file)
                if not dtype.hasobject and math.prod(extent) * dtype.itemsize > part.file_size:
                    raise ValueError(f"{quote(part.filename)} is too short for its shape, {extent}")
                claimed = math.prod(each or 1 for each in extent) * 8
            size += max(claimed, part.file_size)
    return size


def _mat_size(file: IO[bytes]) -> int:
    """The memory that its variables would take, by their headers."""
    from scipy.io import whosmat

    shapes = whosmat(file)
    cells = sum(sum(each) if kind == "sparse" else math.prod(each) for _, each, kind in shapes)
    file.seek(126)
    order, stored = {b"IM": "<", b"MI": ">"}.get(file.read(2)), 0
    # The shape of a cell array says nothing of what its cells hold.
    while order and len(tag := file.read(8)) == 8:
        kind, length = struct.unpack(f"{order}II", tag)
        end = file.tell() + length
        if kind == _MAT_COMPRESSED:
            inner_tag = zlib.decompressobj().decompress(file.read(999), 8)
            _, length = struct.unpack(f"{order}II", inner_tag)
        stored += length
        file.seek(end)
    return max(8 * cells, stored)


def _load_mat(path: Path) -> Mapping[str, Any]:
    from scipy.io import loadmat

    try:
        with path.open("rb") as file:
            check_growth(path, _mat_size(file), FREE_ARRAYS)
            arrays = loadmat(file)
    except InputError:
        raise
    except NotImplementedError as error:
        raise InputError(f"{path} is in MATLAB's -v7.3 format: save it with -v7") from error
    except Exception as error:  # SciPy raises half a dozen kinds for a damaged file.
        raise unreadable(path, error) from error
    return {name: _strings(value) for name, value in arrays.items() if not name.startswith("__")}


def _strings(value: Any) -> Any:
    """MATLAB keeps words in cells of their own, or in rows padded with spaces."""
    if value.dtype.kind == "U":
        return np.char.rstrip(value)
    if value.dtype != object or not all(isinstance(each, np.ndarray) for each in value.flat):
        return value
    if all(each.size == 0 or (each.dtype.kind == "U" and each.size == 1) for each in value.flat):
        return np.array(["".join(each.flat) for each in value.flat], np.str_).reshape(value.shape)
    for i, each in enumerate(value.flat):
        value.flat[i] = _strings(each)
    return value


def _join_cells(X: Any, Y: Any, source: str) -> tuple[Any, Any, Any]:
    """MATLAB cell arrays with one cell a device, which is named by its number, from 1."""
    from scipy import sparse

    if X.size == 0 or (Y is not None and (Y.dtype != object or Y.size != X.size)):
        raise InputError(f"{source}: X and Y must be cell arrays with one cell a device each")
    tables = [
        assemble(x, None if Y is None else Y.flat[i], f"{source}, cell {i + 1}")
        for i, x in enumerate(X.flat)
    ]
    for table in tables:
        if table.numbers.shape[1] != (width := tables[0].numbers.shape[1]):
            raise table.error(f"X has {table.numbers.shape[1]} columns, and cell 1 has {width}")
    stack = sparse.vstack if any(table.sparse for table in tables) else np.vstack
    y = None if Y is None else np.concatenate([table.target for table in tables])
    owners = np.repeat(np.arange(len(tables)) + 1, list(map(len, tables)))
    return stack([table.numbers for table in tables]), y, owners
