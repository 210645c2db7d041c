"""The rule for wild cells, applied to a table's numeric columns and its target."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fedmocha.core.arrays import Floats, Indices
from fedmocha.core.limits import MAX_NUMBERED_CLASSES
from fedmocha.data.table import Table, column_names
from fedmocha.preprocessing.ranges import declared_range
from fedmocha.preprocessing.wild import NO_ROWS, Witness, suspects, wild_rows
from fedmocha.preprocessing.witnesses import bear_out

_FEWEST_AMOUNTS = 5  # Whole numbers with fewer distinct values than this are taken for classes.
_MOST_SET_ASIDE = 0.2
_PLAIN_CORRELATION, _OFF_THE_LINE = 0.5, 3.0


def wild_in_columns(
    table: Table, classes: Indices | None, spared: Collection[int]
) -> dict[int, Indices]:
    """By each numeric column's position, the rows of its wild cells."""
    if table.is_derived or not ((doubtful := suspects(table.numbers)) or table.declared):
        return {}
    names = column_names(table.names, table.numbers.shape[1])
    ranges = {name: declared_range(said) for name, said in table.declared.items()}
    declared = [i for i, name in enumerate(names) if ranges.get(name)]
    numeric = isinstance(table.target, np.ndarray)
    amounts = table.target[:, None] if numeric else np.empty((len(table), 0))
    witness = partial(bear_out, amounts, [] if classes is None else [classes])
    by_column = table.numbers.tocsc() if table.sparse else table.numbers
    found = {}
    for i in sorted({*doubtful, *declared} - set(spared)):
        if table.sparse and (limits := ranges.get(names[i])):
            stored = slice(by_column.indptr[i], by_column.indptr[i + 1])
            found[i] = by_column.indices[stored][outside(by_column.data[stored], limits)]
        elif limits := ranges.get(names[i]):
            found[i] = outside(by_column[:, i], limits)
        else:
            cells = by_column[:, [i]].toarray().ravel() if table.sparse else by_column[:, i]
            on_the_line = partial(_on_the_line, cells, table.target, witness)
            own_witness = on_the_line if classes is None else witness
            found[i] = wild_rows(cells, own_witness, leniency=table.leniency)
    return {i: rows for i, rows in found.items() if len(rows)}


def _on_the_line(column: Floats, target: Any, witness: Witness, rows: Indices, far: Floats) -> bool:
    """Where the target plainly follows the column, it bears out only far cells that it follows
    too. A failed logger writes far cells in both, of any size."""
    known = ~np.isnan(column)
    known[rows] = False
    if isinstance(target, np.ndarray) and known.sum() > 2:
        x, y = column[known] - column[known].mean(), target[known] - target[known].mean()
        if (x @ y) ** 2 > _PLAIN_CORRELATION**2 * (x @ x) * (y @ y):
            expected = (x @ y) / (x @ x) * (far - column[known].mean())
            ratio = np.median((target[rows] - target[known].mean()) / expected)
            if not 1 / _OFF_THE_LINE < ratio < _OFF_THE_LINE:
                return False
    return witness(rows, far)


def wild_in_target(table: Table, asked: str) -> Indices:
    """`asked` is `classes`, `numbers` or `auto`. No class is wild, whatever its number."""
    target, said = table.target, table.declared_target
    if asked == "classes" or said.kind == "category" or table.is_derived:
        return NO_ROWS
    if limits := declared_range(said):
        return outside(target, limits)
    if not suspects(target[:, None]):
        return NO_ROWS
    distinct = np.unique(target)
    if asked == "auto" and len(distinct) <= MAX_NUMBERED_CLASSES and not (distinct % 1).any():
        rows = wild_rows(target)
        if len(np.unique(np.delete(target, rows))) < _FEWEST_AMOUNTS:
            # These may be classes, so only what nothing could bear out is wild.
            return wild_rows(target, lambda *_: True)
    labels = [column.codes for column in table.text.values()]

    def witness(rows: Indices, far: Floats) -> bool:
        # One or two glitches may well fall on rows of some rare category.
        return bear_out(table.numbers, labels if len(rows) > 2 else [], rows, far)

    return wild_rows(target, witness, leniency=table.leniency)


def with_cells_emptied(table: Table, cells: Mapping[int, Indices]) -> Table:
    """`cells` are rows, by the position of their numeric column."""
    if not cells:
        return table
    numbers = table.numbers.copy()
    rows = np.concatenate(list(cells.values()))
    columns = np.repeat(list(cells), [len(each) for each in cells.values()])
    numbers[rows, columns] = np.nan
    return replace(table, numbers=numbers)


def rows_to_set_aside(spoiled: Iterable[Indices], count: int) -> Indices:
    """The rows with a wild cell; or none, if they are too many of the `count` to do without."""
    rows = np.unique(np.concatenate([NO_ROWS, *spoiled]))
    return rows if len(rows) <= _MOST_SET_ASIDE * count else NO_ROWS


def outside(cells: Floats, limits: tuple[float, float]) -> Indices:
    low, high = np.array(limits, cells.dtype)
    return np.flatnonzero((cells < low) | (cells > high))
