"""Types of command-line values, for argparse."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def seconds(text: str) -> float:
    match = re.fullmatch(r"(\d{1,12}\.?\d*|\.\d+) ?([a-z]*)", text)
    if match is None or match[2] not in _UNITS or float(match[1]) == 0:
        raise ArgumentTypeError(
            f"{text!r} is not a time above zero, such as 90, 45s, 30m, 12h or 7d"
        )
    return float(match[1]) * _UNITS[match[2]]


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (re.fullmatch(r"\d{1,18}", text) and least <= int(text) <= most):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {least:,} to {most:,}")
        return int(text)

    return parse
