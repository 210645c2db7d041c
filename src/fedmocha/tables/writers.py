"""Tables as files that are read back as they were."""

import csv
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedmocha.core.errors import InputError
from fedmocha.data.table import Table, Text, column_names
from fedmocha.tables.archives import write_npz
from fedmocha.tables.fleet import CLUTTER
from fedmocha.tables.values import check_names, guard

_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)  # On Windows.
_LONGEST_STEM = 200  # Bytes; file systems allow 255 for the whole name.


def write_fleet(
    folder: Path, tables: Mapping[str, Table], form: str | None = None, label: str = "label"
) -> dict[str, Path]:
    """Write one file a device, as `csv`, `svm` or `npz`; by default the text format that fits."""
    sparse = any(table.sparse for table in tables.values())
    grouped = any(table.groups is not None for table in tables.values())
    form = form or (("npz" if grouped else "svm") if sparse else "csv")
    if form != "npz" and sparse != (form == "svm"):
        raise InputError(f"{'sparse' if sparse else 'dense'} rows cannot be written as {form}")
    if form == "svm" and grouped:
        raise InputError("svmlight cannot hold a group column: use `format=npz`")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use: give a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"{stem}.{form}" for name, stem in file_stems(tables).items()}
    for name, path in paths.items():
        if form == "csv":
            write_csv(path, tables[name], label)
        else:
            (write_npz if form == "npz" else write_svmlight)(path, tables[name])
    return paths


def file_stems(names: Iterable[str]) -> dict[str, str]:
    """Each device's name, changed as little as it takes to be one plain file on any system."""
    stems = {}
    for name in names:
        stem = re.sub(r'[<>:"/\\|?*]', "_", name).encode()[:_LONGEST_STEM].decode(errors="ignore")
        awkward = CLUTTER.fullmatch(stem) or _RESERVED.fullmatch(stem)
        stems[name] = f"_{stem}" if awkward else stem
    taken = set()
    # Names that needed no change get the first claim. Some file systems ignore letter case.
    for name in sorted(stems, key=lambda each: stems[each] != each):
        stem, copy = stems[name], 1
        while stems[name].casefold() in taken:
            copy += 1
            stems[name] = f"{stem}_{copy}"
        taken.add(stems[name].casefold())
    return stems


def write_csv(path: Path, table: Table, label: str = "label") -> None:
    names = column_names(table.names, table.numbers.shape[1])
    header = [*names, *table.text, *table.grouped_by, label]
    check_names(header, str(path))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(guard, header))
        for _, piece in table.blocks(None, len(header)):
            part = table.take(piece)
            columns = (*part.numbers.T, *part.text.values(), *part.grouped_by.values(), part.target)
            writer.writerows(zip(*map(_cells, columns), strict=True))


def write_svmlight(path: Path, table: Table) -> None:
    matrix = table.numbers
    with path.open("w", encoding="utf-8", newline="") as file:
        for row, label in enumerate(_cells(table.target)):
            if re.search(r"[\s:#]", label):
                raise InputError(f"svmlight cannot hold the label {label!r}: use `format=npz`")
            span = slice(matrix.indptr[row], matrix.indptr[row + 1])
            pairs = zip(matrix.indices[span].tolist(), matrix.data[span], strict=True)
            print(label, *(f"{index}:{value!s}" for index, value in pairs), file=file)


def _cells(column: Any) -> list[str]:
    if isinstance(column, Text):
        column = Text(tuple(map(guard, column.levels)), column.codes)
        return list(np.asarray(column).tolist())
    return ["" if cell == "nan" else cell.removesuffix(".0") for cell in map(str, column)]
