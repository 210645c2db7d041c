"""One pass over a whole file, which holds on to no more of its rows than there is room for."""

import logging
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from fedmocha.core.errors import InputError
from fedmocha.core.words import listing, quote
from fedmocha.data.row_hashes import NO_HASHES, RowHashes, row_hashes
from fedmocha.data.table import Table
from fedmocha.tables.device import JSON_LINES, read_device
from fedmocha.tables.layout import NoRowsError, Request
from fedmocha.tables.pieces import check_times, last_rows
from fedmocha.tables.shaping import labelled
from fedmocha.tables.streams import unpacked

RowLimit = Callable[[Table], int]
"""How many rows like these may be held."""

START_ROWS = 16
_MOST_BAD_LINES = 20
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    pieces: list[Table]
    """The file's newest labelled rows."""
    count: int
    """Of all of them."""
    start: RowHashes
    """Of its first few."""
    open_line: bool = False
    """The last row comes from a line that has no end."""
    torn_start: bool = False
    """The first line was left out."""


def each_piece(path: Path, request: Request, take: Callable[[Table], object]) -> None:
    """Hand over the file's labelled rows, a long file's in pieces."""

    def checked(piece: Table) -> None:
        if len(piece := labelled(piece)):
            take(check_times(piece))

    checked(read_device(path, replace(request, sink=checked)))


class Newest:
    """Takes rows a piece at a time, and holds on to the last of them."""

    def __init__(self, limit: RowLimit) -> None:
        self.pieces: deque[Table] = deque()
        self.count = self.held = 0
        self.start = NO_HASHES
        self._limit = limit

    def take(self, piece: Table) -> None:
        if not self.count:
            self.start = row_hashes(piece.take(slice(START_ROWS)))
        pieces, most = self.pieces, self._limit(piece)
        pieces.append(piece)
        self.count, self.held = self.count + len(piece), self.held + len(piece)
        while len(pieces) > 1 and self.held - len(pieces[0]) >= most:
            self.held -= len(pieces.popleft())
        if self.held > most:
            pieces[0], self.held = last_rows(pieces[0], len(pieces[0]) - self.held + most), most


def read_newest(path: Path, request: Request, limit: RowLimit) -> Reading:
    """The whole file is checked."""
    newest = Newest(limit)
    try:
        each_piece(path, request, newest.take)
    except InputError as error:
        if not (_line_of(error) == 1 and _may_start_torn(path, request)):
            raise
        bad = frozenset({1, *(request.bad_lines or ())})
        reading = read_newest(path, replace(request, bad_lines=bad), limit)
        _log.warning("%s: its first line is taken for half of one, and is left out", path)
        return replace(reading, torn_start=True)
    if not newest.count:
        raise NoRowsError(f"{path}: no row has a label in {quote(request.target)}")
    request.check_found(path)
    return Reading(list(newest.pieces), newest.count, newest.start)


def _may_start_torn(path: Path, request: Request) -> bool:
    """A logger that was cut off in the middle of a line writes the rest of it first."""
    headless = (request.suffix or unpacked(path).suffix.lower()) in JSON_LINES
    known = request.header is not None and (headless or bool(request.header.cells))
    return known and request.rotated and 1 not in (request.bad_lines or ())


def salvage(path: Path, request: Request, limit: RowLimit) -> Reading:
    """Of a file that was rotated away, and that nobody will mend: all but a few bad lines."""
    bad: list[int] = []
    while True:
        try:
            reading = read_newest(path, replace(request, bad_lines=frozenset(bad)), limit)
        except InputError as error:
            if (line := _line_of(error)) is None or line in bad or len(bad) == _MOST_BAD_LINES:
                raise
            bad.append(line)
        else:
            if bad:
                rows = listing(list(map(str, sorted(bad))))
                _log.warning("%s: left out, since they cannot be read: rows %s", path, rows)
            return reading


def _line_of(error: InputError) -> int | None:
    found = re.search(r": row ([0-9]+)\b", str(error))
    return int(found[1]) if found else None
