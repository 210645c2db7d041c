"""One cell's date, time of day or duration, as people and loggers write them.

A cell is read wholly or not at all: every part of it must have a place in one of the patterns.
"""

import re
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from functools import cache

DAY = 86_400.0

_MONTHS = (
    "january february march april may june july august september october november december",
    "januar februar märz april mai juni juli august september oktober november dezember",
    "jänner februari mrz april mei juni juli augustus september oktober november december",
    "januari februari maart april maj juni juli augusti september oktober november december",
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
    "gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre novembre dicembre",
    "janeiro fevereiro março abril maio junho julho agosto setembro outubro novembro dezembro",
)

_WEEKDAY = r"(?:[^\W\d_]{2,12}\.?,? )??"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|\.)?"
_NAME = r"(?P<name>[^\W\d_]{3,12})\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_YEAR_LAST = rf"(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<second>\d\d?)(?P=mark) ?{_YEAR}\.?"
_DATES = (
    r"(?P<year>\d{4})(?P<mark>[-/._]) ?(?P<month>\d\d?)(?P=mark) ?(?P<day>\d\d?)\.?",
    r"(?P<year>[12]\d{3})(?P<month>[01]\d)(?P<day>[0-3]\d)",
    r"(?P<year>[12]\d{3})-(?P<month>[01]\d)-?$",
    _YEAR_LAST,
    rf"{_DAY}(?:[- /]| de | of )?{_NAME},?(?:[- /]| de )?{_YEAR}",
    rf"{_NAME}[- /]{_DAY}(?:, ?|[- /]){_YEAR}",
    rf"(?P<year>\d{{4}})[- /]{_NAME}[- /]{_DAY}",
    rf"{_NAME},?(?:[- /]| de )?(?P<year>\d{{4}})$",
)
_CLOCK = (
    r"(?P<hour>\d\d?)(?:(?P<colon>[-:._h]|(?<=\d\d))(?P<minute>[0-5]\d|(?<=:)\d)"
    r"(?:(?:(?P=colon)|m)(?P<seconds>[0-5]\d|60|(?<=:)\d)(?:[.,:](?P<fraction>\d+))?)?)?[hms]?"
    r"(?: ?(?P<half>[ap])\.? ?m\.?)?"
    r" ?(?P<utc>z|utc|gmt)? ?(?:(?P<sign>[-+])(?P<hours>\d\d?)(?::?(?P<minutes>[0-5]\d))?)?"
    r"(?: ?(?:[a-z]{1,4}t|utc|mes?z|msk|uhr|hrs|h|\([a-z ]+\)|\[[\w/+-]+\]))?"
)
_TIME_OF_DAY = re.compile(rf"(?=\d\d?(?::|\.\d\d\.| ?[ap]\.?m)){_CLOCK}", re.IGNORECASE)
_ISO = re.compile(r"\d{4}-(\d\d-\d\d|W\d\d(-\d)?)([T ]\d\d:\d\d(:\d\d\S*|[-+Z]\S*)?)?")
# As C's asctime and the `date` command write them, with the year after the time.
_YEAR_AFTER_CLOCK = re.compile(r"(.+?) (\d\d?:\d\d:\d\d(?: \S+)?) (\d{4})")
_NAME_AND_NUMBER = re.compile(rf"{_NAME}[- /]?\d\d")
_DURATION = re.compile(r"(?:(\d{1,5}) days?,? )?(?:(\d{1,5}):)?(\d{1,3}):([0-5]\d(?:\.\d+)?)")
_QUARTERS = (
    re.compile(r"(?P<year>[12]\d{3})[- /]?Q(?P<quarter>[1-4])", re.IGNORECASE),
    re.compile(r"Q(?P<quarter>[1-4])[- /]?(?P<year>[12]\d{3})", re.IGNORECASE),
)
_EASTERN = str.maketrans("年月", "--", "日")
_TWO_DIGITS = re.compile(r"\d\d")
_LONGEST = 100


def parse_duration(cell: str) -> float | None:
    """`1:09:04` and `36:26` in seconds."""
    if not (found := _DURATION.fullmatch(cell.strip())):
        return None
    days, hours, minutes, seconds = (float(part or 0) for part in found.groups())
    return days * DAY + hours * 3600 + minutes * 60 + seconds


def is_time_of_day(cell: str) -> bool:
    found = _TIME_OF_DAY.fullmatch(cell.strip())
    return found is not None and int(found["hour"]) <= 24


def start_of_quarter(cell: str) -> datetime | None:
    """Of `2024Q1` or `Q1 2024`."""
    found = next(filter(None, (each.fullmatch(cell) for each in _QUARTERS)), None)
    return found and datetime(int(found["year"]), 3 * int(found["quarter"]) - 2, 1)


