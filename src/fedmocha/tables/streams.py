"""From a file to its lines, and the limits on what a small file may grow into."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from fedmocha.core.errors import InputError
from fedmocha.tables.encodings import ASK_ENCODING, encoding_of, is_wide

MAX_LINE = 2**24  # Characters.
# A file may unpack to this many times its size, or to one of the two sizes below if that is more.
MAX_GROWTH = 200
FREE_TEXT = 64 * 2**20
FREE_ARRAYS = 512 * 2**20
_SAMPLE_BYTES = 2**18  # The encoding is told from this many.
_BLOCK = 2**16  # Characters.
_FAULTS = (OSError, EOFError, BadZipFile, lzma.LZMAError, zlib.error)
_USUAL_GROWTH = 16
_HOLE = bytes(4)  # Text in any encoding starts with fewer.


Spans = tuple[tuple[int, int], ...]
"""Where the parts of a text file that are to be read start and end, in bytes. None is all."""


class _Excerpt(io.FileIO):
    def __init__(self, path: Path, spans: Spans) -> None:
        super().__init__(path)
        self._spans = list(spans)

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)
        while self._spans and len(room):
            start, end = self._spans.pop(0)
            self.seek(start)
            count = super().readinto(room[: end - start]) or 0
            if 0 < count < end - start:
                self._spans.insert(0, (start + count, end))
            room = room[count:]
        return len(buffer) - len(room)


def _unzip(path: Path) -> IO[bytes]:
    with ZipFile(path) as archive:
        names = [each for each in archive.namelist() if not each.startswith("__MACOSX/")]
        if len(files := [each for each in names if not each.endswith("/")]) != 1:
            raise InputError(f"{path} holds {len(files):,} files, not one table: unpack it")
        try:
            return archive.open(files[0])
        except RuntimeError as error:  # A password, or an unknown method.
            raise unreadable(path, error) from error


_UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _unzip}


def unpacked(path: Path) -> Path:
    """The name that a compressed file would have if it were not."""
    return path.with_suffix("") if path.suffix.lower() in _UNPACKERS else path


@contextmanager
def open_lines(
    path: Path, spans: Spans = (), encoding: str = "", *, lenient: bool = False
) -> Iterator[Iterator[str]]:
    """`encoding` is the user's word for a file that is not UTF-8. With `lenient`, bytes that are
    no text spoil only their own cell."""
    errors = "replace" if lenient else "strict"
    try:
        with _open(path, spans) as file:
            start = file.peek()
            wide = is_wide(start) and encoding_of(start, encoding, str(path))
            # Latin-1 keeps each byte as it is, until a line needs the file's own encoding.
            with io.TextIOWrapper(file, wide or "latin-1", errors, newline="") as text:
                blocks = _blocks(path, text, _UNPACKERS.get(path.suffix.lower()))
                yield chain.from_iterable(
                    blocks if wide else _decoded(path, blocks, spans, encoding, errors)
                )
    except _FAULTS as error:
        raise unreadable(path, error) from error
    except UnicodeError as error:
        raise InputError(f"{path} is not text in one known encoding: {ASK_ENCODING}") from error


def _open(path: Path, spans: Spans) -> "io.BufferedReader[Any]":
    unpack = _UNPACKERS.get(path.suffix.lower())
    raw = unpack(path) if unpack else _Excerpt(path, spans) if spans else io.FileIO(path)
    file = io.BufferedReader(raw, _BLOCK)
    skip_hole(file)
    return file


def skip_hole(file: "io.BufferedReader[Any]") -> int:
    """Pass over the NULs that come first where a file was emptied under a logger that went on
    writing at its old place. Returns how many there were."""
    skipped = 0
    if file.peek().startswith(_HOLE):
        while count := len(block := file.peek()) - len(block.lstrip(b"\0")):
            skipped += len(file.read(count))
    return skipped


def first_bytes(path: Path, count: int) -> bytes:
    """Of what the file unpacks to."""
    try:
        with _open(path, ()) as file:
            return file.read(count)
    except _FAULTS as error:
        raise unreadable(path, error) from error


def file_encoding(path: Path, end: int | None = None, named: str = "") -> str | None:
    """The encoding, judged from the first line that is not ASCII up to the byte `end`."""
    with _open(path, () if end is None else ((0, end),)) as file:
        sample = b""
        while sample.isascii() and (block := file.read(_BLOCK)):
            sample = block + file.readline(MAX_LINE)
        sample += file.read(_SAMPLE_BYTES) + file.readline(MAX_LINE)
    return encoding_of(sample, named, str(path))


def _decoded(
    path: Path, blocks: Iterator[list[str]], spans: Spans, named: str, errors: str
) -> Iterator[list[str]]:
    encoding, count = None, 0
    for lines in blocks:
        if not all(map(str.isascii, lines)):
            # An excerpt is judged by the whole file, so that appended rows are read as the rest.
            encoding = encoding or file_encoding(path, spans[-1][1] if spans else None, named)
            if encoding is None and errors == "strict":
                raise UnicodeError
            raw = "".join(lines).encode("latin-1")
            try:
                text = raw.decode(encoding or "ascii", errors)
            except UnicodeDecodeError as error:
                row = count + len(error.object[: error.start + 1].splitlines())
                raise InputError(
                    f"{path}: row {row} is not {error.encoding}, as the rest is: correct it, "
                    f"{ASK_ENCODING}"
                ) from error
            lines = io.StringIO(text, newline="").readlines()
        count += len(lines)
        yield lines


def _blocks(path: Path, file: IO[str], unpack: Any) -> Iterator[list[str]]:
    """The lines, many at a time."""
    count, room = 0, min(_USUAL_GROWTH * path.stat().st_size, FREE_TEXT // 8)
    while block := file.read(_BLOCK):
        lines = io.StringIO(block, newline="").readlines()
        if not block.endswith("\n"):
            # After a carriage return, this is its line feed or else a line of its own.
            rest = file.readline(MAX_LINE + 1)
            if block.endswith("\r") and rest.strip("\n"):
                lines.append(rest)
            else:
                lines[-1] += rest
        count += len(lines)
        if len(lines[-1]) > MAX_LINE:
            raise InputError(f"{path}: row {count} is past the limit of {MAX_LINE:,} characters")
        room -= len(block) + len(lines[-1])
        if unpack and room < 0:
            # Measuring means unpacking twice, which an ordinary file is spared.
            with unpack(path) as again:
                check_growth(path, again.seek(_allowance(path, FREE_TEXT) + 1), FREE_TEXT)
            unpack = None
        yield lines


def _allowance(path: Path, free: int) -> int:
    """The most bytes that this file may unpack to."""
    return max(free, MAX_GROWTH * path.stat().st_size)


def check_growth(path: Path, size: int, free: int) -> None:
    if size > _allowance(path, free):
        raise InputError(
            f"{path} would unpack to over {free >> 20} MiB and over {MAX_GROWTH} times its size, "
            "which is the limit: if it is sound, save it as a CSV or .npz with no compression"
        )


def unreadable(path: Path, error: BaseException) -> InputError:
    return InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}")
