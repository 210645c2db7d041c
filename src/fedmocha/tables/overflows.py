"""Cells past the limit on a number, such as a sensor's 3.4e38 or `inf`.

They are brought to just past the limit, where sums of their squares are finite and they can still
be told from the others. They are let in only where they will be emptied as wild.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedmocha.core.limits import MAX_MAGNITUDE
from fedmocha.core.words import quote
from fedmocha.data.table import Table, Text, column_names
from fedmocha.models.row_checks import too_large
from fedmocha.preprocessing.cleaning import clean, names_people, with_targets
from fedmocha.preprocessing.kinds.time import time_columns

_JUST_PAST = 1.001 * MAX_MAGNITUDE
_PAST = f"is past the limit of ±{MAX_MAGNITUDE:g}"


def has_overflows(table: Table) -> bool:
    return _in_features(table) or _in_target(table)


def with_overflows_bounded(
    table: Table, target: str, rows: Sequence[int] | None, *, for_model: bool
) -> Table:
    """`rows` are the rows' numbers in their file. The features of rows `for_model` are left for
    the model to judge, by its ranges."""
    if not has_overflows(table):
        return table
    bounded = _bounded(table)
    if (name := _not_wild(bounded, target, features=not for_model)) is None:
        return bounded
    cells: Any = table.target if name == target and _in_target(table) else table.column(name)
    at = int((abs(cells) > MAX_MAGNITUDE).argmax())
    raise table.error(
        f"row {at + 1 if rows is None else rows[at]}, column {quote(name)}: {cells[at]:g} {_PAST}"
    )


def check_overflows(table: Table, target: str = "label") -> Table:
    """Check again rows that have been joined or split since they were read."""
    if has_overflows(table) and (name := _not_wild(table, target, features=True)) is not None:
        raise table.error(
            f"a cell of {quote(name)} {_PAST}, with too few sound ones for it to count as wild"
        )
    return table


def _in_features(table: Table) -> bool:
    return too_large(table.numbers.data if table.sparse else table.numbers)


def _in_target(table: Table) -> bool:
    return isinstance(table.target, np.ndarray) and too_large(table.target)


def _bounded(table: Table) -> Table:
    numbers, target = table.numbers.copy(), table.target
    cells = numbers.data if table.sparse else numbers
    past = abs(cells) > MAX_MAGNITUDE
    cells[past] = np.copysign(_JUST_PAST, cells[past])
    if _in_target(table):
        target = np.where(abs(target) > MAX_MAGNITUDE, np.copysign(_JUST_PAST, target), target)
    return replace(table, numbers=numbers, target=target)


def _not_wild(table: Table, target: str, *, features: bool) -> str | None:
    """A column in which such a cell would outlast a device's cleaning of these rows."""
    if table.target is not None:
        labels = table.target
        filled = labels.codes >= 0 if isinstance(labels, Text) else ~np.isnan(labels)
        table = with_targets(table.take(np.flatnonzero(filled)))
        if _in_target(table):
            return target
    if not (features and _in_features(table)):
        return None
    names = column_names(table.names, table.numbers.shape[1])
    # At the limit, a cell could be taken for a time in microseconds, and people's numbers for one.
    for name in (*time_columns(table), *filter(names_people, names)):
        if name in names and too_large(table.column(name)):
            return name
    if table.target is None:  # An estimator reads its features first.
        table = replace(table, target=np.zeros(len(table)))
    classes = table.target.codes if isinstance(table.target, Text) else None
    columns = (abs(clean(table, classes).table.numbers) > MAX_MAGNITUDE).nonzero()[1]
    return names[columns[0]] if len(columns) else None
