"""Vectors, such as an encoder's output: each element is a numeric column, `name[0]` and so on."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.errors import InputError
from fedmocha.core.words import quote
from fedmocha.data.table import Table, Text, column_names

_ELEMENT = re.compile(r"(.+)\[([0-9]{1,7})\]")
_WRITTEN = re.compile(r"\[[-+0-9.eE, ]+\]")


def element_of(name: str) -> tuple[str, int] | None:
    """The vector that a column is an element of, and its index."""
    found = _ELEMENT.fullmatch(name) if name.endswith("]") else None
    return (found[1], int(found[2])) if found else None


def stacked(name: str, cells: Sequence[Any]) -> Array:
    """Rows × elements. None is an empty cell."""
    try:
        lengths = sorted({len(cell) for cell in cells if cell is not None} - {0})
        if len(lengths) > 1:
            raise ValueError(f"it has both {lengths[0]} and {lengths[-1]} elements")
        empty = np.full(max(lengths, default=0), np.nan)
        rows = [empty if cell is None or not len(cell) else cell for cell in cells]
        return np.array(rows, np.float64).reshape(len(cells), len(empty))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{quote(name)} must hold lists of numbers of one length, or be left out with "
            f"`ignore=`: {error}"
        ) from error


def written_vectors(name: str, column: Text, *, declared: bool) -> Array | None:
    """Of cells such as `[0.5, 1.5]`. Undeclared, whole numbers may be a form's ticked boxes."""
    levels = column.levels
    written = bool(levels) and all(map(_WRITTEN.fullmatch, levels))
    if not declared and not (written and any("." in level for level in levels)):
        return None
    cells = [level.strip("[]").replace(",", " ").split() for level in levels]
    if not declared and len(set(map(len, cells))) > 1:
        return None
    return stacked(name, [*cells, None])[column.codes]


def with_vectors(table: Table, vectors: Mapping[str, Array]) -> Table:
    if not vectors:
        return table
    elements = (f"{name}[{i}]" for name, each in vectors.items() for i in range(each.shape[1]))
    return replace(
        table,
        numbers=np.hstack([table.numbers, *vectors.values()]),
        names=(*column_names(table.names, table.numbers.shape[1]), *elements),
        text={name: column for name, column in table.text.items() if name not in vectors},
    )
