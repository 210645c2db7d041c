"""A date in one column and its time of day in another, as one column: `Date + Time`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import lru_cache

import numpy as np

from fedmocha.core.arrays import Array, Mask
from fedmocha.core.columns import among
from fedmocha.core.words import name_parts
from fedmocha.data.table import Declaration, Table, Text
from fedmocha.preprocessing.kinds.dates import are_dates, as_written_dates
from fedmocha.preprocessing.kinds.moments import is_time_of_day, parse_duration
from fedmocha.preprocessing.summary import as_words

_DATE_WORDS = frozenset({"date", "day", "datum", "fecha", "data", "dato", "日期", "日付"})
_TIME_WORDS = frozenset(
    {"time", "zeit", "uhrzeit", "tijd", "tid", "heure", "hora", "ora", "时间", "時刻"}
)
_BRACKETS = re.compile(r"[(\[].*")
_MIDNIGHT = re.compile(r"[T ]00:00(:00(\.0+)?)?$")
_GLANCE = 20


def joined_name(date: str, time: str) -> str:
    return f"{date} + {time}"


def date_part(name: str) -> str:
    """The column of dates behind a joined name. Any other name is itself."""
    date, _, time = name.partition(" + ")
    return date if named_pairs((date, time)) else name


@lru_cache(maxsize=8)
def named_pairs(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Names that differ only in saying date and time, as `start_date` and `start_time` do."""
    dates, times = {}, {}
    for name in names:
        words = frozenset(name_parts(_BRACKETS.sub("", name)).split())
        if words & _TIME_WORDS:
            times[words - _TIME_WORDS] = name
        elif words & _DATE_WORDS:
            dates[words - _DATE_WORDS] = name
    return [(date, times[rest]) for rest, date in dates.items() if rest in times]


def with_times_of_day(table: Table, wanted: Sequence[str] | None) -> Table:
    """`wanted` are a model's columns. Without one, the cells show whether a pair is one time."""
    for date, time in named_pairs((*(table.names or ()), *table.text)):
        said, name = table.declared.get(date, Declaration()), joined_name(date, time)
        days, hours = _days(table.column(date), said.format), table.column(time)
        if wanted is not None:
            fits = bool(among([name], wanted))
        else:
            kinds = {said.kind, table.declared.get(time, Declaration()).kind}
            fits = kinds <= {None, "time"} and _are_days(days) and _are_times_of_day(hours)
        if not fits:
            continue
        declared = {each: own for each, own in table.declared.items() if each not in (date, time)}
        declared |= {name: said} if date in table.declared else {}
        table = table.without(date).without(time).with_column(name, _side_by_side(days, hours))
        table = replace(table, declared=declared)
    return table


def _days(column: Text | Array, form: str) -> Text:
    """The dates, written so that a time of day can follow."""
    written = column if isinstance(column, Text) else as_written_dates(column)
    if written is None:
        return as_words(column)
    return Text(tuple(_day(cell, form) for cell in written.levels), written.codes)


def _day(cell: str, form: str) -> str:
    with suppress(ValueError):
        cell = datetime.strptime(cell, form).isoformat()
    return _MIDNIGHT.sub("", cell)


def _are_days(column: Text) -> bool:
    """Whether they are dates that have no time of day yet."""
    return are_dates(Text(tuple(f"{cell} 12:00" for cell in column.levels[:_GLANCE]), column.codes))


def _are_times_of_day(column: Text | Array) -> bool:
    """Whether most are times of day. A race's times, of which some are over 24:00, are not."""
    if not isinstance(column, Text):
        return False
    others = [cell for cell in column.levels if not is_time_of_day(cell)]
    return 2 * len(others) < len(column.levels) and not any(map(parse_duration, others))


def _side_by_side(days: Text, hours: Text | Array) -> Text:
    """Each row's date and time of day as one cell, which is empty if either is."""
    codes = np.full(len(days.codes), -1)
    if not isinstance(hours, Text):
        return Text((), codes)
    filled = _with_digits(days) & _with_digits(hours)
    pairs = days.codes[filled].astype(np.int64) * len(hours.levels) + hours.codes[filled]
    distinct, codes[filled] = np.unique(pairs, return_inverse=True)
    places = (divmod(pair, len(hours.levels)) for pair in distinct.tolist())
    return Text(tuple(f"{days.levels[day]} {hours.levels[hour]}" for day, hour in places), codes)


def _with_digits(column: Text) -> Mask:
    found = [any(map(str.isdigit, cell)) for cell in column.levels]
    return np.array([*found, False])[column.codes]
