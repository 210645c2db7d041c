"""A private device's answers to queries. Of what it sends, only `Release.values` has seen a row."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedmocha.core.arrays import Singles
from fedmocha.core.errors import PeerError
from fedmocha.device_agent.client import Client, Evaluation
from fedmocha.device_agent.meter import Meter
from fedmocha.methods.linear.messages import LinearWeights
from fedmocha.methods.linear.weights import linear_model
from fedmocha.methods.private.budget import (
    CENTRE,
    FIRST_GRADIENT,
    STEPS,
    Budget,
    score_sum,
    sums_of,
)
from fedmocha.methods.private.declared import Protected
from fedmocha.methods.private.ledger import Ledger, Record
from fedmocha.methods.private.mechanism import Batch, batch_of, release
from fedmocha.methods.private.messages import Frame, Query, Release
from fedmocha.methods.private.noise import Noise
from fedmocha.models.model import Model
from fedmocha.preprocessing.schema import outputs
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.messages import FitRequest, FitResult, Setup

_NOTHING: Singles = np.empty(0, np.float32)
_ROUNDING = 1e-9
_log = logging.getLogger(__name__)


@dataclass
class Account:
    """A device's rows, and what they may still spend. It outlasts every stage."""

    budget: Budget
    ledger: Ledger
    record: Record
    noise: Noise
    rows: Protected | None = None
    asked: Budget | None = None
    """The job's budget, as far as the device's own goes."""

    def keep(self, ledger: Ledger) -> None:
        """On the disk first, so that nothing is released that a restart would forget."""
        self.record(ledger)
        self.ledger = ledger


class PrivateClient(Client):
    """A group of one. It is given no `Examples`, and sends no exact score, nor its working time."""

    request_type, model_types = Query, (LinearWeights,)

    def __init__(self, setup: Setup, transform: Transform, account: Account) -> None:
        self.setup, self._transform, self._account = setup, transform, account
        self._frame: Frame | None = None
        self._batch: Batch | None = None

    @property
    def cells(self) -> int:
        return 0

    def fit(
        self,
        members: Sequence[int],
        requests: Sequence[FitRequest[Query]],
        meters: Sequence[Meter],
        serial: int,
    ) -> list[FitResult[Release]]:
        return [FitResult(request.id, self._spend(request.payload)) for request in requests]

    def _spend(self, query: Query) -> Release:
        account, transform = self._account, self._transform
        ledger, schema, terms = account.ledger, transform.schema, _digest(transform)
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
        size = scores * transform.size if query.step >= FIRST_GRADIENT else 0
        if query.w.size != size or query.to_score.size not in (0, size):
            raise PeerError("a query does not fit the stage that it names")
        if query.batch > ledger.number or self._batch is None or query.step == CENTRE:
            rows = account.rows
            assert rows is not None and account.asked is not None
            if query.batch > ledger.number:
                ledger = ledger.opened(query.batch, terms, account.asked, rows, query.carry)
            self._batch = batch_of(rows.rows.take(ledger.members(rows, query.step)), transform)
        regression = not schema.classes
        sums = sums_of(
            query.step, transform.size, scores, regression=regression, scored=ledger.scored
        )
        asked = [(each, query.w) for each in sums]
        if query.to_score.size and ledger.scored:
            asked.append((score_sum(scores, regression=regression), query.to_score))
        share, rho = sum(each.share for each, _ in asked), ledger.budget.rho
        # The budget may have been lowered since the batch was opened.
        if (ledger.spent + share) * rho > min(rho, account.budget.rho) * (1 + _ROUNDING):
            return self._refuse(query, "as far as it now goes")
        batch, self._batch = self._batch, None
        parts = [
            release(
                batch, each, frame, w.astype(float).reshape(-1, transform.size), rho, account.noise
            )
            for each, w in asked
        ]
        ledger = ledger.after(query.step, np.concatenate([_NOTHING, *parts]), share)
        account.keep(ledger)
        self._batch = None if query.step == CENTRE else batch
        if len(ledger.sent) == STEPS:
            _log.info(
                "the privacy budget of these rows is spent (epsilon %g, delta %g, for each of its "
                "%s): the device keeps its model, and new rows get a budget of their own",
                *ledger.budget,
                unit_of_privacy(schema.window),
            )
        return self._report(query, ledger.sent[query.step])

    def _refuse(self, query: Query, how: str) -> Release:
        _log.warning("the privacy budget of these rows is spent, %s: it keeps its model", how)
        return replace(self._report(query), exhausted=True)

    def _report(self, query: Query, values: Singles | None = None) -> Release:
        ledger, step = self._account.ledger, -1 if values is None else query.step
        spent = min(ledger.spent, 1.0)
        return Release(
            ledger.number, step, _NOTHING if values is None else values, *ledger.budget, spent
        )

    def evaluate(
        self, members: Sequence[int], payloads: Sequence[LinearWeights], *, breakdown: bool
    ) -> list[Evaluation]:
        return [Evaluation()]

    def model(self, member: int, payload: LinearWeights, name: str, meter: Meter) -> Model:
        model = linear_model(self.setup, self._transform, LinearWeights(payload.weights), name)
        return replace(model, privacy="released")


def unit_of_privacy(window: str) -> str:
    return f"windows of {window}" if window else "rows"


def _digest(transform: Transform) -> str:
    schema = transform.schema
    words = schema.names, schema.text, schema.classes, schema.positive, schema.target_mean
    return hashlib.sha256(
        ascii(words).encode() + schema.means.tobytes() + schema.spreads.tobytes()
    ).hexdigest()


def _fits(frame: Frame, weights: int) -> bool:
    sizes = frame.centre.size + 1, frame.scale.size + 1, frame.basis.size
    return sizes == (weights, weights, frame.gains.size * weights) and frame.gains.size <= weights
