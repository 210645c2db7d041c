"""What a device puts right in its rows, or holds back, before anything is derived from them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.core.limits import FEWEST_ROWS, MAX_LEVELS
from fedmocha.core.words import is_number, key, name_parts
from fedmocha.data.table import Table, Text, column_names
from fedmocha.preprocessing.batches import TableBatch
from fedmocha.preprocessing.counters import counting_columns, named_counters, ordered_columns
from fedmocha.preprocessing.ranges import ranges_of
from fedmocha.preprocessing.wild import most_wild, suspects
from fedmocha.preprocessing.wild_cells import (
    wild_in_columns,
    wild_in_target,
    with_cells_emptied,
)
from fedmocha.protocol.outline import LeftOut, Sentinel, Wild

_LEAST_IDENTIFIERS = 10  # Fewer values than this can all differ by chance.
_LONGEST_LEVEL = 100  # Characters. Anything longer is free text.
_NINES = [10.0**digits - part for digits in range(3, 9) for part in (1, 0.1, 0.01)]
_SENTINELS = np.array([*_NINES, *(-n for n in _NINES), -99, -99.9, -99.99, -32768, 32767, 65535])
_ANSWERS = re.compile("yes|no|y|n|true|false|t|f|1|0|ja|nein|nee|oui|non|s[ií]|sim|não|tak|nie")
_PERSON = r"(patient|subject|participant|person|customer|client|user|member|student|employee)"
_PERSONAL = re.compile(
    rf"(.* )?{_PERSON} ?(id|name|no|nr|number|code|key)|{_PERSON}|name|(first|last|full|sur) ?name"
    r"|(.* )?(e ?mail|mrn|ssn|uuid|guid|(phone|nhs|account|passport) (no|number))"
)


class Cleaned(NamedTuple):
    table: Table
    sentinels: tuple[Sentinel, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    """What this device would not learn from. The fleet has the last word on counters."""
    counters: Mapping[int, str] = {}
    ordered: Sequence[int] = ()
    """Other columns that go in one direction."""
    spoiled: Sequence[Indices] = ()
    """For each column that had a few wild cells or codes, their rows."""
    times: Array | None = None
    """When each row was recorded, if that is known."""


def are_plain(batch: TableBatch) -> Mask:
    """Whether each table is sure to come out of `with_targets` and `clean` as it went in. The
    tables have the same names, and nothing but dense numbers of which nothing is declared."""
    numbers, names = batch.wide.numbers, batch.first.names
    if _personal(names) or named_counters(names):
        return np.zeros(len(batch), bool)
    odd_columns = np.zeros(numbers.shape[1], bool)
    odd_columns[[*suspects(numbers), *_coded_columns(numbers), *ordered_columns(batch.wide)]] = True
    odd = batch.by_table(odd_columns).any(axis=1)
    if not isinstance(batch.first.target, Text):
        odd[[*suspects(batch.targets.T), *_coded_columns(batch.targets.T)]] = True
    return np.asarray(~odd)


def clean(
    table: Table, classes: Indices | None, *, stream: bool = False, times: Sequence[int] = ()
) -> Cleaned:
    """`classes` has each row's, if the target may have any. `times` are numeric columns whose wild
    cells have been emptied already."""
    personal = [i for i in _personal(table.names) if _holds_codes(table, i)]
    table, sentinels, coded = _without_sentinels(table)
    if wild := wild_in_columns(table, classes, [*personal, *times]):
        # A wild cell makes its column look so wide that no code lies apart from it.
        table, hidden, _ = _without_sentinels(with_cells_emptied(table, wild))
        sentinels = tuple(dict.fromkeys(sentinels + hidden))
    ordered = ordered_columns(table)
    counters = counting_columns(table, ordered, classes, stream=stream)
    # A code or a declared range that many cells meet is a trait of the column, and no glitch.
    spoiled = [
        rows
        for i, rows in (*coded.items(), *wild.items())
        if len(rows) <= most_wild(len(table)) and counters.get(i) != "counter"
    ]
    names = column_names(table.names, table.numbers.shape[1])
    found = [Wild(names[i], len(rows)) for i, rows in wild.items() if counters.get(i) != "counter"]
    if found:
        table = replace(table, wild=(*table.wild, *found))
    if stream and len(table):
        # A stream's ranges are kept, since its windows show none.
        lows, highs = ranges_of(table.numbers, np.empty((len(table), 0)), None).tolist()
        table = replace(table, ranges=dict(zip(names, zip(lows, highs, strict=True), strict=True)))
    private = [name for name in table.text if _is_private(table, name)]
    if not (counters or personal or private):
        return Cleaned(table, sentinels, (), counters, ordered, spoiled)
    reasons = {names[i]: kind for i, kind in counters.items()}
    reasons |= dict.fromkeys([*private, *(names[i] for i in personal)], "identifiers")
    # One person's visits are alike, so they belong on one side of a split.
    keys = [table.text[name].codes for name in private if names_people(name)]
    keys += [np.nan_to_num(table.numbers[:, i], nan=-1) for i in personal]
    keys = [each for each in keys if len(np.unique(each)) >= FEWEST_ROWS]
    if keys and table.groups is None:
        groups = np.unique(keys[0], return_inverse=True)[1]
        table = replace(table, groups=np.where(keys[0] == -1, -1 - np.arange(len(table)), groups))
    nothing = Text((), np.full(len(table), -1))
    table = replace(_emptied(table, personal), text=table.text | dict.fromkeys(private, nothing))
    left_out = tuple(LeftOut(*each) for each in reasons.items())
    ordered = [i for i in ordered if i not in counters]
    return Cleaned(table, sentinels, left_out, counters, ordered, spoiled)


def without_lone_cells(table: Table, which: Indices | None) -> tuple[Table, tuple[LeftOut, ...]]:
    """Empty the columns that are nearly so in the rows `which`: their mean would be a cell."""
    if not math.isnan((table.numbers.data if table.sparse else table.numbers).sum()):
        return table, ()
    numbers = table.numbers if which is None else table.numbers[which]
    rows, width = numbers.shape
    if table.sparse:
        empty = np.bincount(numbers.indices[np.isnan(numbers.data)], minlength=width)
    else:
        empty = np.isnan(numbers).sum(axis=0)
    lone = []
    for i in np.flatnonzero(2 * empty >= max(rows, 1)).tolist():
        cells = numbers[:, [i]].toarray() if table.sparse else numbers[:, i]
        cells = cells[~np.isnan(cells)]
        # One reading, copied to each of a person's visits, is still one cell.
        single = len(cells) > 0 and cells.min() == cells.max() and cells[0] not in (0, 1)
        if len(cells) < FEWEST_ROWS or single:
            lone.append(i)
    names, some = column_names(table.names, width), [i for i in lone if empty[i] < rows]
    return _emptied(table, lone), tuple(LeftOut(names[i], "nearly empty") for i in some)


def with_targets(table: Table, asked: str = "auto") -> Table:
    """Without the rows whose target stands for a missing one, or is wild. `asked` is what the job
    takes the target for: `classes`, `numbers` or `auto`."""
    if not isinstance(table.target, np.ndarray):
        return table
    table = without_coded_targets(table)
    if not len(wild := wild_in_target(table, asked)):
        return table
    if len(wild) == len(table):
        raise table.error("every target lies outside the `range` that `columns=` gives it")
    table = replace(table, wild=(*table.wild, Wild("", len(wild))))
    return table.take(np.delete(np.arange(len(table)), wild))


def without_coded_targets(table: Table) -> Table:
    """Without the rows whose target is a number, such as -9999, that stands for a missing one."""
    target, said = table.target, table.declared_target
    if said.kind or said.range or not _coded_columns(target[:, None]):
        return table
    known = ~np.isin(target, _sentinels_in(target))
    return table if known.all() or not known.any() else table.take(np.flatnonzero(known))


def looks_private(counts: dict[str, int], most: int) -> bool:
    """Whether these are identifiers or free text, and not the names of a few kinds."""
    once = sum(count == 1 for count in counts.values())
    return (
        len(counts) > most
        or (once >= _LEAST_IDENTIFIERS and once >= 0.75 * sum(counts.values()))
        or any(len(level) > _LONGEST_LEVEL for level in counts)
    )


def level_counts(column: Text) -> dict[str, int]:
    counts = np.bincount(column.codes + 1, minlength=len(column.levels) + 1)[1:].tolist()
    found: dict[str, int] = {}
    for level, count in zip(column.levels, counts, strict=True):
        if count:
            found[level] = found.get(level, 0) + count
    return found


def names_people(name: str) -> bool:
    return _PERSONAL.fullmatch(name_parts(name)) is not None


def _is_private(table: Table, name: str) -> bool:
    if (declared := table.declared.get(name)) and (declared.kind or declared.values):
        return False
    counts = level_counts(table.text[name])
    # A column called `student` may just say yes or no.
    flag = 0 < len(counts) <= 2 and all(_ANSWERS.fullmatch(key(value)) for value in counts)
    return (names_people(name) and not flag) or looks_private(counts, MAX_LEVELS)


@lru_cache(maxsize=8)
def _personal(names: tuple[str, ...] | None) -> list[int]:
    return [i for i, name in enumerate(names or ()) if names_people(name)]


def _holds_codes(table: Table, i: int) -> bool:
    """A column called `member` may just say yes or no."""
    if table.sparse or column_names(table.names, 0)[i] in table.declared:
        return False
    cells = table.numbers[~np.isnan(table.numbers[:, i]), i]
    return not (cells % 1).any() and bool((cells > 1).any())


def holds_usual_codes(table: Table) -> bool:
    """Whether any number, a target included, is one that often stands for an empty cell."""
    in_target = isinstance(table.target, np.ndarray) and _coded_columns(table.target[:, None])
    return bool(in_target or _coded_columns(table.numbers))


def _coded_columns(numbers: Any) -> list[int]:
    """Those that hold any of the usual codes for a missing value."""
    dense = isinstance(numbers, np.ndarray)
    cells = numbers if dense else numbers.data
    lowest, highest = (each.reduce(cells, axis=None, initial=0) for each in (np.fmin, np.fmax))
    if lowest > -99 and highest < 999:
        return []
    coded = np.isin(cells, _SENTINELS.astype(cells.dtype))
    columns = np.flatnonzero(coded.any(axis=0)) if dense else np.unique(numbers.indices[coded])
    return list(columns.tolist())


def _sentinels_in(cells: Array) -> Array:
    """The usual codes for a missing value that this column holds, far from all its other cells."""
    codes = _SENTINELS.astype(cells.dtype)
    coded = np.isin(cells, codes)
    codes, others = np.unique(cells[coded]), cells[~coded & ~np.isnan(cells)]
    if not others.size:
        return codes[codes <= -999]
    low, high = others.min(), others.max()
    room = 3 * (high - low) if high > low else 0.5 * abs(codes)
    apart = (codes < low - room) | (codes > high + room) | ((codes < 0) & (low >= 0))
    return np.asarray(codes[apart])


def _without_sentinels(table: Table) -> tuple[Table, tuple[Sentinel, ...], dict[int, Indices]]:
    """Also returns the codes and, by column, their rows."""
    found = [
        Sentinel(name, float(cell))
        for name, declared in table.declared.items()
        for cell in declared.missing
        if is_number(cell) and name not in table.text
    ]
    if not (coded := _coded_columns(table.numbers)):
        return table, tuple(found), {}
    names, numbers = column_names(table.names, table.numbers.shape[1]), table.numbers
    rows: dict[int, Indices] = {}
    for i in coded:
        if (declared := table.declared.get(names[i])) and (declared.kind or declared.range):
            continue
        column = numbers[:, [i]].toarray().ravel() if table.sparse else numbers[:, i]
        if not (codes := _sentinels_in(column)).size:
            continue
        numbers = numbers.copy() if numbers is table.numbers else numbers
        if table.sparse:
            numbers.data[(numbers.indices == i) & np.isin(numbers.data, codes)] = np.nan
        else:
            numbers[np.isin(column, codes), i] = np.nan
        found += (Sentinel(names[i], float(str(code))) for code in codes)
        rows[i] = np.flatnonzero(np.isin(column, codes))
    return replace(table, numbers=numbers), tuple(found), rows


def _emptied(table: Table, columns: list[int]) -> Table:
    if not columns:
        return table
    numbers = table.numbers.tolil() if table.sparse else table.numbers.copy()
    numbers[:, columns] = np.nan
    return replace(table, numbers=numbers.tocsr() if table.sparse else numbers)
