"""Replacing a file so that a crash or a full disk leaves the old one whole."""

import errno
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fedmocha.core.errors import FedmochaError

_IN_USE = (5, 32)  # What Windows says of a file that some program has open.
_PATIENCE_SECONDS = 1.0


def sync_folder(folder: Path) -> None:
    """Until this returns, a power cut may undo a rename in it. Windows cannot open a folder."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some shared folders have nothing to sync.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)


def spare_of(path: Path) -> Path:
    """A whole copy of the file, for as long as that is being overwritten."""
    return path.with_name(f".whole.{path.name}.draft")


def _put_in_place(draft: Path, path: Path) -> None:
    """Windows cannot replace a file that a reader has open, but can overwrite it."""
    spare = spare_of(path)
    if not _replace_once_free(draft, path):
        draft.replace(spare)
        with spare.open("rb") as whole, path.open("r+b") as file:
            shutil.copyfileobj(whole, file)
            file.truncate()
            os.fsync(file.fileno())
    with suppress(PermissionError):  # A reader may have turned to it.
        spare.unlink(missing_ok=True)


def _replace_once_free(draft: Path, path: Path) -> bool:
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            draft.replace(path)
            return True
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE:
                raise
        if time.monotonic() >= give_up_at:
            return False
        time.sleep(0.02)


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that takes `path`'s place once the block ends. One writer a path at a time.

    The draft's name is fixed, so that drafts left by killed processes do not pile up.
    """
    draft = path.with_name(f".{path.name}.draft")
    mode = 0o600 if private else 0o666
    try:
        draft.unlink(missing_ok=True)
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _put_in_place(draft, path)
        sync_folder(path.parent)
    except OSError as error:
        raise FedmochaError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if draft.exists():
            draft.unlink()
