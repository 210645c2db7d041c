"""Which of the rotated files beside a device's own have been dealt with."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fedmocha.core.errors import InputError
from fedmocha.tables.file_names import age_order, without_copies
from fedmocha.tables.streams import first_bytes

_DIGEST_BYTES = 2**20
# A file that is being renamed may be missing from a listing, so those that have gone are
# remembered for a while.
_SPARE = 64


class Sibling(NamedTuple):
    path: Path
    stamp: str
    """Is the same after a renaming."""
    modified: int

    def is_unchanged(self) -> bool:
        """Rotation gives its name to the next."""
        return _found(self.path) == self


class Siblings:
    def __init__(self, saved: dict[str, str]) -> None:
        self._digests = saved
        """By their stamps. A digest is the same after compression too."""
        self._present: set[str] = set()

    def facts(self) -> Any:
        return self._digests

    def fresh(self, paths: Collection[Path]) -> list[Sibling]:
        """Those that are new or have changed, oldest first."""
        found = [sibling for each in without_copies(paths) if (sibling := _found(each))]
        self._present = {each.stamp for each in found}
        fresh = [each for each in found if each.stamp not in self._digests]
        return sorted(fresh, key=lambda each: age_order(each.path))

    def is_copy(self, sibling: Sibling) -> bool:
        """Whether it holds what one did that has been dealt with."""
        return _digest(sibling.path) in filter(None, self._digests.values())

    def note(self, sibling: Sibling) -> None:
        self._digests[sibling.stamp] = _digest(sibling.path)
        for stamp in [each for each in self._digests if each not in self._present][:-_SPARE]:
            del self._digests[stamp]


def _found(path: Path) -> Sibling | None:
    with suppress(OSError):
        status = path.stat()
        stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
        return Sibling(path, stamp, status.st_mtime_ns)
    return None


def _digest(path: Path) -> str:
    with suppress(InputError):
        return hashlib.sha256(first_bytes(path, _DIGEST_BYTES)).hexdigest()[:32]
    return ""
