"""One file, watched while a logger appends to it or somebody rewrites it."""

import io
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from fedmocha.core.errors import InputError
from fedmocha.data.table import Table
from fedmocha.tables.device import is_line_by_line, read_device
from fedmocha.tables.encodings import is_wide
from fedmocha.tables.layout import Request
from fedmocha.tables.overflows import has_overflows
from fedmocha.tables.pieces import check_times, last_rows
from fedmocha.tables.readings import Reading, RowLimit, each_piece, read_newest
from fedmocha.tables.streams import file_encoding, skip_hole, unreadable

_PRIMER_BYTES, _PRIMER_LINES = 2**13, 12
_BLOCK, _LAST_BYTES = 2**20, 256
# A rewrite is waited out for so many looks, in case it is only half done.
_LOOKS_OF_PATIENCE = 4


class Change(Enum):
    NONE = auto()
    UNSETTLED = auto()
    """It is being rewritten."""
    REWRITTEN = auto()
    """It has to be read whole."""


class _Mark(NamedTuple):
    """How far a text file has been read, which is to the end of a line."""

    end: int
    checksums: list[int]
    """Of each block up to there."""
    last_bytes: bytes


class GrowingFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.modified = 0
        """When it was last written to, by its own stamp, as of the rows last read."""
        self.has_only_grown = False
        """At the last look, it still began with all that had been read."""
        self._request = Request()
        """As it was last read."""
        self._start = 0
        """Where its rows begin."""
        self._mark: _Mark | None = None
        self._primer: tuple[tuple[int, int], Table] | None = None
        """The span of its first few lines, and their rows."""
        self._seen: object = ()
        """The file's stamp at the last look."""
        self._taken: object = ()
        """Its stamp when it was last read."""
        self._restless = 0
        """For how many looks in a row it has been changing."""
        self._unchecked = self._next_block = 0
        """How many blocks are still to be checked since it last changed, and which is next."""

    def poll(self) -> Table | Change:
        """The rows that were appended, if that is all that has happened."""
        before, stamp = self._seen, self._stamp()
        self._seen, changed = stamp, stamp != self._taken
        if not (changed or self._unchecked):
            return Change.NONE
        self.has_only_grown = False
        with suppress(InputError):  # The whole file has the last word, and the row's number.
            if stamp and self._is_intact(changed=changed):
                self._taken, self._restless = stamp, _LOOKS_OF_PATIENCE
                self.has_only_grown = True
                fresh = self._read_appended() if changed else None
                self.modified, self._restless = _modified(stamp), 0
                return Change.NONE if fresh is None else fresh
        self.has_only_grown &= self._mark is not None and self._ends_as(self._mark)
        self._mark = None
        self._restless = 0 if stamp == before else self._restless + 1
        return Change.UNSETTLED if 0 < self._restless < _LOOKS_OF_PATIENCE else Change.REWRITTEN

    def read(self, request: Request, limit: RowLimit, *, open_line: bool) -> Reading | None:
        """With `open_line`, a last line that has no end counts, unless it is no whole row. None if
        the file was replaced meanwhile."""
        self._seen = self._taken = stamp = self._stamp()
        self._mark, self._primer, self._unchecked = None, None, 0
        try:
            reading = self._read_lines(request, limit, open_line)
        finally:
            if torn := (self._mark and not self._ends_as(self._mark)):
                self._mark, self._taken = None, ()
        self.modified = _modified(stamp or ())
        return None if torn else reading

    def distrust(self, error: InputError) -> None:
        """It is read whole when it next changes, or at the next look if the system refused it."""
        self._mark = None
        if getattr(error.__cause__, "errno", None):
            self._taken = ()

    def open_line(self) -> int:
        """A checksum of a last line that has no end, and 0 if there is none."""
        with suppress(InputError):
            if self._follows_lines():
                size = self._size()
                return zlib.crc32(self._ending(size, max(size - self._last_line_end(), 0)))
        return 0

    def rereader(self) -> Callable[[Callable[[Table], object]], bool]:
        """What hands over once more the rows that have been read so far, a piece at a time, or
        says that the file no longer has them."""
        request, mark, stamp = self._request, self._mark, self._taken
        if mark:
            request = replace(request, spans=((self._start, mark.end),))

        def reread(take: Callable[[Table], object]) -> bool:
            if intact := self._ends_as(mark) if mark else self._stamp() == stamp:
                each_piece(self.path, request, take)
            return intact

        return reread

    def _read_lines(self, request: Request, limit: RowLimit, open_line: bool) -> Reading:
        self._request = request
        if not self._follows_lines():
            return read_newest(self.path, request, limit)
        with self._open() as file:
            self._start = skip_hole(file)
        end = max(self._last_line_end(), self._start)
        if open_line and end < (size := self._size()):
            with suppress(InputError):
                self._request = replace(request, spans=((self._start, size),))
                return replace(read_newest(self.path, self._request, limit), open_line=True)
        self._request = replace(request, spans=((self._start, end),))
        mark = self._mark_at(end)
        reading = read_newest(self.path, self._request, limit)
        if reading.torn_start:
            self._request = replace(self._request, bad_lines=frozenset({1}))
        self._mark = mark
        return reading

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            files = sorted(self.path.rglob("*")) if self.path.is_dir() else [self.path]
            found = [each.stat() for each in files]
        except OSError:
            return None
        return tuple(n for s in found for n in (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns))

    def _size(self) -> int:
        with self._open() as file:
            return file.seek(0, io.SEEK_END)

    def _open(self) -> "io.BufferedReader[Any]":
        try:
            return self.path.open("rb")
        except OSError as error:
            raise unreadable(self.path, error) from error

    def _ending(self, end: int, count: int) -> bytes:
        with self._open() as file:
            return file.read(end - file.seek(max(end - count, 0)))

    def _ends_as(self, mark: _Mark) -> bool:
        with suppress(InputError):
            return self._ending(mark.end, len(mark.last_bytes)) == mark.last_bytes
        return False

    def _checksum(self, block: int, end: int) -> int:
        """Of as much of that block as lies before `end`."""
        stop = min((block + 1) * _BLOCK, end)
        return zlib.crc32(self._ending(stop, stop - block * _BLOCK))

    def _follows_lines(self) -> bool:
        if not is_line_by_line(self.path):
            return False
        start = self._ending(4, 4)
        return not (any(start) and is_wide(start))

    def _last_line_end(self) -> int:
        """Lines may also end in a carriage return alone, or be longer than a block."""
        tail = self._ending(size := self._size(), _BLOCK)
        if b"\n" in tail:
            return size - len(tail) + tail.rfind(b"\n") + 1
        line = tail.lstrip(b"\0")
        return size if b"\r" in line or len(line) == _BLOCK else size - len(line)

    def _mark_at(self, end: int, since: _Mark | None = None) -> _Mark | None:
        if not (last := self._ending(end, _LAST_BYTES)).endswith(b"\n"):
            return None
        checksums, start = (list(since.checksums), since.end) if since else ([], 0)
        with self._open() as file:
            file.seek(start)
            while start < end:
                count = min(_BLOCK - start % _BLOCK, end - start)
                so_far = checksums.pop() if start % _BLOCK else 0
                checksums.append(zlib.crc32(file.read(count), so_far))
                start += count
        return _Mark(end, checksums, last)

    def _is_intact(self, *, changed: bool) -> bool:
        """Whether the file still starts with what has been read. An edit that keeps its length may
        hide behind an append, so each look then checks one block, until all have had their turn."""
        mark = self._mark
        if mark is None or not self._ends_as(mark):
            return False
        size = self._size()
        if changed:
            self._unchecked = size // _BLOCK + 1
        for _ in range(self._unchecked if changed and size == mark.end else 1):
            block = self._next_block % len(mark.checksums)
            if self._checksum(block, mark.end) != mark.checksums[block]:
                return False
            self._unchecked, self._next_block = self._unchecked - 1, block + 1
        return True

    def _read_appended(self) -> Table | None:
        """The new lines are read after the file's first few, which say how to read them."""
        mark, end, request = self._mark, self._last_line_end(), self._request
        assert mark is not None
        if end <= mark.end:
            return None
        if end - mark.end > 8 * request.piece_cells:
            raise InputError("its new rows are too many to be read at once")
        if not self._ending(end, end - mark.end).isascii():
            named = request.encoding
            if file_encoding(self.path, end, named) != file_encoding(self.path, mark.end, named):
                raise InputError("its new rows show another encoding")
        with self._open() as file:
            primer = file.seek(self._start) + len(b"".join(file.readlines(_PRIMER_BYTES)))
            primer += sum(len(file.readline()) for _ in range(_PRIMER_LINES))
        spans = (self._start, min(primer, mark.end)), (mark.end, end)
        if self._primer is None or self._primer[0] != spans[0]:
            self._primer = spans[0], read_device(self.path, replace(request, spans=spans[:1]))
        known, both = self._primer[1], read_device(self.path, replace(request, spans=spans))
        moved = self._mark_at(end, mark)
        fresh = last_rows(check_times(both), max(len(both) - len(known), 0))
        if has_overflows(fresh):
            raise InputError("a cell past the limit is judged among all rows")
        if not self._ends_as(mark):
            raise InputError("it was replaced while it was read")
        self._mark = moved
        return replace(fresh, unlabelled=both.unlabelled - known.unlabelled) if len(fresh) else None


def _modified(stamp: tuple[int, ...]) -> int:
    return max(stamp[2::4], default=0)
