"""Columns that only count or tell the time, and so say where a row is and not what it is."""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.words import name_parts
from fedmocha.data.table import Table, column_names

_FEWEST_ROWS = 10
_WIDTH = 32  # Columns that are copied at a time.
_GLANCE = 32  # Rows that show most columns to be in no order.
_ROW = r"(row|line|record|sample|frame|obs|observation|entry|packet|seq|sequence|serial)"
_COUNTER = re.compile(
    rf"({_ROW} ?)?(id|idx|index|no|nr|num|number|counter)|{_ROW}|#|level 0|unnamed \d+|.* id"
)
_CLOCK = re.compile(
    r"t|ts|(.* )?(time|timestamp|datetime|date|clock|epoch|unix|elapsed|uptime|millis|micros"
    r"|nanos|ticks?|ms|secs?|seconds?|minutes?|hours?|day|week|month|year)( .*)?"
)
# From 1995 to 2050, in seconds since 1970 or in thousandths of them, again and again.
_EPOCHS = [(8e8 * 1000**power, 2.5e9 * 1000**power) for power in range(4)]


@lru_cache(maxsize=8)
def named_counters(names: tuple[str, ...] | None) -> dict[int, str]:
    """The columns whose names suggest a `counter` or a `clock`."""
    parts = enumerate(map(name_parts, names or ()))
    kinds = (("clock", _CLOCK), ("counter", _COUNTER))  # A name that fits both is a counter's.
    return {i: kind for i, part in parts for kind, rule in kinds if rule.fullmatch(part)}


def named_clocks(names: tuple[str, ...] | None) -> list[int]:
    return [i for i, kind in named_counters(names).items() if kind == "clock"]


def in_one_direction(values: Array, share: float = 0.9) -> Any:
    """Whether each column rises or falls, but for a few restarts."""
    up, down = (values[1:] > values[:-1]).sum(axis=0), (values[1:] < values[:-1]).sum(axis=0)
    return (up + down >= 2) & (np.maximum(up, down) >= share * (up + down))


def ordered_columns(table: Table) -> list[int]:
    """The numeric columns that go in one direction through many values."""
    if table.sparse or len(table) < _FEWEST_ROWS:
        return []
    steps = np.sign(np.diff(table.numbers[:_GLANCE], axis=0))
    steps[np.isnan(steps)] = 0
    likely = np.flatnonzero(abs(steps.sum(axis=0)) >= 0.7 * abs(steps).sum(axis=0))
    pieces = np.split(likely, range(_WIDTH, len(likely), _WIDTH)) if len(likely) else []
    return [i for each in pieces for i in each[in_one_direction(table.numbers[:, each])].tolist()]


def counting_columns(
    table: Table, ordered: list[int], classes: Indices | None, *, stream: bool
) -> dict[int, str]:
    """Each one's kind: `counter` or `clock`. `classes` has each row's, if the target has any.
    In a `stream`, what rises steadily is no signal, however the target follows it."""
    if table.sparse or len(table) < _FEWEST_ROWS:
        return {}
    named, found = named_counters(table.names), {}
    target = table.target if classes is None else classes
    for i in sorted({*ordered, *named}):
        known = ~np.isnan(table.numbers[:, i])
        values = table.numbers[known, i].astype(np.float64)
        name = column_names(table.names, table.numbers.shape[1])[i]
        if name in table.declared or len(values) < _FEWEST_ROWS:
            continue
        kind = _kind(values, named.get(i), i in ordered, target[known], classes is not None, stream)
        if kind:
            found[i] = kind
    return found


def _kind(
    values: Array, named: str | None, ordered: bool, target: Array, classes: bool, stream: bool
) -> str | None:
    low, high, distinct = values.min(), values.max(), len(np.unique(values))
    epoch = any(start <= low < high <= min(end, 1.6 * low) for start, end in _EPOCHS)
    if epoch and (named == "clock" or (ordered and high < 1.25 * low)):
        return "clock"
    if named == "counter" and distinct >= _FEWEST_ROWS and not (values % 1).any():
        return "counter"
    if not ordered:
        return None
    steps = abs(np.diff(values))
    step = np.median(steps)
    even = step > 0 and np.mean(abs(steps - step) <= 0.2 * step) >= 0.8
    if stream:
        return named or ("counter" if even else None)
    if not (named or even or (classes and distinct > len(values) / 2)):
        return None
    follows, in_spells = _response(values, target, classes)
    if named or even:
        return None if follows and not in_spells else named or "counter"
    # A threshold on a dose changes the label once. A clock sees it come and go.
    return "clock" if in_spells and np.count_nonzero(np.diff(target)) > 2 else None


def _response(values: Array, target: Array, classes: bool) -> tuple[bool, bool]:
    """Whether the target follows the column beyond chance, and whether what is left of it comes
    in spells. A dose leaves noise; a recording's bouts, or a file sorted by its target, do not."""
    if classes:
        commonest = np.argsort(-np.bincount(target.astype(np.intp)))[:8]
        target = (target[:, None] == commonest).astype(np.float64)
    target = (target - target.mean(axis=0)).reshape(len(values), -1)
    powers = np.vander((values - values.mean()) / values.std(), 4)
    rest = target - powers @ np.linalg.lstsq(powers, target, rcond=None)[0]
    total, left = np.vdot(target, target), np.vdot(rest, rest)
    if left <= 1e-12 * total:
        return bool(total > 0), False
    follows = (total - left) / 3 > 3 * left / (len(values) - 4)
    return bool(follows), bool(np.vdot(rest[1:], rest[:-1]) > 0.55 * left)
