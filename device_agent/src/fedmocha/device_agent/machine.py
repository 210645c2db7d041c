"""A device as a state machine: a message goes in, the messages to send come out."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.errors import PeerError
from fedmocha.core.limits import check_device_name
from fedmocha.core.losses import make_loss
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
from fedmocha.core.metrics import row_losses, score
from fedmocha.core.model import Model
from fedmocha.core.rows import Rows
from fedmocha.core.snapshot import Snapshot
from fedmocha.core.summary import fingerprint
from fedmocha.core.table import Table
from fedmocha.core.transform import Transform
from fedmocha.core.wellformed import check_schema
from fedmocha.device_agent.dataset import Dataset
from fedmocha.device_agent.demands import check_stage, check_welcome
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.refine import refine
from fedmocha.device_agent.solver import Solver
from fedmocha.device_agent.weighting import class_weights
from fedmocha.device_agent.work import Work


def _transform(schema: Schema, features: Features) -> Transform:
    check_schema(schema)
    return Transform(schema, features)


@dataclass(frozen=True)
class Workshop:
    """How an agent gets its tools. A simulation shares transforms, and has solvers of its own."""

    solver: Callable[[Rows, Stage], Solver] = lambda rows, _: Solver(rows)
    transform: Callable[[Schema, Features], Transform] = _transform
    alone: bool = False
    """It is the whole of a fleet in its user's own process, so its text need not be sealed."""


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
        # Another least number of rows may move the test rows, which makes it another version.
        if saved and saved.values.get("min_rows", min_rows) == min_rows:
            salt = bytes.fromhex(saved.values["salt"])
        self._salt = salt or secrets.token_bytes(16)
        self._kept: tuple[Transform, Stage, Array, Array] | None = None
        self._refined: Model | None = None
        self._last_offer = 0
        self._load(table)

    def _load(self, table: Table) -> None:
        self._table, self._version = table, fingerprint(table, self._salt)
        self.held_back = len(table) < self._min_rows
        self._dataset: Dataset | None = None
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
        if isinstance(message, Schema) and self._dataset:
            self._schema = message
        elif isinstance(message, Stage) and self._schema:
            self._begin(message, self._schema)
        return []

    def _settle_in(self, welcome: Welcome) -> list[Uplink]:
        check_welcome(welcome)
        self._schema = None
        if not (self._dataset and self._dataset.answers_to(welcome)):
            self._dataset = Dataset(self._table, welcome, self._min_rows, self.name)
        if self.held_back or not welcome.wants_summary:
            return []
        if self._positive is not None:
            welcome = replace(welcome, positive=self._positive)
        return [self._dataset.summary(welcome, None if self._workshop.alone else self.name)]

    def _begin(self, stage: Stage, schema: Schema) -> None:
        before, dataset = self._work, self._dataset
        if (
            before
            and before.stage.key == stage.key
            and schema.units == self._transform.schema.units
        ):
            return
        assert dataset is not None
        transform = self._workshop.transform(schema, stage.features)
        check_stage(stage, transform, dataset.table, self._max_memory)
        same_design = before is not None and schema is self._transform.schema
        same_design = same_design and stage.features == self._transform.features
        warm = before.latest() if before and same_design and max(stage.parents) >= 0 else None
        same_rows = before and same_design and stage.refit == before.stage.refit
        same_rows = same_rows and before and stage.method == before.stage.method
        self._work = before = None
        train, self._test = dataset.labelled(transform)
        rows, fold = dataset.with_test_rows(train, self._test) if stage.refit else (train, None)
        if not same_rows or self._solver is None:
            self._solver = None  # Frees the old design matrix before the new one is made.
            self._solver = self._workshop.solver(transform.rows(dataset.table, rows), stage)
            self._targets = transform.targets(dataset.table, rows)
        if fold is None and max(stage.held_out) >= 0:
            fold = dataset.splits.folds(rows, self._targets, stage.folds)
        self._transform = transform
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
        assert self._dataset is not None
        return [work.answer(order, self._last_state, meter, self._dataset.seed + self.revision)]

    def _accept(self, offer: Offer) -> list[Uplink]:
        work = self._work
        if work is None or self._solver is None or offer.stage != work.stage.key:
            return []
        outputs, transform = len(self._targets), self._transform
        weights, freedom = offer.weights.astype(np.float64), offer.freedom.astype(np.float64)
        # No model is scored on test rows that it was fitted on.
        refitted = work.stage.refit and not freedom.size
        tested = offer.unrefitted.astype(np.float64) if refitted else weights
        fits = weights.size == tested.size == outputs * transform.size
        if not fits or freedom.size not in (0, outputs):
            raise PeerError("a model does not fit the stage that it names")
        if not math.isfinite(weights.sum() + tested.sum() + freedom.sum()):
            raise PeerError("a model holds NaN or infinity")
        weights, tested = weights.reshape(outputs, -1), tested.reshape(outputs, -1)
        if offer.keep and not self._overtaken(offer):
            self._kept = (transform, work.stage, weights, freedom)
            self._refined = refine(self._model(), self._table, self.name) if freedom.size else None
            self.model_revision += 1
        if self.held_back or freedom.size:
            return [Receipt(offer.id, None, None)]
        train = self._score(work.stage, self._solver.scores(weights), self._targets)
        return [Receipt(offer.id, train, self._score_on(self._test, work.stage, tested))]

    def _overtaken(self, offer: Offer) -> bool:
        last, self._last_offer = self._last_offer, offer.id
        if offer.id < last and offer.id >> 32 == last >> 32:
            self._last_offer = last
            return True
        return False

    def _score_on(self, which: Indices | None, stage: Stage, weights: Array) -> Scores | None:
        if which is None or self._dataset is None:
            return None
        transform, table = self._transform, self._dataset.table
        scores = transform.rows(table, which).scores(weights)
        return self._score(stage, scores, transform.targets(table, which))

    def _score(self, stage: Stage, scores: Array, targets: Array) -> Scores:
        schema, loss = self._transform.schema, make_loss(stage.loss, stage.loss_width)
        plain, losses = (
            score(scores, targets, bool(schema.classes)),
            row_losses(loss, scores, targets),
        )
        weighed = losses * class_weights(targets, schema, stage.balanced)
        mean = float(weighed.sum()) / plain.rows
        return Scores(
            rows=plain.rows,
            error=plain.error / self._transform.target_gain,
            balanced_error=plain.balanced_error,
            auc=plain.auc,
            log_loss=float(losses.sum()) / plain.rows if loss.entropy else None,
            loss=mean,
            loss_spread=max(float(weighed @ weighed) / plain.rows - mean**2, 0.0) ** 0.5,
        )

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
        values["min_rows"] = self._min_rows
        return Snapshot(values, self._work.arrays() if self._work else {})
