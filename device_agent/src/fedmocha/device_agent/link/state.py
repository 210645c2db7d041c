"""The files in a device's state folder, besides its credential."""

from contextlib import suppress
from pathlib import Path

from fedmocha.core.errors import InputError
from fedmocha.core.model import Model
from fedmocha.core.privacy import Budget
from fedmocha.core.snapshot import Snapshot
from fedmocha.core.table import Table
from fedmocha.device_agent.link.credential import KEY_FILE
from fedmocha.device_agent.private.ledger import Ledger
from fedmocha.device_agent.private.machine import PrivateAgent
from fedmocha.storage.archive import read_archive, write_archive
from fedmocha.storage.model_file import read_model

STATE_FILE, MODEL_FILE, LEDGER_FILE = "state.npz", "model.npz", "ledger.npz"
_STATE, _LEDGER = ("device state", 2), ("privacy ledger", 1)


def saved_state(folder: Path) -> Snapshot | None:
    """Of a device without a privacy budget."""
    saved = read_archive(path, *_STATE) if (path := folder / STATE_FILE).exists() else None
    if (folder / LEDGER_FILE).exists() or (saved and "private" in saved.values):
        raise InputError(
            f"{folder} is a private device's: give `epsilon=` as before, or its rows would be "
            "trained on without privacy"
        )
    return saved


def save_state(folder: Path, snapshot: Snapshot) -> None:
    write_archive(folder / STATE_FILE, *_STATE, snapshot, private=True)


def saved_model(folder: Path) -> Model | None:
    """One that is damaged is simply replaced by the next."""
    with suppress(InputError):
        return read_model(folder / MODEL_FILE)
    return None


def private_agent(
    folder: Path, name: str, table: Table | None, budget: Budget, positive: str | None
) -> PrivateAgent:
    """Its ledger is made before its credential, so a credential without one has lost it."""

    def record(ledger: Ledger) -> None:
        write_archive(folder / LEDGER_FILE, *_LEDGER, ledger.snapshot(), private=True)

    if not (folder / LEDGER_FILE).exists():
        if any((folder / each).exists() for each in (KEY_FILE, STATE_FILE, MODEL_FILE)):
            raise InputError(
                f"{folder} has been a device's, and has no {LEDGER_FILE} to say what its rows have "
                "spent: restore that, or start a new folder with rows that were never sent"
            )
        record(Ledger())
    ledger = Ledger.restore(read_archive(folder / LEDGER_FILE, *_LEDGER))
    model = saved_model(folder)
    return PrivateAgent(
        name, table, budget, positive=positive, ledger=ledger, record=record, model=model
    )
