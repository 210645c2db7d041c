"""Numbers as people write them: 1,234.5, 1.234,5, 1 234,5, (0.5), 12%, $3 and 0:36:26."""

import re
import unicodedata
from collections.abc import Iterable

from fedmocha.preprocessing.kinds.moments import parse_duration

_DECORATED = re.compile(
    r"(?P<open>\()?(?P<sign>[+-])? ?[$€£¥]? ?(?P<inner>-)?(?P<digits>[0-9.,][0-9.,' ]*?)"
    r"(?P<power>[eE][+-]?[0-9]+)? ?(?P<unit>[%$€£¥])?(?P<after>-)?(?(open)\))"
)
_DIGITS = {
    mark: re.compile(
        rf"(?=.*[0-9])([0-9]*|[1-9][0-9]{{0,2}}([{group}' ][0-9]{{3}})+)([{mark}][0-9]*)?"
    )
    for mark, group in (".,", ",.")
}
_CHOICE = re.compile("[1-9][0-9]?")
_SIGNS = str.maketrans("−–’", "--'")
_LONGEST = 100


class Number(str):
    """A cell that its file stores as a number. It has a spelling, in case it is a name."""

    __slots__ = ()


def parse_number(cell: str, mark: str) -> float | None:
    """The cell's value where `mark` is the decimal mark; None if it is no number."""
    if isinstance(cell, Number):
        return float(cell)
    if len(cell) > _LONGEST:
        return None
    if ":" in cell:
        return parse_duration(cell)
    found = _DECORATED.fullmatch(unicodedata.normalize("NFKC", cell).strip().translate(_SIGNS))
    if not found or not _DIGITS[mark].fullmatch(found["digits"]):
        return None
    minuses = sum(map(bool, (found["open"], found["sign"] == "-", found["inner"], found["after"])))
    if minuses > 1:
        return None
    digits = re.sub(rf"[^0-9{mark}]", "", found["digits"]).replace(",", ".")
    value = float(digits + (found["power"] or "")) / (100 if found["unit"] == "%" else 1)
    return -value if minuses else value


def is_numeral(cell: str) -> bool:
    return any(parse_number(cell, mark) is not None for mark in ".,")


def are_choices(cells: Iterable[str]) -> bool:
    """Whether these are the boxes ticked in a form, as `2`, `1,3` and `3` are."""
    alone, later = set(), set()
    for cell in cells:
        first, *rest = parts = [part.strip() for part in cell.split(",")]
        if len(set(parts)) < len(parts) or not all(map(_CHOICE.fullmatch, parts)):
            return False
        later.update(rest)
        alone.update([] if rest else [first])
    return bool(alone & later)


def find_mark(cells: Iterable[str]) -> tuple[str | None, str | None]:
    """The decimal mark that these cells prove or, failing that, one that reads both ways."""
    doubtful = None
    votes = {".": 0, ",": 0}
    for cell in cells:
        if ("." in cell or "," in cell) and ":" not in cell and not isinstance(cell, Number):
            point, comma = parse_number(cell, "."), parse_number(cell, ",")
            if point is not None and comma is not None:
                # A comma is the more telling: 1.234 is plain enough in most files.
                doubtful = doubtful if doubtful and "," in doubtful else cell
            elif point is not None or comma is not None:
                votes["." if comma is None else ","] += 1
                if abs(votes["."] - votes[","]) >= 20:
                    break
    return (max(votes, key=votes.__getitem__), None) if any(votes.values()) else (None, doubtful)
