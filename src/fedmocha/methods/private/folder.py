"""A private device's holder, on its state folder."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedmocha.core.errors import InputError
from fedmocha.data.table import Table
from fedmocha.device_agent.link.credential import KEY_FILE
from fedmocha.device_agent.link.state import (
    LEDGER_FILE,
    MODEL_FILE,
    STATE_FILE,
    saved_model,
    stored_state,
)
from fedmocha.methods.private.budget import Budget
from fedmocha.methods.private.holder import PrivateHolder
from fedmocha.methods.private.ledger import Ledger, is_format_1, migrated
from fedmocha.methods.private.vouching import take_word
from fedmocha.storage.archive import read_archive, write_archive
from fedmocha.storage.model_file import write_model

_LEDGER = ("privacy ledger", 2)


def private_holder(
    folder: Path,
    name: str,
    table: Table | None,
    budget: Budget,
    window: str,
    positive: str | None,
) -> PrivateHolder:
    """Its ledger is made before its credential, so a credential without one has lost it."""

    def record(ledger: Ledger) -> None:
        write_archive(folder / LEDGER_FILE, *_LEDGER, ledger.snapshot(), private=True)

    if not (folder / LEDGER_FILE).exists():
        if any((folder / each).exists() for each in (KEY_FILE, STATE_FILE, MODEL_FILE)):
            raise InputError(
                f"{folder} has been a device's, and has no {LEDGER_FILE} to say what its rows have "
                "spent: restore that, or start a new folder with an invite for the same name"
            )
        record(Ledger())
    saved, model = read_archive(folder / LEDGER_FILE, *_LEDGER), saved_model(folder)
    ledger = Ledger.restore(migrated(saved, table, positive) if is_format_1(saved) else saved)
    if model and not model.privacy:
        write_model(folder / MODEL_FILE, model := replace(model, privacy="finished"))
    return PrivateHolder(
        name,
        table,
        budget,
        window=window,
        positive=positive,
        ledger=ledger,
        record=record,
        take_word=partial(take_word, folder),
        model=model,
        saved=stored_state(folder),
    )


def _stored_ledger(folder: Path) -> Ledger | None:
    """None too for one of format 1, which held no cells."""
    if not (folder / LEDGER_FILE).exists():
        return None
    saved = read_archive(folder / LEDGER_FILE, *_LEDGER)
    return None if is_format_1(saved) else Ledger.restore(saved)


def watches_rows(folder: Path) -> bool:
    """Whether the folder has a ledger that may hold the cells of rows."""
    ledger = _stored_ledger(folder)
    return ledger is not None and len(ledger.rows.watched) > 0


def change_ledger(folder: Path, change: Callable[[Ledger], Ledger]) -> None:
    """If there is one. No device may be running on the folder."""
    if ledger := _stored_ledger(folder):
        write_archive(folder / LEDGER_FILE, *_LEDGER, change(ledger).snapshot(), private=True)
