"""The files in a device's state folder, besides its credential."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.snapshot import Snapshot
from fedmocha.device_agent.disclosures import Disclosures, Tallies
from fedmocha.models.model import Model
from fedmocha.storage.archive import read_archive, write_archive
from fedmocha.storage.model_file import read_model

STATE_FILE, MODEL_FILE, DISCLOSURES_FILE = "state.npz", "model.npz", "disclosed.npz"
_STATE = ("device state", 2)
LEDGER_FILE = "ledger.npz"
_DISCLOSURES = ("record of disclosures", 1)
_log = logging.getLogger(__name__)


def stored_state(folder: Path) -> Snapshot | None:
    return read_archive(path, *_STATE) if (path := folder / STATE_FILE).exists() else None


def saved_state(folder: Path) -> Snapshot | None:
    """Of a device without a privacy budget."""
    saved = stored_state(folder)
    if (folder / LEDGER_FILE).exists() or (saved and "private" in saved.values):
        raise InputError(
            f"{folder} is a private device's: give `epsilon=` as before, or its rows would be "
            "trained on without privacy"
        )
    return saved


def save_state(folder: Path, snapshot: Snapshot) -> None:
    write_archive(folder / STATE_FILE, *_STATE, snapshot, private=True)


def stored_disclosures(folder: Path) -> Disclosures:
    path = folder / DISCLOSURES_FILE

    def store(sets: Mapping[str, Tallies]) -> None:
        arrays = {str(i): each for i, each in enumerate(sets.values())}
        record = Snapshot({"parts": list(sets)}, arrays)
        try:
            write_archive(path, *_DISCLOSURES, record, private=True)
        except FedmochaError as error:
            # They are still known in memory, and are written with the next.
            _log.error("%s; the last good copy is intact, and work goes on", error)

    if not path.exists():
        return Disclosures(store=store)
    saved = read_archive(path, *_DISCLOSURES)
    parts = enumerate(saved.values["parts"])
    return Disclosures({part: saved.arrays[str(i)] for i, part in parts}, store)


def saved_model(folder: Path) -> Model | None:
    """One that is damaged is simply replaced by the next."""
    with suppress(InputError):
        return read_model(folder / MODEL_FILE)
    return None