def looks_like_date(cell: str) -> bool:
    """It may yet be one that cannot be read, such as `Jan-22`, or a month in another language."""
    if found := _NAME_AND_NUMBER.fullmatch(cell):  # In English alone: `Set 12` is no date.
        return f" {found['name'].lower()}" in f" {_MONTHS[0]}"
    if not (parts := _parts(cell)):
        return False
    if parts.get("name"):
        spelled_out = bool(parts.get("day")) and len(parts["year"]) == 4 and cell[0].isdigit()
        return _month_named(parts["name"]) is not None or (spelled_out and " " in cell)
    if len(parts["year"]) == 2:  # 1.2.10 is more likely a version.
        return parts["mark"] != "." or len(parts["first"] + parts["second"]) == 4
    if cell[:8].isdigit():  # 20240131-0042 is more likely an invoice's number.
        return "seconds" in parts or cell[8:9] == "T"
    return parts["year"][0] in "12"


def order_shown(cell: str) -> str | None:
    """Whether a date such as 13/02/2024 starts with the `day` or the `month`. It is empty if it
    could be either, and None for a date that is written in any other way."""
    parts = None if cell[:4].isdigit() else _parts(cell)
    if not parts or "first" not in parts:
        return None
    return "month" if int(parts["second"]) > 12 else "day" if int(parts["first"]) > 12 else ""


def parse_moment(cell: str, order: str = "", form: str = "") -> datetime:
    """`order` is `day` or `month`, and without it a date such as 13/02/2024 is not read. `form` is
    a pattern for `strptime`, which is tried first. Raises ValueError or OverflowError."""
    if form:
        with suppress(ValueError):
            return datetime.strptime(cell, form)
    if _ISO.fullmatch(cell):
        try:
            return datetime.fromisoformat(cell)
        except ValueError:
            pass  # It may be 24:00.
    if not (parts := _parts(cell)) or "unread" in parts:
        if quarter := start_of_quarter(cell):
            return quarter
        raise ValueError(cell)
    day, month = parts.get("day", "1"), parts.get("month") or _month_named(parts.get("name", ""))
    if "first" in parts and order:
        day, month = (parts["first"], parts["second"])[:: 1 if order == "day" else -1]
    if month is None:
        raise ValueError(cell)
    midnight = datetime(_full_year(parts["year"]), int(month), int(day), tzinfo=_zone(parts))
    return midnight + _since_midnight(parts)


@cache
def _patterns() -> list[re.Pattern[str]]:
    before_clock = r"(?:,? (?:at |- )?|[T_:-])"
    after_date = rf"{before_clock}{_CLOCK}|,?[ T_](?P<unread>\d.*)"
    return [re.compile(rf"{_WEEKDAY}{date}(?:{after_date})?", re.IGNORECASE) for date in _DATES]


def _parts(cell: str) -> dict[str, str] | None:
    """The named groups of the first pattern that fits, less those that matched nothing."""
    if len(cell) > _LONGEST or not _TWO_DIGITS.search(cell):
        return None
    cell = cell.translate(_EASTERN)
    if cell[:1].isalpha() and (found := _YEAR_AFTER_CLOCK.fullmatch(cell)):
        cell = found.expand(r"\1 \3 \2")
    for pattern in _patterns():
        if found := pattern.fullmatch(cell):
            return {name: part for name, part in found.groupdict().items() if part}
    return None


@cache
def _months_by_prefix() -> dict[str, set[int]]:
    months: dict[str, set[int]] = {}
    for language in _MONTHS:
        for number, name in enumerate(language.split(), 1):
            for length in range(3, len(name) + 1):
                months.setdefault(name[:length], set()).add(number)
    return months


def _month_named(name: str) -> int | None:
    months = _months_by_prefix().get(name.lower(), set())
    return min(months) if len(months) == 1 else None


def _full_year(year: str) -> int:
    """Two digits stand for the nearest year that ends in them."""
    if len(year) == 4:
        return int(year)
    earliest = datetime.now().year - 50
    return earliest + (int(year) - earliest) % 100


def _since_midnight(parts: dict[str, str]) -> timedelta:
    """24:00 is the midnight at the day's end."""
    hour = int(parts.get("hour", 0))
    if "half" in parts and hour <= 12:
        hour = hour % 12 + (12 if parts["half"] in "pP" else 0)
    seconds = float(f"{parts.get('seconds', 0)}.{parts.get('fraction', 0)}")
    elapsed = timedelta(hours=hour, minutes=int(parts.get("minute", 0)), seconds=seconds)
    if elapsed > timedelta(days=1):
        raise ValueError("a day has 24 hours")
    return elapsed


def _zone(parts: dict[str, str]) -> timezone | None:
    """A zone's letters alone, such as `CST`, may mean several offsets, and so give none."""
    if "sign" not in parts and "utc" not in parts:
        return None
    offset = timedelta(hours=int(parts.get("hours", 0)), minutes=int(parts.get("minutes", 0)))
    return timezone(-offset if parts.get("sign") == "-" else offset)
