"""A column of dates, or a clock, in seconds since 1970 by the clock on the wall."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

import numpy as np

from fedmocha.core.arrays import Array, Mask
from fedmocha.core.errors import InputError
from fedmocha.core.words import GAPS, is_number, name_parts, quote
from fedmocha.data.stamps import Stamps
from fedmocha.data.table import Declaration, Text
from fedmocha.preprocessing.kinds.moments import DAY as DAY
from fedmocha.preprocessing.kinds.moments import looks_like_date, order_shown, parse_moment
from fedmocha.preprocessing.kinds.zones import in_zones, zones_fitting

AMBIGUOUS = "ambiguous"
ORDERS = ("", "day", "month", AMBIGUOUS)
"""What comes first in a date such as 01/02/2024; nothing for other spellings."""
ASK_ORDER = "say which comes first with `day_first = true` or `false` in `columns=`"

_UNITS = {"ms": 1e-3, "millis": 1e-3, "us": 1e-6, "micros": 1e-6, "ns": 1e-9, "nanos": 1e-9}
_TICKS = (1.0, 1e3, 1e6, 1e9)  # In a second of an epoch clock.
_EARLIEST, _LATEST = 3e8, 4.2e9  # Seconds since 1970 that are taken for an epoch: 1979 to 2103.
_ZERO = datetime(1970, 1, 1)
_SPREADSHEETS_1970 = 25_569  # Days.
_GLANCE = 20
_PLAIN_ISO = re.compile(r"[12]\d{3}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?")
_UNSAID = Declaration()


def are_dates(column: Text) -> bool:
    cells = [cell for cell in column.levels[:_GLANCE] if not _is_gap(cell)]
    return 2 * sum(map(looks_like_date, cells)) > len(cells)


def seconds_of(
    name: str,
    column: Text | Array,
    usual: str = "",
    said: Declaration = _UNSAID,
    zone: str = "",
) -> tuple[Array, str]:
    """Each row's time, and the order of day and month: the column's own where it shows one, and
    otherwise the declared or the `usual` one. Times in other zones are brought to the `zone`."""
    walls, offsets, order = _times(name, column, usual, said)
    return in_zones(walls, offsets, zone.split()), order


def zone_of(name: str, column: Text | Array, said: Declaration = _UNSAID) -> str:
    """The zones that fit the column, parted by a space. An epoch clock is in UTC."""
    if not isinstance(column, Text):
        return "+00:00" if _mostly(_ticks(column) > 0, column) else ""
    walls, offsets, _ = _times(name, column, "", said)
    return " ".join(zones_fitting(walls, offsets))


def since_1970(name: str, values: Array) -> Array | None:
    """In seconds, if most of the numbers tell the date: an epoch clock in any unit from seconds to
    nanoseconds or, in a column named for dates, 20240131 or a spreadsheet's count of days."""
    values = values.astype(np.float64)
    ticks = _ticks(values)
    if _mostly(ticks > 0, values):
        usual = np.quantile(ticks[ticks > 0], 0.5, method="lower")
        return np.asarray(values / np.where(ticks > 0, ticks, usual))
    if not _named_for_dates(name):
        return None
    if _mostly(_are_day_counts(values), values):
        return (values - _SPREADSHEETS_1970) * DAY
    if _mostly(_are_compact_dates(values), values):
        return _each_number(name, values)
    return None


def as_written_dates(values: Array) -> Text | None:
    """Numbers that are known to be dates, if they are a spreadsheet's or such as 20240131."""
    if _mostly(_ticks(values) > 0, values) or (seconds := since_1970("date", values)) is None:
        return None
    distinct, codes = np.unique(np.nan_to_num(seconds).round(), return_inverse=True)
    cells = np.datetime_as_string(distinct.astype(np.int64).astype("datetime64[s]"))
    return Text(tuple(cells.tolist()), np.where(np.isnan(seconds), -1, codes))


def declared_seconds(cell: str, said: Declaration) -> float:
    """A written date as its declaration alone has it read. NaN where that is not enough."""
    try:
        return _wall(parse_moment(cell, _declared_order(said), said.format))
    except (ValueError, OverflowError):
        return math.nan


def epoch_seconds(values: Array) -> Array:
    """Each number that is an epoch clock's, in whichever unit, in seconds. Others are NaN."""
    ticks = _ticks(values)
    return np.asarray(values / np.where(ticks > 0, ticks, np.nan))


def _times(
    name: str, column: Text | Array, usual: str, said: Declaration
) -> tuple[Array, Array, str]:
    """Each row's time on the wall and its offset from UTC, or NaN; and the order."""
    if not isinstance(column, Text):
        dated = _each_number(name, column) if said.lenient else since_1970(name, column)
        walls = column.astype(np.float64) * _unit_named(name) if dated is None else dated
        return walls, np.where((dated is not None) & (_ticks(column) > 0), 0.0, np.nan), ""

    def read(order: str) -> Array:
        return _read(name, column.levels, order, said.format).take(column.codes, axis=1)

    order = "" if said.format else _order(column.levels)
    if order == AMBIGUOUS or said.format:
        order = _declared_order(said) or (usual if usual in ("day", "month") else order)
    if order != AMBIGUOUS:
        walls, offsets = read(order)
        return walls, offsets, order
    readings = {each: read(each) for each in ("day", "month")}
    likelier, order = _order_in_file(readings["day"][0], readings["month"][0])
    return readings[likelier][0], readings[likelier][1], order


