"""An owner's word that a private device's rows are new, on its way to the agent."""

from pathlib import Path
from typing import Literal

from fedmocha.core.errors import InputError
from fedmocha.device_agent.link.state import LEDGER_FILE
from fedmocha.storage.folder import write_text

Word = Literal["all"] | int
_WORD_FILE = "vouched"


def give_word(folder: Path, last: Word) -> None:
    """For so many of the last rows, or for all. The agent need not be running."""
    if not (folder / LEDGER_FILE).exists():
        raise InputError(f"{folder} is not a private device's state folder: it has no ledger")
    write_text(folder / _WORD_FILE, str(last), private=True)


def take_word(folder: Path) -> Word | None:
    """It counts once, so that it cannot come to cover a later file."""
    if not (path := folder / _WORD_FILE).exists():
        return None
    last = path.read_bytes()
    path.unlink()
    return int(last) if last.isdigit() else "all" if last == b"all" else None
