"""Time zones: the one that a site's times are written in, and bringing other times to it.

A site's `zones` are those that fit its times, each an offset such as `+09:00` or a name such as
`Europe/Paris`. One winter at +01:00 fits two, since the clocks may yet go forward.
"""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.errors import InputError
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.words import quote

# One for each offset and calendar of daylight saving that is in wide use.
_SEASONAL = (
    *("Europe/London", "Europe/Paris", "Europe/Helsinki", "Atlantic/Azores", "Asia/Jerusalem"),
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles"),
    *("America/Anchorage", "America/Halifax", "America/St_Johns", "America/Santiago"),
    *("Australia/Sydney", "Australia/Adelaide", "Pacific/Auckland", "Africa/Cairo"),
)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LATEST = 2.0**33
_GRAIN = 1800.0  # Clocks change on the hour or the half hour.
_FITTING_SHARE = 0.98  # A clock that was reset must not hide the zone.


def zones_fitting(walls: Array, offsets: Array) -> tuple[str, ...]:
    """Of times by the clock on the wall, and their offsets from UTC, which may be NaN."""
    distinct, counts = np.unique(offsets[~np.isnan(offsets + walls)], return_counts=True)
    usual = distinct[counts >= FEWEST_ROWS]
    if not len(usual) or counts.sum() < len(walls) / 2:
        return ()
    rows = np.isin(offsets, usual) & ~np.isnan(walls)
    instants, offsets = (walls - offsets)[rows], offsets[rows]
    fixed = [_name_of(usual[0])] if len(usual) == 1 else []
    for name in (name for name in _SEASONAL if _could_be(name, usual)):
        if np.mean(_offsets_in(name, instants) == offsets) >= _FITTING_SHARE:
            return (*fixed, name)
    return tuple(fixed)


def in_zones(walls: Array, offsets: Array, zones: Sequence[str]) -> Array:
    """A time with no offset, or one that is written as any of the zones would write it, stays as
    it is. Any other becomes what the clock of the first zone showed."""
    zoned = np.flatnonzero(~np.isnan(offsets + walls))
    if not (zones and len(zoned)):
        return walls
    instants = (walls - offsets)[zoned]
    local = np.array([_offsets_in(name, instants) for name in zones])
    foreign = (local != offsets[zoned]).all(axis=0)
    walls = walls.copy()
    walls[zoned[foreign]] = (instants + local[0])[foreign]
    return walls


def offset_at(wall: datetime, zone: str) -> str:
    """Such as `+01:00`."""
    return _name_of((wall.replace(tzinfo=_zone(zone)).utcoffset() or timedelta()).total_seconds())


def _name_of(offset: float) -> str:
    return timezone(timedelta(seconds=offset)).tzname(None).removeprefix("UTC") or "+00:00"


@lru_cache(maxsize=64)
def _zone(name: str) -> tzinfo:
    try:
        if name.startswith(("+", "-")):
            return datetime.strptime(name, "%z").tzinfo or UTC
        return ZoneInfo(name)
    except (KeyError, OSError, ValueError) as error:
        raise InputError(f"the time zone {quote(name)} is not known: install `tzdata`") from error


def _could_be(name: str, offsets: Array) -> bool:
    """Whether the zone is known here, and has these offsets in winter or in summer."""
    try:
        seasons = [datetime(2024, month, 1, tzinfo=_zone(name)).utcoffset() for month in (1, 7)]
    except InputError:
        return False
    return all(timedelta(seconds=each) in seasons for each in offsets)


def _offsets_in(name: str, instants: Array) -> Array:
    zone = _zone(name)
    if isinstance(zone, timezone):
        return np.full(len(instants), zone.utcoffset(None).total_seconds())
    slots, which = np.unique(instants.clip(0, _LATEST) // _GRAIN, return_inverse=True)
    local = ((_EPOCH + timedelta(seconds=slot * _GRAIN)).astimezone(zone) for slot in slots)
    return np.array([(each.utcoffset() or timedelta()).total_seconds() for each in local])[which]
