"""A device as a state machine: a message goes in, the messages to send come out."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.errors import PeerError
from fedmocha.core.limits import check_device_name
from fedmocha.core.messages import (
    PROTOCOL_VERSION,
    Downlink,
    Features,
    Hello,
    Offer,
    Order,
    Receipt,
    Schema,
    Scores,
    Stage,
    Uplink,
    Welcome,
)
from fedmocha.core.metrics import score
from fedmocha.core.model import Model
from fedmocha.core.rows import Rows
from fedmocha.core.schema import check_schema
from fedmocha.core.snapshot import Snapshot
from fedmocha.core.summary import fingerprint, summarize
from fedmocha.core.table import Table
from fedmocha.core.transform import Transform
from fedmocha.device_agent.demands import check_stage, check_welcome
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.refine import refine
from fedmocha.device_agent.solver import Solver
from fedmocha.device_agent.splits import assign_folds, hold_out
from fedmocha.device_agent.work import Work


def _transform(schema: Schema, features: Features) -> Transform:
    check_schema(schema)
    return Transform(schema, features)


@dataclass(frozen=True)
class Workshop:
    """How an agent gets its tools. A simulation shares transforms, and has solvers of its own."""

    solver: Callable[[Rows], Solver] = Solver
    transform: Callable[[Schema, Features], Transform] = _transform


class Agent:
    _transform: Transform

    def __init__(
        self,
        name: str,
        table: Table,
        nonce: int,
        *,
        positive: str | None = None,
        min_rows: int = 0,
        max_memory: float = math.inf,
        saved: Snapshot | None = None,
        salt: bytes | None = None,
        workshop: Workshop = Workshop(),
    ) -> None:
        """`nonce` is 31 random bits, new at each start. `salt` hides the rows' fingerprint."""
        check_device_name(name)
        self.name, self.model_revision, self.revision = name, 0, 0
        self._positive, self._min_rows, self._max_memory = positive, min_rows, max_memory
        self._workshop, self._last_state, self._saved = workshop, nonce << 32, saved
        self._salt = (
            bytes.fromhex(saved.values["salt"]) if saved else salt or secrets.token_bytes(16)
        )
        self._kept: tuple[Transform, Stage, Array, Array] | None = None
        self._refined: Model | None = None
        self._last_offer = 0
        self._load(table)

    def _load(self, table: Table) -> None:
        self._table, self._version = table, fingerprint(table, self._salt)
        self.held_back = len(table) < self._min_rows
        self._welcome: Welcome | None = None
        self._schema: Schema | None = None
        self._work: Work | None = None
        self._solver: Solver | None = None
        self._last_order = 0

    def hello(self) -> Hello:
        """The first message of each stream."""
        self._schema = None
        return Hello(PROTOCOL_VERSION, self.name, self._version, self.held_back)

    def replace_table(self, table: Table) -> list[Uplink]:
        if fingerprint(table, self._salt) == self._version:
            return []
        self._load(table)
        self.revision += 1
        return [self.hello()]

    def receive(self, message: Downlink, meter: Meter) -> list[Uplink]:
        """May compute for as long as `meter` lets it. A Goodbye is the driver's to act on."""
        if isinstance(message, Order):
            return self._obey(message, meter)
        if isinstance(message, Offer):
            return self._accept(message)
        if isinstance(message, Welcome):
            return self._settle_in(message)
        # What was on its way before a Hello is of no use until the Welcome that answers it.
        if isinstance(message, Schema) and self._welcome:
            self._schema = message
        elif isinstance(message, Stage) and self._schema:
            self._begin(message, self._schema)
        return []

    def _settle_in(self, welcome: Welcome) -> list[Uplink]:
        check_welcome(welcome)
        self._welcome, self._schema = welcome, None
        self._train, self._test = hold_out(
            len(self._table), welcome.test_fraction, self._min_rows, welcome.seed, self.name
        )
        if self.held_back or not welcome.wants_summary:
            return []
        positive = welcome.positive if self._positive is None else self._positive
        return [
            summarize(
                self._table,
                self._train,
                positive=positive,
                target=welcome.target,
                spreads=welcome.wants_spreads,
            )
        ]

    def _begin(self, stage: Stage, schema: Schema) -> None:
        before = self._work
        if before is not None and before.stage.key == stage.key:
            return
        assert self._welcome is not None
        transform = self._workshop.transform(schema, stage.features)
        check_stage(stage, transform, self._table, self._max_memory)
        same_rows = before is not None and self._solver is not None
        same_rows = same_rows and schema is self._transform.schema
        same_rows = same_rows and stage.features == self._transform.features
        warm = before.latest() if before and same_rows and max(stage.parents) >= 0 else None
        self._work = before = None
        if not same_rows or self._solver is None:
            self._solver = None  # Frees the old design matrix before the new one is made.
            self._solver = self._workshop.solver(transform.rows(self._table, self._train))
            self._targets = transform.targets(self._table, self._train)
        self._transform, fold = transform, None
        if max(stage.held_out) >= 0:
            fold = assign_folds(self._targets, stage.folds, self._welcome.seed, self.name)
        self._work = Work(stage, schema, self._solver, self._targets, fold, transform.size)
        if warm is not None:
            self._work.inherit(warm)
        saved, self._saved = self._saved, None
        if saved and (saved.values["data"], saved.values["stage"]) == (self._version, stage.key):
            self._work.restore(saved.arrays)

    def _obey(self, order: Order, meter: Meter) -> list[Uplink]:
        work = self._work
        if work is None or self.held_back or order.stage != work.stage.key:
            return []
        # Ids rise within one run of the coordinator, so this order is a repeat or was overtaken.
        if order.id <= self._last_order and order.id >> 32 == self._last_order >> 32:
            return []
        self._last_order = order.id
        self._last_state += 1
        self.revision += 1
        assert self._welcome is not None
        return [work.answer(order, self._last_state, meter, self._welcome.seed + self.revision)]

    def _accept(self, offer: Offer) -> list[Uplink]:
        work = self._work
        if work is None or self._solver is None or offer.stage != work.stage.key:
            return []
        outputs, transform = len(self._targets), self._transform
        weights, freedom = offer.weights.astype(np.float64), offer.freedom.astype(np.float64)
        if weights.size != outputs * transform.size or freedom.size not in (0, outputs):
            raise PeerError("a model does not fit the stage that it names")
        if not math.isfinite(weights.sum() + freedom.sum()):
            raise PeerError("a model holds NaN or infinity")
        weights = weights.reshape(outputs, -1)
        if offer.keep and not self._overtaken(offer):
            self._kept = (transform, work.stage, weights, freedom)
            self._refined = refine(self._model(), self._table, self.name) if freedom.size else None
            self.model_revision += 1
        if self.held_back or freedom.size:
            return [Receipt(offer.id, None, None)]
        train = score(self._solver.scores(weights), self._targets, bool(transform.schema.classes))
        return [Receipt(offer.id, train, self._score_on(self._test, weights))]

    def _overtaken(self, offer: Offer) -> bool:
        last, self._last_offer = self._last_offer, offer.id
        if offer.id < last and offer.id >> 32 == last >> 32:
            self._last_offer = last
            return True
        return False

    def _score_on(self, which: Indices | None, weights: Array) -> Scores | None:
        if which is None:
            return None
        transform = self._transform
        scores = transform.rows(self._table, which).scores(weights)
        return score(scores, transform.targets(self._table, which), bool(transform.schema.classes))

    @property
    def model(self) -> Model | None:
        """The last that the coordinator offered for keeping."""
        return self._kept and (self._refined or self._model())

    def _model(self) -> Model:
        assert self._kept is not None
        transform, stage, weights, freedom = self._kept
        return Model(
            devices=(self.name,),
            weights=weights[None],
            schema=transform.schema,
            features=stage.features,
            loss=stage.loss,
            loss_width=stage.loss_width,
            weighting=stage.weighting,
            balanced=stage.balanced,
            freedom=freedom if freedom.size else np.zeros(len(weights)),
        )

    def snapshot(self) -> Snapshot:
        if self._work is None and self._saved is not None:
            return self._saved
        key = self._work.stage.key if self._work else None
        values = {"salt": self._salt.hex(), "data": self._version, "stage": key}
        return Snapshot(values, self._work.arrays() if self._work else {})
