"""A device's file, followed while a logger appends to it or somebody rewrites it."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

from fedmocha.core.errors import InputError
from fedmocha.data.table import Table
from fedmocha.tables.declarations import Columns, read_columns
from fedmocha.tables.device import is_line_by_line, read_device
from fedmocha.tables.encodings import is_wide
from fedmocha.tables.layout import Request
from fedmocha.tables.pieces import Appended, check_times, last_rows, read_long, with_rows
from fedmocha.tables.streams import file_encoding, unreadable

_PRIMER_BYTES, _PRIMER_LINES = 2**13, 12
_BLOCK, _LAST_BYTES = 2**20, 256
# A rewrite is waited out for so many looks, in case it is only half done.
_LOOKS_OF_PATIENCE = 4


class _Mark(NamedTuple):
    """How far a text file has been read, which is to the end of a line."""

    end: int
    checksums: list[int]
    """Of each block up to there."""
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
        self._table: Table | Appended | None = None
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

    def poll(self) -> Table | Appended | None:
        """Every row, if the file has changed. One that cannot be read raises its error once."""
        before, stamp = self._seen, self._stamp()
        self._seen, changed = stamp, stamp != self._taken
        if not (changed or self._unchecked):
            return None
        if stamp is not None and self._is_intact(changed=changed):
            self._taken = stamp
            with suppress(InputError):  # The whole file has the last word, and the row's number.
                return self._read_appended() if changed else None
            return self._read_anew(growing=True)
        self._mark = None
        self._restless = 0 if stamp == before else self._restless + 1
        if 0 < self._restless < _LOOKS_OF_PATIENCE:
            return None
        self._taken, self._unchecked = stamp, 0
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

    def _ending(self, end: int, count: int) -> bytes:
        with self._open() as file:
            return file.read(end - file.seek(max(end - count, 0)))

    def _checksum(self, block: int, end: int) -> int:
        """Of as much of that block as lies before `end`."""
        stop = min((block + 1) * _BLOCK, end)
        return zlib.crc32(self._ending(stop, stop - block * _BLOCK))

    def _follows_lines(self) -> bool:
        return is_line_by_line(self.path) and not is_wide(self._ending(2, 2))

    def _last_line_end(self) -> int:
        tail = self._ending(size := self._size(), _BLOCK)
        return size - len(tail) + tail.rfind(b"\n") + 1 if b"\n" in tail else size

    def _mark_at(self, end: int, since: _Mark | None = None) -> _Mark | None:
        if not (self._follows_lines() and (last := self._ending(end, _LAST_BYTES)).endswith(b"\n")):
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
        if mark is None or self._ending(mark.end, len(mark.last_bytes)) != mark.last_bytes:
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

    def _read_anew(self, *, growing: bool) -> Table:
        request, mark = self._request, None
        if self._follows_lines():
            end = self._last_line_end() if growing else self._size()
            request, mark = replace(request, spans=((0, end),)), self._mark_at(end)
        table = read_long(self.path, request, self._max_rows)
        self._table, self._mark, self._primer = table, mark, None
        return table

    def _read_appended(self) -> Table | Appended | None:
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
        if self._primer is None or self._primer[0] != spans[0]:
            self._primer = spans[0], read_device(self.path, replace(self._request, spans=spans[:1]))
        known, both = self._primer[1], read_device(self.path, replace(self._request, spans=spans))
        fresh = last_rows(check_times(both), len(both) - len(known))
        fresh = replace(fresh, unlabelled=both.unlabelled - known.unlabelled)
        if len(fresh):
            self._table = with_rows(held, fresh, self._max_rows)
        self._mark = self._mark_at(end, mark)
        return self._table
