"""An owner's order to erase the rows that a device has kept, whether or not it is running.

The order is a file in the state folder. The device takes it away once it has obeyed.
"""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.data.table import Table
from fedmocha.device_agent.files.followed import FollowedRows, erase_kept_rows, rotated_rows
from fedmocha.device_agent.holder import Holder
from fedmocha.device_agent.link.daemon import Source
from fedmocha.device_agent.link.state import LEDGER_FILE, STATE_FILE, saved_state
from fedmocha.storage.folder import FolderInUse, holding, write_text
from fedmocha.storage.journal import JOURNAL_FILE, erase_journal
from fedmocha.storage.kept_rows import KEPT_FILE
from fedmocha.tables.pieces import Appended

_ORDER_FILE = "forget"
_PATIENCE_SECONDS = 660.0  # A device looks up only between rounds, and `max_work=` is 10 minutes.


def forget(folder: Path, wake: Callable[[], None] = lambda: None) -> None:
    """Returns once the rows are off the disk. `wake` hurries a device in this process."""
    from fedmocha.methods.private.folder import watches_rows

    _check_is_a_devices(folder)
    added = erase_journal(folder)
    write_text(folder / _ORDER_FILE, secrets.token_hex(8), private=True)
    wake()
    if added and not ((folder / KEPT_FILE).exists() or watches_rows(folder)):
        return
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while (folder / _ORDER_FILE).exists():
        with suppress(FolderInUse), holding(folder, patience=0.1):
            finish_forgetting(folder)
            return
        if time.monotonic() > give_up_at:
            raise FedmochaError(
                f"the device in {folder} is too busy to forget: it will when it can, or stop it "
                "and give the order again"
            )


def finish_forgetting(folder: Path) -> None:
    """Obey any order on the disk. For whoever holds the folder, before a device opens it."""
    if (folder / _ORDER_FILE).exists():
        from fedmocha.methods.private.dropping import after_forgetting
        from fedmocha.methods.private.folder import change_ledger

        gone = rotated_rows(folder) if _follows_files(folder) else None
        change_ledger(folder, lambda ledger: after_forgetting(ledger, gone))
        erase_kept_rows(folder)


def _follows_files(folder: Path) -> bool:
    return (folder / KEPT_FILE).exists() or not (folder / JOURNAL_FILE).exists()


def _check_is_a_devices(folder: Path) -> None:
    if any((folder / each).exists() for each in (KEPT_FILE, JOURNAL_FILE, LEDGER_FILE)):
        return
    with suppress(InputError):
        if (folder / STATE_FILE).exists() and saved_state(folder):
            return
    raise InputError(f"{folder} is not a device's state folder")


class Forgetful:
    """A device's source, which obeys such an order before it gives any more rows."""

    def __init__(
        self, source: Source, files: FollowedRows | None, holder: Holder, folder: Path
    ) -> None:
        self._source, self._files, self._holder = source, files, holder
        self._folder, self._order = folder.absolute(), folder.absolute() / _ORDER_FILE

    def poll(self) -> Table | Appended | None:
        if order := self._pending():
            self._obey()
            if self._pending() == order:
                self._order.unlink()
        return self._source.poll()

    def _pending(self) -> bytes:
        with suppress(FileNotFoundError):
            return self._order.read_bytes()
        return b""

    def _obey(self) -> None:
        from fedmocha.methods.private.dropping import after_forgetting
        from fedmocha.methods.private.holder import PrivateHolder

        if isinstance(self._holder, PrivateHolder):
            account, gone = self._holder.account, self._files.rotated() if self._files else None
            account.keep(after_forgetting(account.ledger, gone))
        if self._files:
            self._files.forget()
        else:
            erase_kept_rows(self._folder)  # It may once have followed a file.
        self._holder.forget()