def _order_in_file(by_day: Array, by_month: Array) -> tuple[str, str]:
    """The likelier of two readings, and the order that the rows' sequence proves."""
    if np.array_equal(by_day, by_month, equal_nan=True):
        return "day", ""
    # A clock that is reset shows the first of January of some year long before the others.
    sound = by_day > np.nanmedian(by_day) - 5 * 365 * DAY
    sound |= ~np.isnan(by_day) & (by_day != by_month)
    steps = {"day": np.diff(by_day[sound]), "month": np.diff(by_month[sound])}
    in_order = [each for each, step in steps.items() if (step >= 0).all() or (step <= 0).all()]
    if len(in_order) == 1 and np.count_nonzero(steps["day"]) >= _GLANCE / 2:
        return in_order[0], in_order[0]
    # The firsts of the months, or else only the first days of each January.
    monthly = [each for each in in_order if (abs(steps[each]) >= 28 * DAY).all()]
    if len(monthly) == 1 and np.ptp(by_day[sound]) > 366 * DAY:
        return monthly[0], monthly[0]
    return min(steps, key=lambda each: abs(steps[each]).sum()), AMBIGUOUS


def _declared_order(said: Declaration) -> str:
    return "" if said.day_first is None else "day" if said.day_first else "month"


def _mostly(found: Mask, values: Array) -> bool:
    return bool(0 < 2 * np.count_nonzero(found) >= np.count_nonzero(~np.isnan(values)))


def _ticks(values: Array) -> Array:
    """How many of each number's units make a second, if it is an epoch clock's, and otherwise 0."""
    ticks = np.zeros(len(values))
    for each in _TICKS:
        ticks[(values >= _EARLIEST * each) & (values <= _LATEST * each)] = each
    return ticks


def _are_day_counts(values: Array) -> Mask:
    return (values >= 15_000) & (values <= 70_000)


def _are_compact_dates(values: Array) -> Mask:
    return (values >= 1900_01_01) & (values <= 2100_12_31)


def _named_for_dates(name: str) -> bool:
    return not {"date", "datetime"}.isdisjoint(name_parts(name).split())


def _unit_named(name: str) -> float:
    return next((_UNITS[part] for part in name_parts(name).split() if part in _UNITS), 1.0)


def _each_number(name: str, values: Array) -> Array:
    """In seconds, each by its own size and the column's name alone."""
    values = values.astype(np.float64)
    epochs = epoch_seconds(values)
    seconds = np.where(np.isnan(epochs), values * _unit_named(name), epochs)
    if _named_for_dates(name):
        counts, compact = _are_day_counts(values), _are_compact_dates(values)
        seconds[counts] = (values[counts] - _SPREADSHEETS_1970) * DAY
        distinct, which = np.unique(values[compact], return_inverse=True)
        dates = [declared_seconds(f"{each:.0f}", _UNSAID) for each in distinct]
        seconds[compact] = np.array(dates)[which]
    return seconds


def _is_gap(cell: str) -> bool:
    return cell.casefold() in GAPS or cell.startswith("0000-00-00")


def _wall(moment: datetime) -> float:
    return ((moment.replace(tzinfo=None) if moment.tzinfo else moment) - _ZERO).total_seconds()


@lru_cache(maxsize=2)
def _order(cells: Sequence[str]) -> str:
    if isinstance(cells, Stamps) and cells[0][:4].isdigit():
        return ""
    order = ""
    for cell in cells:
        if shown := order_shown(cell):
            return shown
        if shown is not None:
            order = "day" if "." in cell[:3] else AMBIGUOUS
    return order


@lru_cache(maxsize=2)
def _read(name: str, cells: Sequence[str], order: str, form: str) -> Array:
    """Two rows, the times and their offsets, with NaN at the end for an empty cell's code."""
    times = np.full((2, len(cells) + 1), np.nan)
    if isinstance(cells, Stamps) and not form and _PLAIN_ISO.fullmatch(cells[0]):
        with suppress(ValueError):  # One may be no date, or 24:00.
            times[0, :-1] = cells.moments().view(np.int64) / 1e6
            return times
    numbers = []
    for i, cell in enumerate(cells):
        try:
            moment = parse_moment(cell, order, form)
        except (ValueError, OverflowError) as error:
            if is_number(cell) and not form:
                numbers.append(i)
            elif not _is_gap(cell):
                raise InputError(f"column {quote(name)}: {_fault(cell, order, form)}") from error
            continue
        times[0, i] = _wall(moment)
        if (offset := moment.utcoffset()) is not None:
            times[1, i] = offset.total_seconds()
    if numbers:
        values = np.array([cells[i] for i in numbers], np.float64)
        times[0, numbers], times[1, numbers], _ = _times(name, values, "", _UNSAID)
    return times


def _fault(cell: str, order: str, form: str) -> str:
    like = f" with the {order} first, as others are" if order else " that can be read in one way"
    return (
        f"{quote(cell)} is not a date{f' in the format {quote(form)}' if form else like}: correct "
        'or empty the cell or, in `columns=`, give the column a `format` such as "%b-%y", or '
        "another `kind`"
    )
