"""From a file to its lines, and the limits on what a small file may grow into."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from fedmocha.core.errors import InputError

MAX_LINE = 2**24  # Characters.
# A file may unpack to this many times its size, or to one of the two sizes below if that is more.
MAX_GROWTH = 200
FREE_TEXT = 64 * 2**20
FREE_ARRAYS = 512 * 2**20
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_SAMPLE_BYTES = 2**16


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
def open_lines(path: Path) -> Iterator[Iterator[str]]:
    unpack = _UNPACKERS.get(path.suffix.lower())
    try:
        with unpack(path) if unpack else path.open("rb") as file:
            if unpack:
                check_growth(path, file.seek(_allowance(path, FREE_TEXT) + 1), FREE_TEXT)
            # A pipe can be read only once.
            encoding = _encoding(file) if file.seekable() else "utf-8-sig"
            with io.TextIOWrapper(file, encoding, newline="") as text:
                yield _lines(path, text)
    except (OSError, EOFError, BadZipFile, lzma.LZMAError, zlib.error) as error:
        raise unreadable(path, error) from error
    except UnicodeError as error:
        raise InputError(
            f'{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as "CSV UTF-8" or .xlsx'
        ) from error


def _encoding(file: IO[bytes]) -> str:
    """Judged where the text first departs from ASCII, which may be far down."""
    file.seek(0)
    unbroken = 0
    while (sample := file.read(_SAMPLE_BYTES)) and sample.isascii() and unbroken <= MAX_LINE:
        unbroken = 0 if b"\n" in sample or b"\r" in sample else unbroken + len(sample)
    sample += file.read(_SAMPLE_BYTES)
    file.seek(0)
    if sample.isascii():
        return "utf-8"
    import chardet

    return chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"] or "utf-8"


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise InputError(f"{path}: row {number} is past the limit of {MAX_LINE:,} characters")
        yield line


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
