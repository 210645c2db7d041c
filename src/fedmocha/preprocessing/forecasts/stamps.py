"""The times of the steps after a history, written as its own clock writes them."""

import calendar
import re
from datetime import datetime, timedelta
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmocha.core.arrays import Array
from fedmocha.core.horizons import DAY
from fedmocha.data.table import Declaration, Table, Text
from fedmocha.preprocessing.forecasts.series import Series, clock_of, months_in
from fedmocha.preprocessing.kinds.dates import since_1970, zone_of
from fedmocha.preprocessing.kinds.zones import offset_at
from fedmocha.protocol.outline import Outlook

_ZERO = datetime(1970, 1, 1)
_OFFSET = re.compile(r"(?<=\d:\d\d)(?:\.\d+)?( ?)([-+]\d\d(:?)\d\d)$")
_ZONE = re.compile(r" ?(Z|UTC|GMT|[-+]\d\d:?\d\d)$")
# As `strftime` takes them. `%-d` has no leading zero, here on every system. `%q` is a quarter.
_PADDINGS = ("%d", "%m"), ("%-d", "%-m"), ("%-d", "%m")
_DATES = [
    mark.join(order).format(d=day, m=month)
    for (day, month), mark in product(_PADDINGS, "-/._")
    for year in ("%Y", "%y")
    for order in ((year, "{m}", "{d}"), ("{d}", "{m}", year), ("{m}", "{d}", year))
]
_DATES += ["%Y%m%d", "%Y-%m", "%Y/%m", "%G-W%V", "%b %Y", "%B %Y", "%b-%Y", "%Y %b"]
_DATES += ["%a, %d %b %Y"]
_DATES += [mark.join(order) for mark in ("", *"- /") for order in (("%Y", "Q%q"), ("Q%q", "%Y"))]
_DATES += [
    form.format(d=day, m=month)
    for day, month in product(("%d", "%-d"), ("%b", "%B"))
    for form in ("{d} {m} %Y", "{d}-{m}-%Y", "{d}-{m}-%y", "{m} {d}, %Y", "{m} {d} %Y")
]
_CLOCKS = [
    mark + hour + rest + half
    for mark, (hour, half) in product(
        " T", (("%H", ""), ("%-H", ""), ("%I", " %p"), ("%-I", " %p"))
    )
    for rest in (":%M:%S", ":%M", ":%M:%S.%f", ":%M:%S.%3f")
]
_UNPORTABLE = re.compile(r"%(-[dmHI]|3f|q)")
_ROWS_COMPARED = 40


def next_stamps(table: Table, times: Array, series: Series, outlook: Outlook) -> NDArray[Any]:
    """Strings or, of a clock of numbers, numbers. A spelling that is not known becomes ISO 8601."""
    clock = clock_of(table, outlook)
    column = table.column(clock)
    dated = np.flatnonzero(~np.isnan(times) & (times <= times[series.last_row]))
    rows = np.append(dated[:: len(dated) // _ROWS_COMPARED + 1], series.last_row)
    later = _next_times(series, outlook, times[rows])
    if not isinstance(column, Text):
        return _as_numbers(later, clock, float(column[series.last_row]), times[series.last_row])
    cells = [column.levels[code] for code in column.codes[rows].tolist()]
    zone = _ZONE.search(cells[-1]) if ":" in cells[-1] else None  # A date may end in "-2012".
    bare = [_ZONE.sub("", cell) for cell in cells] if zone else cells
    form = outlook.format or _format_of(bare, times[rows], outlook)
    stamps = [_written(_moment(time), form) for time in later.tolist()]
    if outlook.format or not zone:
        return np.array(stamps)
    zones = zone_of(clock, column, Declaration()).split()
    # One fixed offset may be a zone whose clocks have not changed yet, or may not.
    if len(zones) != 1 or not (offset := _OFFSET.search(cells[-1])):
        return np.array([stamp + zone[0] for stamp in stamps])
    offsets = (
        offset_at(_moment(time), zones[0]).replace(":", offset[3]) for time in later.tolist()
    )
    return np.array([offset[1].join(each) for each in zip(stamps, offsets, strict=True)])


def _moment(seconds: float) -> datetime:
    return _ZERO + timedelta(seconds=seconds)


def _next_times(series: Series, outlook: Outlook, earlier: Array) -> Array:
    ahead = np.arange(1, outlook.steps + 1)
    if not (months := months_in(outlook.step)):
        last_step = series.first + len(series.values) - 1
        return np.asarray((last_step + ahead) * outlook.step + series.phase)
    last = _moment(earlier[-1])
    at_ends = all((_moment(each + DAY)).day == 1 for each in earlier.tolist())
    times = []
    for count in (ahead * months).tolist():
        year, month = divmod(12 * last.year + last.month - 1 + count, 12)
        days = calendar.monthrange(year, month + 1)[1]
        moment = last.replace(year, month + 1, days if at_ends else min(last.day, days))
        times.append((moment - _ZERO).total_seconds())
    return np.array(times)


def _as_numbers(times: Array, clock: str, last_cell: float, last_time: float) -> NDArray[Any]:
    if f"{last_cell:.0f}" == _moment(last_time).strftime("%Y%m%d"):
        return np.array([int(_moment(each).strftime("%Y%m%d")) for each in times.tolist()])
    seconds = since_1970(clock, np.array([last_cell, 2 * last_cell - 0.99 * last_cell]))
    unit = 1.0 if seconds is None else float(f"{0.01 * last_cell / (seconds[1] - seconds[0]):.6g}")
    cells = last_cell + (times - last_time) * (1 / DAY if unit < 1 else unit)
    return np.asarray(cells.round().astype(np.int64) if np.allclose(cells % 1, 0) else cells)


def _format_of(cells: list[str], times: Array, outlook: Outlook) -> str:
    moments, last = list(map(_moment, times.tolist())), cells[-1]
    dates = [each for each in _DATES if last.startswith(_written(moments[-1], each))]
    for date, clock in product(dates, ("", *_CLOCKS)):
        pairs = zip(reversed(moments), reversed(cells), strict=True)
        if all(_written(moment, date + clock) == cell for moment, cell in pairs):
            return date + clock
    return "%Y-%m-%d" + " %H:%M:%S" * (outlook.step < DAY) + ".%f" * (outlook.step < 1)


def _written(moment: datetime, form: str) -> str:
    def spell(found: re.Match[str]) -> str:
        if found[1] == "q":
            return str((moment.month + 2) // 3)
        digits = moment.strftime(f"%{found[1][1]}")
        return digits[:3] if found[1] == "3f" else str(int(digits))

    return moment.strftime(_UNPORTABLE.sub(spell, form))
