"""Signs that a table is not what its user takes it for. Each is worth a word, and not a guess."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.words import key, name_parts
from fedmocha.data.table import Table, Text, column_names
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
    table: Table, classes: Indices | None, times: Array | None, unused: Collection[int]
) -> tuple[Hint, ...]:
    """`classes` has each row's, if the target may have any, and `times` when each was recorded.
    The `unused` numeric columns are counters and clocks."""
    if len(table) < _FEWEST_ROWS or table.sparse or table.window:
        return ()
    rows = slice(None) if len(table) <= _SAMPLE_ROWS else sample_of(len(table), _SAMPLE_ROWS)
    numbers = table.numbers[rows]
    if classes is None:
        found, leaks = _lines_with(numbers, table.target[rows]), []
    else:
        found = _recodings_of(numbers, classes[rows])
        text = table.text.items()
        leaks = [name for name, own in text if _recodings_of(own.codes[rows, None], classes[rows])]
    if not (found or table.text):
        return ()
    names = column_names(table.names, table.numbers.shape[1])
    leaks += (names[i] for i in found if i not in unused)
    readings = [name for i, name in enumerate(names) if i not in unused]
    sensors = [name for name in table.text if _is_long(table, name, readings, times)]
    return (*(Hint(name, "leak") for name in leaks), *(Hint(name, "long") for name in sensors[:1]))


def _lines_with(numbers: Floats, target: Array) -> list[int]:
    """The columns of which the target is a multiple, plus a constant."""
    # Three rows show most columns to be off any line. An empty cell shows nothing.
    low, high, other = target.argmin(), target.argmax(), len(target) // 2
    rise, part = numbers[high] - numbers[low], numbers[other] - numbers[low]
    share = (target[other] - target[low]) / ((target[high] - target[low]) or 1.0)
    if not len(likely := np.flatnonzero(~(abs(part - share * rise) > 0.02 * abs(rise)))):
        return []
    numbers = numbers[:, likely]
    filled = ~np.isnan(numbers)
    counts = np.maximum(filled.sum(axis=0), 1)
    x, y = (np.where(filled, each, 0.0) for each in (numbers, target[:, None]))
    x, y = ((each - each.sum(axis=0, dtype=np.float64) / counts) * filled for each in (x, y))
    explained = (x * y).sum(axis=0) ** 2 > _LEAKING * (x * x).sum(axis=0) * (y * y).sum(axis=0)
    # One far row would put any two columns on a line.
    spread_out = (y * y).sum(axis=0) > 2 * (y * y).max(axis=0)
    return list(likely[explained & spread_out & (counts >= _FEWEST_ROWS)].tolist())


def _recodings_of(cells: Floats | Indices, classes: Indices) -> list[int]:
    """The columns that have one value for each class, and another for each other."""
    example = np.zeros(classes.max() + 1, np.intp)
    example[classes] = np.arange(len(classes))
    steady = np.flatnonzero((cells == cells[example[classes]]).all(axis=0))
    if not len(steady) or np.count_nonzero((sizes := np.bincount(classes)) >= FEWEST_ROWS) < 2:
        return []
    return [i for i in steady.tolist() if len(np.unique(cells[:, i])) == np.count_nonzero(sizes)]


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
    target = (table.target.codes if isinstance(table.target, Text) else table.target)[order]
    alike = (np.diff(target) == 0) & (np.diff(sensors.codes[order]) != 0)
    moments = (
        np.unique(np.c_[times, sensors.codes], axis=0) if 3 * together.sum() > len(order) else ()
    )
    return len(moments) >= _NEARLY_ALL * len(order) and bool(alike[together].mean() >= _NEARLY_ALL)


def label_sets(labels: Sequence[str]) -> list[str]:
    """The labels that look like lists of others, if there are enough to show it."""
    parts = {label: {key(part) for part in _SEPARATORS.split(label)} for label in labels}
    single = {part for each in parts.values() if len(each) == 1 for part in each}
    lists = {label: each for label, each in parts.items() if len(each) > 1 and "" not in each}
    reordered = len({frozenset(each) for each in lists.values()}) < len(lists)
    of_others = [label for label, each in lists.items() if each <= single]
    return list(lists) if reordered or of_others else []
