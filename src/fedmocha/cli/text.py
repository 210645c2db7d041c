"""Others' text, made safe for a terminal."""

import re
from collections.abc import Sequence

from fedmocha.core.limits import is_printable

MOST_DEVICES_LISTED = 40
_KEYWORD = re.compile(r"`([a-z_1]+)=([^`]*)`")


def printable(text: str) -> str:
    """Blank whatever could start a line or an escape sequence, or reorder the rest."""
    return text if is_printable(text) else "".join(c if is_printable(c) else " " for c in text)


def with_flags(text: str) -> str:
    """Messages from below name an option as a keyword, `min_rows=`, which here is --min-rows."""
    return _KEYWORD.sub(lambda found: f"--{found[1].replace('_', '-')} {found[2]}".strip(), text)


def for_terminal(text: str) -> str:
    return printable(with_flags(text))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table of names and figures."""
    width = max(len(row[0]) for row in rows)
    return [row[0].ljust(width) + "".join(cell.rjust(12) for cell in row[1:]) for row in rows]
