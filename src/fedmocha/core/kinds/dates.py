"""Dates, clocks and durations as people and loggers write them, in seconds."""

import re
from datetime import datetime, timedelta
from functools import lru_cache

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.errors import InputError
from fedmocha.core.table import Text
from fedmocha.core.words import name_parts, quote

DAY = 86_400.0
AMBIGUOUS = "ambiguous"
ORDERS = ("", "day", "month", AMBIGUOUS)
"""What comes first in a date such as 01/02/2024; nothing for other spellings."""
ASK_ORDER = "say which comes first with `day_first = true` or `false` in `columns=`"

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d.])")
_DATE = re.compile(
    r"([a-z]{3,9},? )?("
    r"[12]\d{3}([-/.]\d\d?[-/.]\d\d?|-[01]\d$|\d{4}(?=T))"
    r"|\d\d?[-/]\d\d?[-/](\d{4}|\d\d)|\d\d?\. ?\d\d?\. ?\d{4}|\d\d\.\d\d\.\d\d"
    rf"|(\d\d?(st|nd|rd|th|\.)?[- /]?)?{_MONTH}([- /]\d\d?(st|nd|rd|th)?)?,?[- /]?(\d{{4}}|\d\d)"
    r")(,?[ T_](at )?\d.{0,40})?",
    re.IGNORECASE,
)
_DURATION = re.compile(r"(?:(\d{1,5}) days?,? )?(?:(\d{1,5}):)?(\d{1,3}):([0-5]\d(?:\.\d+)?)")
_EASTERN = str.maketrans("年月", "--", "日")
_UNITS = {"ms": 1e-3, "millis": 1e-3, "us": 1e-6, "micros": 1e-6, "ns": 1e-9, "nanos": 1e-9}
_ZERO = datetime(1970, 1, 1)
_GAPS = frozenset({"none", "unknown", "missing", "-", "–", "—", ".", "0000-00-00"})
_SPREADSHEETS_1970 = 25_569  # Days.
_GLANCE = 20


def parse_duration(cell: str) -> float | None:
    """`1:09:04` and `36:26` in seconds."""
    if not (found := _DURATION.fullmatch(cell.strip())):
        return None
    days, hours, minutes, seconds = (float(part or 0) for part in found.groups())
    return days * DAY + hours * 3600 + minutes * 60 + seconds


def are_dates(column: Text) -> bool:
    cells = [cell for cell in column.levels[:_GLANCE] if cell.casefold() not in _GAPS]
    return 2 * sum(bool(_DATE.fullmatch(cell.translate(_EASTERN))) for cell in cells) > len(cells)


def since_1970(name: str, values: Array) -> Array | None:
    """Numbers that tell the date, in seconds: an epoch clock in any unit from seconds to
    nanoseconds or, in a column named for dates, 20240131 or a spreadsheet's count of days."""
    low = np.fmin.reduce(values, initial=np.inf)
    high = np.fmax.reduce(values, initial=-np.inf)
    if low > high:
        return None
    for unit in (1.0, 1e3, 1e6, 1e9):
        if 3e8 * unit <= low <= high <= 4.2e9 * unit:
            return values.astype(np.float64) / unit
    if "date" not in name_parts(name).split():
        return None
    if 15_000 <= low <= high <= 70_000:
        return (values.astype(np.float64) - _SPREADSHEETS_1970) * DAY
    if 19000101 <= low <= high <= 21001231:
        distinct, codes = np.unique(values, return_inverse=True)
        cells = tuple(f"{each:.0f}" for each in distinct if not np.isnan(each))
        return _read(name, cells, "")[codes]
    return None


def seconds_of(name: str, column: Text | Array, usual: str = "") -> tuple[Array, str]:
    """Each row's time, and the order of day and month: the column's own where it shows one, and
    otherwise the `usual`. A date counts from 1970 by the clock on the wall, whatever its zone."""
    if not isinstance(column, Text):
        dated = since_1970(name, column)
        unit = next((_UNITS[part] for part in name_parts(name).split() if part in _UNITS), 1.0)
        return (column.astype(np.float64) * unit if dated is None else dated), ""
    order = _order(column.levels)
    if order == AMBIGUOUS and usual in ("day", "month"):
        order = usual
    if order != AMBIGUOUS:
        return _read(name, column.levels, order)[column.codes], order
    readings = {each: _read(name, column.levels, each)[column.codes] for each in ("day", "month")}
    steps = {each: np.diff(times[~np.isnan(times)]) for each, times in readings.items()}
    sorted_ = [each for each, s in steps.items() if (s >= 0).all() or (s <= 0).all()]
    if len(sorted_) == 1 and np.count_nonzero(steps["day"]) >= _GLANCE / 2:
        return readings[sorted_[0]], sorted_[0]
    if np.array_equal(readings["day"], readings["month"], equal_nan=True):
        return readings["day"], ""
    return readings[min(steps, key=lambda each: abs(steps[each]).sum())], AMBIGUOUS


@lru_cache(maxsize=2)
def _order(cells: tuple[str, ...]) -> str:
    order = ""
    for found in filter(None, map(_YEAR_LAST.match, cells)):
        if int(found[3]) > 12:
            return "month"
        if int(found[1]) > 12:
            return "day"
        order = "day" if found[2] == "." else AMBIGUOUS
    return order


@lru_cache(maxsize=2)
def _read(name: str, cells: tuple[str, ...], order: str) -> Array:
    """With NaN at the end, which an empty cell's code picks."""
    times = np.full(len(cells) + 1, np.nan)
    for i, cell in enumerate(cells):
        try:
            if cell.casefold() not in _GAPS:
                times[i] = (_moment(cell, order).replace(tzinfo=None) - _ZERO) / timedelta(0, 1)
        except (ValueError, OverflowError) as error:
            like = f" with the {order} first, as others are" if order else ""
            raise InputError(
                f"column {quote(name)}: {quote(cell)} is not a date{like}: correct or empty the "
                "cell, or give the column another `kind` in `columns=`"
            ) from error
    return times


def _moment(cell: str, order: str) -> datetime:
    try:
        return datetime.fromisoformat(cell)
    except ValueError:
        if not _DATE.fullmatch(cell := cell.translate(_EASTERN)):
            raise
    from dateutil.parser import parse

    found = _YEAR_LAST.match(cell)
    # Left to itself, dateutil would swap the day and the month of this one cell.
    if found and int(found[3 if order == "day" else 1]) > 12:
        raise ValueError(cell)
    cell = cell.replace("_", " ").replace(". ", ".") if found else cell.replace("_", " ")
    day_first = bool(found) and order == "day"
    moment: datetime = parse(cell, default=_ZERO, ignoretz=True, dayfirst=day_first)
    return moment
