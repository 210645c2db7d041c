"""A private device as a state machine. Of what it sends, only `Release.values` has seen a row."""

import hashlib
import logging
import math
import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fedmocha.core.arrays import Array, Singles
from fedmocha.core.errors import InputError, PeerError
from fedmocha.core.kinds.time import gives_inputs
from fedmocha.core.limits import LEAST_EPSILON, check_device_name
from fedmocha.core.messages import (
    PROTOCOL_VERSION,
    Downlink,
    Frame,
    Hello,
    Offer,
    Order,
    Query,
    Receipt,
    Release,
    Reply,
    Setup,
    Uplink,
)
from fedmocha.core.model import Model, model_terms
from fedmocha.core.outline import Features, Schema, Summary, Welcome
from fedmocha.core.privacy import FIRST_GRADIENT, MOST_FEATURES, STEPS, Budget, sums_of
from fedmocha.core.schema import outputs
from fedmocha.core.snapshot import Snapshot
from fedmocha.core.table import Table
from fedmocha.core.transform import Transform
from fedmocha.core.wellformed import check_schema
from fedmocha.core.windows import parse_window
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.outlet import Outlet
from fedmocha.device_agent.private.declared import Protected, outline, protected_in
from fedmocha.device_agent.private.finish import finish
from fedmocha.device_agent.private.ledger import Ledger, Record
from fedmocha.device_agent.private.mechanism import Batch, release
from fedmocha.device_agent.private.noise import Entropy, Noise
from fedmocha.device_agent.request_checks import check_welcome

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
        positive: str | None = None,
        ledger: Ledger | None = None,
        record: Record = lambda _: None,
        model: Model | None = None,
        entropy: Entropy = os.urandom,
        observe: Callable[[Uplink], object] | None = None,
    ) -> None:
        check_device_name(name)
        self.name, self.revision, self.model_revision = name, 0, 0
        self._budget, self._positive, self._table = budget, positive, table
        self._ledger, self._record = ledger or Ledger(), record
        self._noise, self._outlet = Noise(entropy), Outlet(observe=observe)
        self._asked: Budget | None = None
        self._summary: Summary | None = None
        self._schema: Schema | None = None
        self._setup: Setup | None = None
        self._transform: Transform | None = None
        self._frame: Frame | None = None
        self._batch: Batch | None = None
        self._model = model
        self._fleets: Model | None = None
        if table is not None:
            outline(table, "", positive)

    @property
    def model(self) -> Model | None:
        """Finished only when it is asked for, which a simulation never does."""
        if self._model is None and (fleets := self._fleets):
            self._model = fleets
            if self._table is not None:
                batch = _batch(self._protected().rows, fleets.transform)
                if len(batch.inputs):
                    self._model = replace(fleets, weights=finish(batch, fleets.weights[0])[None])
        return self._model

    @property
    def caught_up(self) -> bool:
        return self._model is not None or self._fleets is not None

    def hello(self) -> Uplink:
        self._asked = self._schema = self._setup = None
        return self._outlet.release(Hello(PROTOCOL_VERSION, self.name, 0, False, private=True))[0]

    def replace_table(self, table: Table) -> list[Uplink]:
        """Its own model takes the rows in at once. The fleet's does when the next batch opens."""
        try:
            outline(table, "", self._positive)
        except InputError as error:
            return self.cannot_read(error)
        self._table = table
        if self._fleets:
            self._model, self.model_revision = None, self.model_revision + 1
        return []

    def cannot_read(self, error: InputError) -> list[Uplink]:
        _log.warning("keeping the rows as they were: %s", error)
        return []

    def snapshot(self) -> Snapshot:
        return Snapshot({"private": True}, {})

    def receive(self, message: Downlink, meter: Meter) -> list[Uplink]:
        return self._outlet.release(self._answer(message))

    def _answer(self, message: Downlink) -> Uplink | None:
        if isinstance(message, Welcome):
            return self._settle_in(message)
        if isinstance(message, Schema) and self._asked:
            self._schema = message
        elif isinstance(message, Setup) and self._schema:
            self._begin(message, self._schema)
        elif isinstance(message, Order | Offer) and self._setup and self._transform:
            if message.stage != self._setup.key:
                return None
            if isinstance(message, Offer):
                return self._accept(message, self._setup, self._transform)
            if message.query is None:
                raise PeerError("an order is not a private one")
            return Reply.carrying(message.id, release=self._spend(message.query, self._transform))
        return None

    def _settle_in(self, welcome: Welcome) -> Summary | None:
        check_welcome(welcome)
        if not (LEAST_EPSILON <= welcome.epsilon < math.inf and 1e-30 <= welcome.delta < 1):
            raise InputError(
                "this device has a privacy budget, and the fleet's job is not private: give the "
                "coordinator `epsilon=`"
            )
        if welcome.window and parse_window(welcome.window).rows:
            raise PeerError("private windows are cut by the clock, and the job's are in rows")
        if self._ledger.window not in (None, welcome.window):
            raise InputError(
                f"this device's budget has been spent on {_unit(self._ledger.window or '')}, and "
                f"the job has {_unit(welcome.window)}: its rows would be spent twice"
            )
        if self._table is None:
            raise InputError("a private device needs some rows, to tell what its columns are")
        self._summary = outline(self._table, welcome.window, self._positive or welcome.positive)
        own = self._budget
        self._asked = Budget(min(own.epsilon, welcome.epsilon), min(own.delta, welcome.delta))
        self._schema = self._setup = None
        return self._summary if welcome.wants_summary else None

    def _begin(self, setup: Setup, schema: Schema) -> None:
        check_schema(schema)
        summary = self._summary
        assert summary is not None
        if not (
            (setup.method, setup.features) == ("private", Features("standard"))
            and (schema.window, bool(schema.classes)) == (summary.window, bool(summary.classes))
            and not (schema.prose or schema.units or any(map(gives_inputs, schema.times)))
            and 0 < (transform := Transform(schema, setup.features)).inputs <= MOST_FEATURES
        ):
            raise PeerError("the coordinator's stage is not a private one")
        self._setup, self._transform, self._frame, self._batch = setup, transform, None, None

    def _protected(self) -> Protected:
        assert self._table is not None and self._summary is not None
        return protected_in(self._table, self._summary.window, classes=bool(self._summary.classes))

    def _spend(self, query: Query, transform: Transform) -> Release:
        ledger, schema, terms = self._ledger, transform.schema, _digest(transform)
        frame = self._frame = query.frame or self._frame
        count = outputs(schema)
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
        if query.w.size != (count * transform.size if query.step >= FIRST_GRADIENT else 0):
            raise PeerError("a query does not fit the stage that it names")
        if query.batch > ledger.number or self._batch is None:
            rows, marks = self._protected()
            if query.batch > ledger.number:
                assert self._asked is not None
                ledger = ledger.opened(query.batch, terms, self._asked, schema.window, marks)
            self._batch = _batch(rows.take(ledger.members(marks)), transform)
        sums = sums_of(query.step, transform.size, count, quantity=not schema.classes)
        share, rho = sum(each.share for each in sums), ledger.budget.rho
        # The budget may have been lowered since the batch was opened.
        if (ledger.spent + share) * rho > min(rho, self._budget.rho) * (1 + _ROUNDING):
            return self._refuse(query, "as far as it now goes")
        batch, self._batch = self._batch, None
        w = query.w.astype(np.float64).reshape(-1, transform.size)
        parts = [release(batch, each, frame, w, rho, self._noise) for each in sums]
        ledger = ledger.after(query.step, np.concatenate([_NOTHING, *parts]), share)
        self._record(ledger)
        self._ledger, self._batch = ledger, batch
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

    def _accept(self, offer: Offer, setup: Setup, transform: Transform) -> Receipt:
        weights, count = offer.weights.astype(np.float64), outputs(transform.schema)
        if weights.size != count * transform.size or not np.isfinite(weights).all():
            raise PeerError("a model does not fit the stage that it names")
        terms = model_terms(transform.schema, setup)
        fleets = Model(
            (self.name,), weights.reshape(1, count, -1), adaptation=np.zeros(count), **terms
        )
        self._fleets, self._model, self.model_revision = fleets, None, self.model_revision + 1
        return Receipt(offer.id, None, None)


def _batch(rows: Table, transform: Transform) -> Batch:
    known = transform.labelled(rows)
    which = None if known is None else np.flatnonzero(known)
    with np.errstate(all="ignore"):
        inputs: Array = transform.rows(rows, which).matrix[:, :-1].astype(np.float64)
        return Batch(inputs, transform.targets(rows, which).T, not transform.schema.classes)


def _digest(transform: Transform) -> str:
    schema = transform.schema
    words = schema.names, schema.text, schema.classes, schema.positive, schema.target_mean
    return hashlib.sha256(
        ascii(words).encode() + schema.means.tobytes() + schema.spreads.tobytes()
    ).hexdigest()


def _fits(frame: Frame, weights: int) -> bool:
    sizes = frame.centre.size + 1, frame.scale.size + 1, frame.basis.size
    return sizes == (weights, weights, frame.gains.size * weights) and frame.gains.size <= weights


def _unit(window: str) -> str:
    return f"windows of {window}" if window else "rows"
