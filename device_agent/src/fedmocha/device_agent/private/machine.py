"""A private device as a state machine. Of what it sends, only `Release.values` has seen a row.

Whether it answers a message, and with what kind, follows from the messages, its declaration and its
budget alone. So a message is checked against those, and never against the rows.
"""

import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fedmocha.core.arrays import Singles
from fedmocha.core.errors import InputError, PeerError
from fedmocha.core.figures import count
from fedmocha.core.limits import LEAST_EPSILON, MOST_EPSILON, check_device_name
from fedmocha.core.privacy import CENTRE, FIRST_GRADIENT, MOST_FEATURES, STEPS, Budget, sums_of
from fedmocha.core.snapshot import Snapshot
from fedmocha.data.table import Table
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.outlet import Outlet
from fedmocha.device_agent.private.declared import Declared, Protected, schema_for
from fedmocha.device_agent.private.finish import Finishing
from fedmocha.device_agent.private.ledger import Ledger, Record
from fedmocha.device_agent.private.mechanism import Batch, batch_of, release
from fedmocha.device_agent.private.noise import Entropy, Noise
from fedmocha.device_agent.request_checks import check_welcome
from fedmocha.models.model import Model, model_terms
from fedmocha.preprocessing.schema import outputs
from fedmocha.preprocessing.transform import Transform
from fedmocha.preprocessing.wellformed import check_schema
from fedmocha.preprocessing.windows import parse_window
from fedmocha.protocol.messages import (
    PROTOCOL_VERSION,
    Downlink,
    EvaluateRequest,
    EvaluateResult,
    FitRequest,
    FitResult,
    Frame,
    Hello,
    Query,
    Release,
    Setup,
    Uplink,
)
from fedmocha.protocol.outline import Features, Schema, Summary, Welcome

_NOTHING: Singles = np.empty(0, np.float32)
_ROUNDING = 1e-9
_log = logging.getLogger(__name__)


