"""A device's file, followed while a logger appends to it or somebody rewrites it."""

import math
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from fedmocha.core.errors import InputError
from fedmocha.data.table import Table
from fedmocha.preprocessing.summary import fingerprint
from fedmocha.tables.declarations import Columns, read_columns
from fedmocha.tables.device import is_line_by_line, read_device
from fedmocha.tables.encodings import is_wide
from fedmocha.tables.layout import Request
from fedmocha.tables.overflows import check_overflows, has_overflows
from fedmocha.tables.pieces import check_times, joined, newest, read_long
from fedmocha.tables.streams import file_encoding, unreadable

_PRIMER_BYTES, _PRIMER_LINES = 2**13, 12
_BLOCK = 2**20
# A rewrite is waited out for so many looks, in case it is only half done.
_LOOKS_OF_PATIENCE = 4
# Of the time, the most that goes on making sure that the rows already read are as they were.
_CHECKING_SHARE = 0.02


class _Mark(NamedTuple):
    """How far a text file has been read, which is to the end of a line."""

    end: int
    crc: int
    last_bytes: bytes


class GrowingFile:
    def __init__(
        self,
        path: Path,
        *,
        label: str | None = None,
        ignore: Sequence[str] = (),
        columns: Columns = None,
        max_rows: int | None = None,
    ) -> None:
        self.path, self._max_rows = path, max_rows
        self._request = Request(label, ignore, columns=read_columns(columns))
        self._table: Table | None = None
        self._mark: _Mark | None = None
        self._seen: object = ()
        self._taken: object = ()
        self._restless = 0
        self._check_at, self._checked = -math.inf, True

    def read(self) -> Table:
        """Every row. A last line that has no end counts, unless it is no whole row."""
        self._seen = self._taken = self._stamp()
        try:
            return self._read_anew(growing=False)
        except InputError:
            if self._mark_at(self._size()) is None:
                with suppress(InputError):
                    return self._read_anew(growing=True)
            raise

    def poll(self) -> Table | None:
        """Every row, if the file has changed. One that cannot be read raises its error once."""
        before, stamp = self._seen, self._stamp()
        self._seen = stamp
        if stamp == self._taken and (self._checked or time.monotonic() < self._check_at):
            return None
        if stamp is not None and self._is_intact():
            self._taken = stamp
            with suppress(InputError):  # The whole file has the last word, and the row's number.
                return self._read_appended()
            return self._read_anew(growing=True)
        self._restless = 0 if stamp == before else self._restless + 1
        if 0 < self._restless < _LOOKS_OF_PATIENCE:
            return None
        self._taken, self._checked, self._mark = stamp, True, None
        return self._read_anew(growing=True) if self._restless else self.read()

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            files = sorted(self.path.rglob("*")) if self.path.is_dir() else [self.path]
            found = [each.stat() for each in files]
        except OSError:
            return None
        return tuple(n for s in found for n in (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns))

    def _size(self) -> int:
        return self.path.stat().st_size if self.path.is_file() else 0

    def _open(self) -> IO[bytes]:
        try:
            return self.path.open("rb")
        except OSError as error:
            raise unreadable(self.path, error) from error

    def _crc(self, start: int, end: int, crc: int = 0) -> int:
        with self._open() as file:
            file.seek(start)
            for at in range(start, end, _BLOCK):
                crc = zlib.crc32(file.read(min(_BLOCK, end - at)), crc)
        return crc

    def _ending(self, end: int, count: int) -> bytes:
        with self._open() as file:
            return file.read(end - file.seek(max(end - count, 0)))

    def _follows_lines(self) -> bool:
        return is_line_by_line(self.path) and not is_wide(self._ending(2, 2))

    def _last_line_end(self) -> int:
        tail = self._ending(size := self._size(), _BLOCK)
        return size - len(tail) + tail.rfind(b"\n") + 1 if b"\n" in tail else size

    def _mark_at(self, end: int, since: _Mark | None = None) -> _Mark | None:
        if not (self._follows_lines() and (last := self._ending(end, 256)).endswith(b"\n")):
            return None
        crc = self._crc(since.end, end, since.crc) if since else self._crc(0, end)
        return _Mark(end, crc, last)

    def _is_intact(self) -> bool:
        """Whether the file still starts with what has been read."""
        mark, start = self._mark, time.monotonic()
        if mark is None or self._ending(mark.end, len(mark.last_bytes)) != mark.last_bytes:
            return False
        self._checked = start >= self._check_at
        if self._checked:
            if self._crc(0, mark.end) != mark.crc:
                self._mark = None
            self._check_at = start + (time.monotonic() - start) / _CHECKING_SHARE
        return self._mark is not None

    def _read_anew(self, *, growing: bool) -> Table:
        request, mark = self._request, None
        if self._follows_lines():
            end = self._last_line_end() if growing else self._size()
            request, mark = replace(request, spans=((0, end),)), self._mark_at(end)
        self._table, self._mark = read_long(self.path, request, self._max_rows), mark
        return self._table

    def _read_appended(self) -> Table | None:
        """The new lines are read after the file's first few, which say how to read them."""
        held, mark, end = self._table, self._mark, self._last_line_end()
        assert held is not None and mark is not None
        if end <= mark.end:
            return None
        if not self._ending(end, end - mark.end).isascii():
            named = self._request.encoding
            if file_encoding(self.path, end, named) != file_encoding(self.path, mark.end, named):
                raise InputError("its new rows show another encoding")
        with self._open() as file:
            primer = len(b"".join(file.readlines(_PRIMER_BYTES)))
            primer += sum(len(file.readline()) for _ in range(_PRIMER_LINES))
        spans = (0, min(primer, mark.end)), (mark.end, end)
        known, both = (
            read_device(self.path, replace(self._request, spans=spans[:count])) for count in (1, 2)
        )
        if (both.names, list(both.text)) != (held.names, list(held.text)) or (
            type(both.target) is not type(held.target)
        ):
            raise InputError("its columns are not of the kinds that they were")
        fresh = check_times(both).take(slice(len(known), None))
        fresh = replace(fresh, unlabelled=both.unlabelled - known.unlabelled)
        if held.whole and has_overflows(fresh):
            raise InputError("a cell past the limit is judged among rows that are not held")
        if len(fresh):
            table = _Long.extend(held, fresh) if held.whole else joined([held, fresh])
            self._table = check_overflows(newest(table, self._max_rows))
        self._mark = self._mark_at(end, mark)
        return self._table


class _Long:
    """A long file's `Table.whole`, once rows have been appended. The old ones are read once."""

    def __init__(self, first: Callable[[Any], Table], later: Table, read: dict[str, Table]) -> None:
        self._first, self._later, self._read = first, later, read

    def __call__(self, cut: Any) -> Table:
        if (how := repr(cut)) not in self._read:
            self._read.clear()
            self._read[how] = self._first(cut)
        return joined([self._read[how], cut(self._later) if cut else self._later])

    @classmethod
    def extend(cls, held: Table, fresh: Table) -> Table:
        old = held.whole
        assert old is not None
        whole = (
            cls(old._first, joined([old._later, fresh]), old._read)
            if isinstance(old, cls)
            else cls(old, fresh, {})
        )
        return replace(held, whole=whole, digest=hash((held.digest, fingerprint(fresh, b""))))
