"""Signs that a table is not what its user takes it for. Each is worth a word, and not a guess."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices, Mask
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.words import key, name_parts
from fedmocha.data.table import Table, Text, column_names
from fedmocha.preprocessing.batches import TableBatch
from fedmocha.preprocessing.reach import sample_of
from fedmocha.protocol.outline import Hint

_FEWEST_ROWS = 20
_SAMPLE_ROWS = 512
_LEAKING = 0.9999  # The share of the target's variance that one column explains.
_NEARLY_ALL = 0.9
_READING = re.compile(r"(.* )?(value|state|reading|measurement)")
_SENSOR = re.compile(r"(sensor|entity|variable|metric|parameter|measure|channel|tag|field)( .*)?")
_SEPARATORS = re.compile(r"[;,|+]")


def hints_of(
    batch: TableBatch, classes: Mask, times: Array | None, unused: Sequence[Collection[int]]
) -> list[tuple[Hint, ...]]:
    """For each table. `classes` is whether its target has any, and its `unused` numeric columns are
    counters and clocks. `times` are when each row was recorded, for a table that is alone."""
    first = batch.first
    hints: list[tuple[Hint, ...]] = [()] * len(batch)
    if len(first) < _FEWEST_ROWS or first.sparse or first.is_derived:
        return hints
    rows = slice(None) if len(first) <= _SAMPLE_ROWS else sample_of(len(first), _SAMPLE_ROWS)
    numbers, targets = batch.by_table(batch.wide.numbers[rows]), batch.targets[:, rows]
    likely = np.empty((len(batch), numbers.shape[2]), bool)
    for own, screen in ((classes, _steady_in_each_class), (~classes, _near_a_line)):
        if own.any():
            likely[own] = screen(numbers[own], targets[own])
    with_text = np.array([bool(table.text) for table in batch.tables])
    for i in np.flatnonzero(likely.any(axis=1) | with_text).tolist():
        table, columns = batch.tables[i], np.flatnonzero(likely[i])
        if classes[i]:
            found = [
                each for each in columns.tolist() if _is_recoding(numbers[i, :, each], targets[i])
            ]
            text = table.text.items()
            leaks = [name for name, own in text if _is_recoding(own.codes[rows], targets[i])]
        else:
            found, leaks = _lines_with(numbers[i], targets[i], columns), []
        names = column_names(table.names, numbers.shape[2])
        leaks += (names[each] for each in found if each not in unused[i])
        readings = [name for each, name in enumerate(names) if each not in unused[i]]
        sensors = [name for name in table.text if _is_long(table, name, readings, times)]
        hints[i] = tuple(Hint(name, "leak") for name in leaks)
        hints[i] += tuple(Hint(name, "long") for name in sensors[:1])
    return hints


def _near_a_line(numbers: Floats, targets: Array) -> Mask:
    """From tables × rows × columns. Three rows show most columns to be off any line with the
    target. An empty cell shows nothing."""
    tables, middle = np.arange(len(targets)), targets.shape[1] // 2
    low, high = (tables, targets.argmin(axis=1)), (tables, targets.argmax(axis=1))
    rise, part = numbers[high] - numbers[low], numbers[:, middle] - numbers[low]
    span = targets[high] - targets[low]
    share = (targets[:, middle] - targets[low]) / np.where(span, span, 1)
    return np.asarray(~(abs(part - share[:, None] * rise) > 0.02 * abs(rise)))


def _lines_with(numbers: Floats, target: Array, likely: Indices) -> list[int]:
    """Those of the `likely` columns of which the target is a multiple, plus a constant."""
    numbers = numbers[:, likely]
    filled = ~np.isnan(numbers)
    counts = np.maximum(filled.sum(axis=0), 1)
    x, y = (np.where(filled, each, 0.0) for each in (numbers, target[:, None]))
    x, y = ((each - each.sum(axis=0, dtype=np.float64) / counts) * filled for each in (x, y))
    explained = (x * y).sum(axis=0) ** 2 > _LEAKING * (x * x).sum(axis=0) * (y * y).sum(axis=0)
    # One far row would put any two columns on a line.
    spread_out = (y * y).sum(axis=0) > 2 * (y * y).max(axis=0)
    return list(likely[explained & spread_out & (counts >= _FEWEST_ROWS)].tolist())


def _steady_in_each_class(numbers: Floats, targets: Array) -> Mask:
    """From tables × rows × columns, the columns that vary within no class."""
    by_class = np.arange(len(targets))[:, None], targets.argsort(axis=1)
    cells, same_class = numbers[by_class], np.diff(targets[by_class]) == 0
    return np.asarray(~((cells[:, 1:] != cells[:, :-1]) & same_class[..., None]).any(axis=1))


def _is_recoding(cells: Floats | Indices, target: Array) -> bool:
    """Whether a column has one value for each class, and another for each other."""
    _, examples, classes, sizes = np.unique_all(target)
    return bool(
        np.count_nonzero(sizes >= FEWEST_ROWS) >= 2
        and (cells == cells[examples[classes]]).all()
        and len(np.unique(cells)) == len(sizes)
    )


def _is_long(table: Table, name: str, readings: Sequence[str], times: Array | None) -> bool:
    """Whether the text column `name` says which sensor a row's one reading is of."""
    sensors = table.text[name]
    if len(readings) != 1 or len(sensors.levels) < 2:
        return False
    if _READING.fullmatch(name_parts(readings[0])) and _SENSOR.fullmatch(name_parts(name)):
        return True
    if times is None:
        return False
    # Otherwise, the rows of one moment must be of different sensors, and have one target.
    order = np.argsort(times, kind="stable")
    together = np.diff(times[order]) == 0
    if 3 * together.sum() <= len(order):
        return False
    target = (table.target.codes if isinstance(table.target, Text) else table.target)[order]
    alike = (np.diff(target) == 0) & (np.diff(sensors.codes[order]) != 0)
    moments = np.unique(np.c_[times, sensors.codes], axis=0)
    return len(moments) >= _NEARLY_ALL * len(order) and bool(alike[together].mean() >= _NEARLY_ALL)


def label_sets(labels: Sequence[str]) -> list[str]:
    """The labels that look like lists of others, if there are enough to show it."""
    parts = {label: {key(part) for part in _SEPARATORS.split(label)} for label in labels}
    single = {part for each in parts.values() if len(each) == 1 for part in each}
    lists = {label: each for label, each in parts.items() if len(each) > 1 and "" not in each}
    reordered = len({frozenset(each) for each in lists.values()}) < len(lists)
    of_others = [label for label, each in lists.items() if each <= single]
    return list(lists) if reordered or of_others else []
