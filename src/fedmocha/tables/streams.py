"""From a file to its lines, and the limits on what a small file may grow into."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fedmocha.core.errors import InputError

MAX_LINE = 2**24  # Characters.
# A file may unpack to this many times its size, or to one of the two sizes below if that is more.
MAX_GROWTH = 200
FREE_TEXT = 64 * 2**20
FREE_ARRAYS = 512 * 2**20


@contextmanager
def open_lines(path: Path) -> Iterator[Iterator[str]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield _lines(path, file)
    except OSError as error:
        raise unreadable(path, error) from error
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text: save it as "CSV UTF-8" or .xlsx') from error


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise InputError(f"{path}: row {number} is past the limit of {MAX_LINE:,} characters")
        yield line


def allowance(path: Path, free: int) -> int:
    """The most bytes that this file may unpack to."""
    return max(free, MAX_GROWTH * path.stat().st_size)


def check_growth(path: Path, unpacked: int, free: int) -> None:
    if unpacked > allowance(path, free):
        raise InputError(
            f"{path} would unpack to over {free >> 20} MiB and over {MAX_GROWTH} times its size, "
            "which is the limit: if it is sound, save it as a CSV or .npz with no compression"
        )


def unreadable(path: Path, error: BaseException) -> InputError:
    return InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}")
