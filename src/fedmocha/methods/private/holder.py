"""The holder of a device that has a privacy budget.

Whether it answers a message, and with what kind, follows from the messages, its declaration and its
budget alone. So a message is checked against those, and never against the rows. It has no least
number of rows, and never tells of new ones.
"""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

from fedmocha.core.errors import InputError, PeerError
from fedmocha.core.figures import count
from fedmocha.core.limits import LEAST_EPSILON, MOST_EPSILON
from fedmocha.core.snapshot import Snapshot
from fedmocha.data.table import Table
from fedmocha.device_agent.holder import Holder, Seat
from fedmocha.methods.private.budget import MOST_FEATURES, Budget
from fedmocha.methods.private.client import Account, PrivateClient, unit_of_privacy
from fedmocha.methods.private.declared import Declared, schema_for
from fedmocha.methods.private.keeper import Keeper
from fedmocha.methods.private.ledger import Ledger, Record
from fedmocha.methods.private.noise import Entropy, Noise
from fedmocha.methods.private.vouching import Word
from fedmocha.models.model import Basis, Model
from fedmocha.preprocessing.transform import Transform
from fedmocha.preprocessing.windows import parse_window
from fedmocha.protocol.messages import EvaluateRequest, Hello, Setup, Uplink
from fedmocha.protocol.outline import Features, Schema, Summary, Welcome
from fedmocha.tables.pieces import Appended, as_table

_log = logging.getLogger(__name__)