class PrivateAgent:
    """Has the methods of `Machine`. It has no least number of rows, and never tells of new ones."""

    held_back = False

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
        model: Model | None = None,
        entropy: Entropy = os.urandom,
        observe: Callable[[Uplink], object] | None = None,
    ) -> None:
        """`window` is the unit of privacy; without one, that is a row."""
        check_device_name(name)
        self.name, self.revision, self.model_revision = name, 0, 0
        self._budget, self._window, self._positive = budget, window, positive
        self._ledger, self._record = ledger or Ledger(), record
        if (spent_on := self._ledger.window) is not None and not _same_unit(spent_on, window):
            raise InputError(
                f"this device's budget has been spent on {_unit(spent_on)}, and as "
                f"{_unit(window)} its rows would be spent twice: give it {_window_option(spent_on)}"
            )
        self._noise, self._outlet = Noise(entropy), Outlet(observe=observe)
        self._declared: Declared | None = None
        self._rows: Protected | None = None
        self._asked: Budget | None = None
        self._summary: Summary | None = None
        self._schema: Schema | None = None
        self._setup: Setup | None = None
        self._transform: Transform | None = None
        self._frame: Frame | None = None
        self._batch: Batch | None = None
        self._stored_model = model
        self._finishing: Finishing | None = None
        self._doubted = False
        if table is not None:
            self._take(table)

    @property
    def model(self) -> Model | None:
        """Finished only when it is asked for. Ask on another thread than the one that replies, or
        the coordinator could time the fit."""
        finishing = self._finishing
        return finishing.model if finishing else self._stored_model

    @property
    def caught_up(self) -> bool:
        return self._finishing is not None or self._stored_model is not None

    def hello(self) -> Uplink:
        self._asked = self._schema = self._setup = None
        return self._outlet.release(Hello(PROTOCOL_VERSION, self.name, 0, False, private=True))[0]

    def replace_table(self, table: Table) -> list[Uplink]:
        """Its own model takes the rows in at once. The fleet's does when the next batch opens."""
        try:
            rows = self._take(table)
        except InputError as error:
            return self.cannot_read(error)
        if self._finishing:
            self._finishing = Finishing(self._finishing.released, rows.rows)
            self.model_revision += 1
        return []

    def _take(self, table: Table) -> Protected:
        declared = Declared(table, self._window, self._positive)
        if self._declared and declared.columns != self._declared.columns:
            raise table.error("its columns have changed: start the device again to declare them")
        before, self._rows = self._rows, declared.protect(table)
        # Only its owner is told: a device that ended for this would tell of its rows.
        if self._window and not len(self._rows.rows) and (before is None or len(before.rows)):
            _log.warning(
                "no slot of %s has four rows or more, of one label. Dates such as 01/02/2024 are "
                "read only with `day_first` or a `format` in `columns=`",
                self._window,
            )
        self._declared = self._declared or declared
        self._tell_owner_of_doubt()
        return self._rows

    def _tell_owner_of_doubt(self) -> None:
        spent = self._ledger.rows
        watching = spent.inherited or len(spent.watched)
        doubt = spent.doubt(self._rows) if self._rows and watching else ""
        if doubt and not self._doubted:
            _log.warning(
                "the device cannot tell which %s are new, since %s. It spends none of these on the "
                "fleet, unless you say which are with `fedmocha vouch`",
                _unit(self._window),
                doubt,
            )
        self._doubted = bool(doubt)

    def vouch(self, last: int | None) -> None:
        """Its owner's word that so many of its last rows, or all unknown ones, were never spent."""
        if self._rows is None:
            return
        spent, new = self._ledger.rows.vouched(self._rows, last)
        self._keep(replace(self._ledger, rows=spent, introduced=True))
        self._doubted = False
        unit = "window" if self._window else "row"
        _log.info("on its owner's word, the next batch may have %s", count(new, unit))

    def _keep(self, ledger: Ledger) -> None:
        self._record(ledger)
        self._ledger = ledger

    def cannot_read(self, error: InputError) -> list[Uplink]:
        _log.warning("keeping the rows as they were: %s", error)
        return []

    def snapshot(self) -> Snapshot:
        return Snapshot({"private": True}, {})

    def receive(self, message: Downlink, meter: Meter) -> list[Uplink]:
        return self._outlet.release(self._answer(message))

    def _answer(self, message: Downlink) -> Uplink | None:
        if isinstance(message, Welcome):
            return self._accept_welcome(message)
        if isinstance(message, Schema) and self._asked:
            self._schema = message
        elif isinstance(message, Setup) and self._schema:
            self._begin(message, self._schema)
        elif isinstance(message, FitRequest | EvaluateRequest) and self._setup and self._transform:
            if message.stage != self._setup.key:
                return None
            if isinstance(message, EvaluateRequest):
                return self._accept(message, self._setup, self._transform)
            if message.query is None:
                raise PeerError("an order is not a private one")
            return FitResult.carrying(
                message.id, release=self._spend(message.query, self._transform)
            )
        return None

    def _accept_welcome(self, welcome: Welcome) -> Summary | None:
        check_welcome(welcome)
        if not (LEAST_EPSILON <= welcome.epsilon <= MOST_EPSILON and 1e-30 <= welcome.delta < 1):
            raise InputError(
                "this device has a privacy budget, and the fleet's job is not private: give the "
                "coordinator `epsilon=`"
            )
        if not _same_unit(welcome.window, self._window):
            raise InputError(
                f"this device's budget is for {_unit(self._window)}, and the job has "
                f"{_unit(welcome.window)}: if that is what you want to protect, give the device "
                f"{_window_option(welcome.window)}"
            )
        if self._declared is None:
            raise InputError("a private device needs some rows, to tell what its columns are")
        # The fleet matches windows by their spelling.
        self._summary = replace(self._declared.summary(welcome.positive), window=welcome.window)
        if not self._ledger.introduced:
            rows = replace(self._ledger.rows, inherited=welcome.returning)
            self._keep(replace(self._ledger, rows=rows, introduced=True))
            self._tell_owner_of_doubt()
        own = self._budget
        self._asked = Budget(min(own.epsilon, welcome.epsilon), min(own.delta, welcome.delta))
        self._schema = self._setup = None
        return self._summary if welcome.wants_summary else None

    def _begin(self, setup: Setup, schema: Schema) -> None:
        check_schema(schema)
        assert self._summary is not None
        if (setup.method, setup.features) != ("private", Features("standard")):
            raise PeerError("the coordinator's stage is not a private one")
        transform = Transform(schema_for(self._summary, schema), setup.features)
        if not 0 < transform.inputs <= MOST_FEATURES:
            raise PeerError("the coordinator's stage is not a private one")
        self._setup, self._transform, self._frame, self._batch = setup, transform, None, None

    def _spend(self, query: Query, transform: Transform) -> Release:
        ledger, schema, terms = self._ledger, transform.schema, _digest(transform)
        frame = self._frame = query.frame or self._frame
        scores = outputs(schema)
        if frame and not _fits(frame, transform.size):
            raise PeerError("a query does not fit the stage that it names")
        if query.step not in range(STEPS) or query.batch < ledger.number:
            return self._report(query)
        if query.batch == ledger.number and terms != ledger.terms:
            return self._refuse(query, "on another job")
        if query.batch == ledger.number and query.step in ledger.sent:
            return self._report(query, ledger.sent[query.step])
        if frame is None:
            return self._report(query)
        if query.w.size != (scores * transform.size if query.step >= FIRST_GRADIENT else 0):
            raise PeerError("a query does not fit the stage that it names")
        if query.batch > ledger.number or self._batch is None or query.step == CENTRE:
            rows = self._rows
            assert rows is not None and self._asked is not None
            if query.batch > ledger.number:
                ledger = ledger.opened(query.batch, terms, self._asked, rows, query.carry)
            self._batch = batch_of(rows.rows.take(ledger.members(rows, query.step)), transform)
        sums = sums_of(query.step, transform.size, scores, regression=not schema.classes)
        share, rho = sum(each.share for each in sums), ledger.budget.rho
        # The budget may have been lowered since the batch was opened.
        if (ledger.spent + share) * rho > min(rho, self._budget.rho) * (1 + _ROUNDING):
            return self._refuse(query, "as far as it now goes")
        batch, self._batch = self._batch, None
        w = query.w.astype(np.float64).reshape(-1, transform.size)
        parts = [release(batch, each, frame, w, rho, self._noise) for each in sums]
        ledger = ledger.after(query.step, np.concatenate([_NOTHING, *parts]), share)
        self._keep(ledger)
        self._batch = None if query.step == CENTRE else batch
        if len(ledger.sent) == STEPS:
            _log.info(
                "the privacy budget of these rows is spent (epsilon %g, delta %g, for each of its "
                "%s): the device keeps its model, and new rows get a budget of their own",
                *ledger.budget,
                _unit(schema.window),
            )
        return self._report(query, ledger.sent[query.step])

    def _refuse(self, query: Query, how: str) -> Release:
        _log.warning("the privacy budget of these rows is spent, %s: it keeps its model", how)
        return replace(self._report(query), exhausted=True)

    def _report(self, query: Query, values: Singles | None = None) -> Release:
        ledger, step = self._ledger, -1 if values is None else query.step
        spent = min(ledger.spent, 1.0)
        return Release(
            ledger.number, step, _NOTHING if values is None else values, *ledger.budget, spent
        )

    def _accept(self, offer: EvaluateRequest, setup: Setup, transform: Transform) -> EvaluateResult:
        weights, scores = offer.weights.astype(np.float64), outputs(transform.schema)
        if weights.size != scores * transform.size or not np.isfinite(weights).all():
            raise PeerError("a model does not fit the stage that it names")
        released = Model(
            (self.name,),
            weights.reshape(1, scores, -1),
            adaptation=np.zeros(scores),
            privacy="released",
            **model_terms(transform.schema, setup),
        )
        assert self._rows is not None
        self._finishing = Finishing(released, self._rows.rows)
        self.model_revision += 1
        return EvaluateResult(offer.id, None, None)


def _digest(transform: Transform) -> str:
    schema = transform.schema
    words = schema.names, schema.text, schema.classes, schema.positive, schema.target_mean
    return hashlib.sha256(
        ascii(words).encode() + schema.means.tobytes() + schema.spreads.tobytes()
    ).hexdigest()


def _fits(frame: Frame, weights: int) -> bool:
    sizes = frame.centre.size + 1, frame.scale.size + 1, frame.basis.size
    return sizes == (weights, weights, frame.gains.size * weights) and frame.gains.size <= weights


def _same_unit(window: str, other: str) -> bool:
    return (window and parse_window(window)) == (other and parse_window(other))


def _window_option(window: str) -> str:
    return f"`window={window}`" if window else "no `window=`"


def _unit(window: str) -> str:
    return f"windows of {window}" if window else "rows"
