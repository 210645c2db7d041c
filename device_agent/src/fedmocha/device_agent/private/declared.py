"""A private device's columns, which come from what its user has declared and not from its rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedmocha.core.columns import without
from fedmocha.core.kinds.time import CYCLES
from fedmocha.core.marks import Marks, marks_of, mixed
from fedmocha.core.outline import Category, Summary, TimeColumn
from fedmocha.core.privacy import MOST_FEATURES
from fedmocha.core.summary import rest_of
from fedmocha.core.table import Declaration, Table, column_names
from fedmocha.core.windows import clock_windows, feature_ranges
from fedmocha.core.words import is_number, key, listing, tidy

DRAFT = "`fedmocha inspect FILE --epsilon 1` writes a draft to check"


class Protected(NamedTuple):
    """What the guarantee protects: rows, or windows."""

    rows: Table
    marks: Marks


def _kinds(table: Table) -> tuple[dict[str, tuple[float, float]], list[Category], list[str]]:
    """The numbers' ranges, the categories, and the clocks."""
    if table.sparse:
        raise table.error("`epsilon=` needs dense rows: a sparse file's width depends on its rows")
    names = [*column_names(table.names, table.numbers.shape[1]), *table.text]
    said = {name: table.declared.get(name, Declaration()) for name in names}
    ranges = {name: each.range for name, each in said.items() if each.range}
    categories = [Category(name, each.values) for name, each in said.items() if each.values]
    clocks = [name for name, each in said.items() if each.kind == "time"]
    if rest := without(names, [*ranges, *clocks, *(each.name for each in categories)]):
        raise table.error(
            f"`epsilon=` may not learn from the rows what {listing(rest)} can hold: in `columns=`, "
            f'give each a `range` or its `values`, or `kind = "ignore"`; {DRAFT}'
        )
    return ranges, categories, clocks


def outline(table: Table, window: str, positive: str | None) -> Summary:
    """Each range stands as a mean and a spread, and each class as one row."""
    (ranges, categories, clocks), target = _kinds(table), table.declared_target
    classes = target.values
    if positive is not None:
        positive = key(positive) if is_number(positive) else tidy(positive)
        classes = (rest_of(positive), positive)
    elif not (classes or target.range):
        raise table.error(
            "`epsilon=` may not learn from the rows what the target can hold: in `columns=`, give "
            f"its classes as `values`, or a quantity's `range`; {DRAFT}"
        )
    if window:
        if len(clocks) != 1 or categories:
            raise table.error(
                "private windows are cut by the clock, from numbers alone: in `columns=`, give one "
                'column `kind = "time"`, and ignore any categories'
            )
        ranges = feature_ranges(ranges)
    features = len(ranges) + sum(len(each.values) for each in categories)
    if not 0 < features <= MOST_FEATURES:
        raise table.error(f"`epsilon=` takes 1 to {MOST_FEATURES:,} features, not {features:,}")
    low, high = np.array(list(ranges.values())).reshape(-1, 2).T
    quantity = None if classes else target.range
    return Summary(
        rows=len(classes) or 1,
        names=tuple(ranges) if table.names is not None or window else (),
        sparse=False,
        means=((low + high) / 2).astype(np.float32),
        spreads=((high - low) / 2).astype(np.float32),
        empty_cells=(),
        text=tuple(categories),
        classes=classes,
        class_counts=(1,) * len(classes),
        positive=positive,
        target_mean=(quantity[0] + quantity[1]) / 2 if quantity else None,
        target_spread=(quantity[1] - quantity[0]) / 2 if quantity else None,
        classes_declared=bool(classes),
        times=tuple(TimeColumn(name, (0,) * len(CYCLES), 0.0, 0.0) for name in clocks if window),
        window=window,
    )


def protected_in(table: Table, window: str, *, classes: bool) -> Protected:
    """With every number brought within its range. None depends on another."""
    table = table.whole(None) if table.whole else table
    ranges, _, clocks = _kinds(table)
    names = column_names(table.names, table.numbers.shape[1])
    low, high = np.array([ranges.get(name, (-np.inf, np.inf)) for name in names]).reshape(-1, 2).T
    bounded = replace(table, numbers=np.clip(table.numbers, low, high))
    if not classes and (limits := table.declared_target.range):
        bounded = replace(bounded, target=np.clip(table.target, *limits))
    if not window:
        return Protected(bounded, marks_of(table))
    windows, slots = clock_windows(bounded, window, list(ranges), clocks[0], classes=classes)
    return Protected(windows, mixed(slots))