class PrivateHolder(Holder):
    fits_in_secret = True

    def __init__(
        self,
        name: str,
        table: Table | None,
        budget: Budget,
        *,
        window: str = "",
        positive: str | None = None,
        ledger: Ledger | None = None,
        record: Record = lambda _: None,
        take_word: Callable[[], Word | None] = lambda: None,
        model: Model | None = None,
        saved: Snapshot | None = None,
        entropy: Entropy = os.urandom,
    ) -> None:
        """`window` is the unit of privacy; without one, that is a row."""
        self.name, self._window, self._positive = name, window, positive
        self.account = Account(budget, ledger or Ledger(), record, Noise(entropy))
        if (spent_on := self.account.ledger.window) is not None and not _same_unit(
            spent_on, window
        ):
            raise InputError(
                f"this device's budget has been spent on {unit_of_privacy(spent_on)}, and as "
                f"{unit_of_privacy(window)} its rows would be spent twice: give it "
                f"{_window_option(spent_on)}"
            )
        self._take_word = take_word
        self._keeper = Keeper(model, saved.values.get("champion") if saved else None)
        self._declared: Declared | None = None
        self._summary: Summary | None = None
        self._doubted = False
        if table is not None:
            self._take(table)

    @property
    def model(self) -> Model | None:
        return self._keeper.model

    @property
    def caught_up(self) -> bool:
        return self._keeper.has_model

    def replace_table(self, table: Table | Appended) -> None:
        """Its own model takes the rows in at once. The fleet's does when the next batch opens."""
        self._take(as_table(table))
        self.model_revision += self._keeper.released is not None

    def forget(self) -> None:
        self._keeper.forget()
        self.model_revision += self._keeper.released is not None

    def cannot_read(self, error: InputError) -> None:
        _log.warning("keeping the rows as they were: %s", error)

    def refresh(self, read_rows: Callable[[], list[Uplink]]) -> list[Uplink]:
        # The word is taken first, so that it covers every row that was there when it was given.
        word = self._take_word()
        messages = read_rows()
        if word is not None:
            self.vouch(None if word == "all" else word)
        return messages

    def _take(self, table: Table) -> None:
        declared = Declared(table, self._window, self._positive)
        if self._declared and declared.columns != self._declared.columns:
            raise table.error("its columns have changed: start the device again to declare them")
        before, rows = self.account.rows, declared.protect(table)
        self.account.rows = rows
        self._keeper.take_rows(rows.rows)
        # Only its owner is told: a device that ended for this would tell of its rows.
        if self._window and not len(rows.rows) and (before is None or len(before.rows)):
            _log.warning(
                "no slot of %s has four rows or more, of one label. Dates such as 01/02/2024 are "
                "read only with `day_first` or a `format` in `columns=`",
                self._window,
            )
        self._declared = self._declared or declared
        self._tell_owner_of_doubt()

    def _tell_owner_of_doubt(self) -> None:
        spent = self.account.ledger.rows
        watching = spent.inherited or len(spent.watched)
        doubt = spent.doubt(self.account.rows) if self.account.rows and watching else ""
        if doubt and not self._doubted:
            _log.warning(
                "the device cannot tell which %s are new, since %s. It spends none of these on the "
                "fleet, unless you say which are with `fedmocha vouch`",
                unit_of_privacy(self._window),
                doubt,
            )
        self._doubted = bool(doubt)

    def vouch(self, last: int | None) -> None:
        """Its owner's word that so many of its last rows, or all unknown ones, were never spent."""
        if self.account.rows is None:
            return
        spent, new = self.account.ledger.rows.vouched(self.account.rows, last)
        self.account.keep(replace(self.account.ledger, rows=spent, introduced=True))
        self._doubted = False
        unit = "window" if self._window else "row"
        _log.info("on its owner's word, the next batch may have %s", count(new, unit))

    def hello(self) -> Hello:
        return Hello(self.name, 0, False, private=True)

    def accept(self, welcome: Welcome) -> None:
        if not (LEAST_EPSILON <= welcome.epsilon <= MOST_EPSILON and 1e-30 <= welcome.delta < 1):
            raise InputError(
                "this device has a privacy budget, and the fleet's job is not private: give the "
                "coordinator `epsilon=`"
            )
        if not _same_unit(welcome.window, self._window):
            raise InputError(
                f"this device's budget is for {unit_of_privacy(self._window)}, and the job has "
                f"{unit_of_privacy(welcome.window)}: if that is what you want to protect, "
                f"give the device {_window_option(welcome.window)}"
            )
        if self._declared is None:
            raise InputError("a private device needs some rows, to tell what its columns are")
        # The fleet matches windows by their spelling.
        self._summary = replace(self._declared.summary(welcome.positive), window=welcome.window)
        if not self.account.ledger.introduced:
            rows = replace(self.account.ledger.rows, inherited=welcome.returning)
            self.account.keep(replace(self.account.ledger, rows=rows, introduced=True))
            self._tell_owner_of_doubt()
        own = self.account.budget
        self.account.asked = Budget(
            min(own.epsilon, welcome.epsilon), min(own.delta, welcome.delta)
        )

    @classmethod
    def summaries(cls, holders: Sequence[Self], welcome: Welcome) -> list[Summary | None]:
        return [each._summary for each in holders]

    @classmethod
    def begin(
        cls, holders: Sequence[Self], schemas: Sequence[Schema], setup: Setup
    ) -> list[Seat | None]:
        return [each._seat(schema, setup) for each, schema in zip(holders, schemas, strict=True)]

    def _seat(self, schema: Schema, setup: Setup) -> Seat:
        assert self._summary is not None
        if (setup.method, setup.features) != ("private", Features("standard")):
            raise PeerError("the coordinator's stage is not a private one")
        transform = Transform(schema_for(self._summary, schema), setup.features)
        if not 0 < transform.inputs <= MOST_FEATURES:
            raise PeerError("the coordinator's stage is not a private one")
        return Seat(PrivateClient(setup, transform, self.account), 0)

    def keep(self, model: Model, offer: EvaluateRequest) -> bool:
        self._keeper.take_release(model, Basis(terms=offer.terms, settled=offer.settled))
        self.model_revision += 1
        return True

    def snapshot(self) -> Snapshot:
        return Snapshot({"private": True, "champion": self._keeper.state}, {})


def _same_unit(window: str, other: str) -> bool:
    return (window and parse_window(window)) == (other and parse_window(other))


def _window_option(window: str) -> str:
    return f"`window={window}`" if window else "no `window=`"
