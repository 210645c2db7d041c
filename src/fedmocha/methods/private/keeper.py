"""A private device's model in use. It is fitted and judged apart from the device's messages,
since the coordinator could time that, and nothing of the outcome leaves."""

import threading
from dataclasses import replace
from typing import Any

from fedmocha.data.table import Table
from fedmocha.device_agent.champion import Challenger, Champion
from fedmocha.device_agent.data_version import HashedRows
from fedmocha.methods.private.finish import finished
from fedmocha.models.model import Basis, Model


class Keeper:
    """Only `model` takes any time, and only it waits for another thread."""

    def __init__(self, model: Model | None, saved: dict[str, Any] | None) -> None:
        self._champion, self._lock = Champion(model, saved), threading.Lock()
        self.state = saved
        """The champion's, as of the last fit."""
        self.released: Model | None = None
        """The fleet's last model."""
        self._offer = Basis()
        self._rows: Table | None = None
        self._forgets = self._changes = 0
        self._done = (0, 0)
        """How many of each `model` has dealt with."""

    def take_rows(self, rows: Table) -> None:
        self._rows = rows
        self._changes += 1

    def take_release(self, released: Model, offer: Basis) -> None:
        self.released, self._offer = released, offer
        self._changes += 1

    def forget(self) -> None:
        self._forgets += 1

    @property
    def has_model(self) -> bool:
        return self.released is not None or self._champion.model is not None

    @property
    def model(self) -> Model | None:
        with self._lock:
            due = self._forgets, self._changes
            if due[0] != self._done[0]:
                self._champion.forget()
            if due != self._done and self._rows is not None:
                self._fit(HashedRows(self._rows))
            self._done, model = due, self._champion.model
        # One that could not be finished may be published, and so must not say how many rows it had.
        return replace(model, basis=None) if model and model.privacy == "released" else model

    def _fit(self, rows: HashedRows) -> None:
        champion, released = self._champion, self.released
        champion.see(rows)
        tried = None
        # A model that wins its trial is fitted once more, with the rows that were withheld.
        while released and (span := champion.span()) != tried:
            start, end = tried = span
            model = finished(released, rows.span(start, end).table)
            basis = self._offer._replace(rows=end - start)
            champion.consider(Challenger(model, basis, len(rows) - end))
        self.state = champion.to_json()
