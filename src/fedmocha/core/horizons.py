"""How far ahead a job forecasts, as users write it."""

import re
from typing import NamedTuple

from fedmocha.core.errors import InputError

MOST_STEPS = 20_000
DAY = 86_400.0
MONTH = 365.2425 * DAY / 12
_UNITS = {"s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": DAY, "w": 7 * DAY}
_UNITS |= {"mo": MONTH, "q": 3 * MONTH, "y": 12 * MONTH}
_NAMES = {"year": 12 * MONTH, "quarter": 3 * MONTH, "month": MONTH, "week": 7 * DAY, "day": DAY}
_NAMES |= {"hour": 3600.0, "minute": 60.0, "second": 1.0}
_SPEC = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([a-z]*)")


class Horizon(NamedTuple):
    """One of the two is 0."""

    steps: int
    seconds: float


def parse_horizon(spec: str) -> Horizon:
    if found := _SPEC.fullmatch(spec.strip()):
        if found[2] in _UNITS and float(found[1]) > 0:
            return Horizon(0, float(found[1]) * _UNITS[found[2]])
        if not found[2] and found[1].isdigit() and 0 < int(found[1]) <= MOST_STEPS:
            return Horizon(int(found[1]), 0.0)
    raise InputError(
        f"`forecast=` must be 1 to {MOST_STEPS:,} steps, or a time such as 90min, 24h, 7d, 8w or "
        f"6mo, not {spec[:50]!r}"
    )


def span_text(seconds: float) -> str:
    """In the largest unit that it is a whole number of."""
    for name, unit in _NAMES.items():
        if (units := round(seconds / unit, 6)) >= 1 and units % 1 == 0:
            return f"{units:,.0f} {name}{'s' * (units > 1)}"
    return f"{seconds:g} seconds"
