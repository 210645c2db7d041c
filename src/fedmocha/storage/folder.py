"""State folders: one process at a time, and secrets that only their owner can read."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.storage.atomic import replacing, sync_folder

SECRET_LENGTH = 43  # 256 bits in base64.


class FolderInUse(FedmochaError):
    pass


@contextmanager
def holding(folder: Path, patience: float = 1.0, *, private: bool = True) -> Iterator[None]:
    """Make the folder if need be, and lock it. The lock ends with the process, however it ends,
    and a forked child has no part in it."""
    lock = FileLock(folder / ".lock", mode=0o600, thread_local=False)
    try:
        new = [each for each in (folder, *folder.parents) if not each.exists()]
        folder.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
        for each in new:
            sync_folder(each.parent)
        # A process that was killed a moment ago may not have let go yet.
        lock.acquire(timeout=patience)
    except Timeout:
        raise FolderInUse(
            f"another fedmocha process is using {folder}: stop it, or give this one its own folder"
        ) from None
    except OSError as error:
        raise InputError(f"cannot use {folder} as a folder: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str, *, private: bool) -> None:
    """Leaves a file alone that already holds the text, which spares flash memory."""
    data = text.encode()
    if not (path.exists() and path.read_bytes() == data):
        with replacing(path, private=private) as file:
            file.write(data)


def read_or_create(path: Path, create: Callable[[], str]) -> str:
    """The text of a private file, which is on the disk before anyone can come to rely on it."""
    if not path.exists():
        write_text(path, create(), private=True)
    return path.read_text(encoding="utf-8", errors="replace")


def new_secret() -> str:
    return secrets.token_urlsafe(32)


def kept_secret(path: Path) -> str:
    secret = read_or_create(path, new_secret).strip()
    if len(secret) != SECRET_LENGTH or not secret.isascii():
        raise InputError(f"{path} is damaged: restore it, or delete it to have a new secret made")
    return secret
