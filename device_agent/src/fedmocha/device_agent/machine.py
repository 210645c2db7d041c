"""A device as a state machine: a message goes in, the messages to send come out."""

import logging
import math
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from fedmocha.core.errors import FedmochaError, InputError, PeerError
from fedmocha.core.limits import FEWEST_ROWS, check_device_name
from fedmocha.core.methods import half_of
from fedmocha.core.snapshot import Snapshot
from fedmocha.data.row_hashes import RowHashes, row_hashes
from fedmocha.data.table import Table
from fedmocha.device_agent import unseen
from fedmocha.device_agent.client import Client, Factories, Turn
from fedmocha.device_agent.dataset import summaries_of
from fedmocha.device_agent.disclosures import Disclosures
from fedmocha.device_agent.local_dataset import LocalDataset
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.outlet import Outlet
from fedmocha.device_agent.request_checks import TooLarge, check_setup, check_welcome
from fedmocha.models.model import Model
from fedmocha.protocol.messages import (
    PROTOCOL_VERSION,
    DataChanged,
    Downlink,
    ErrorSums,
    EvaluateRequest,
    EvaluateResult,
    FitRequest,
    FitResult,
    Hello,
    PullData,
    SchemaMismatch,
    Setup,
    Uplink,
)
from fedmocha.protocol.outline import Schema, Welcome

_USUAL, _UNCHANGED, _NO_ERRORS = Factories(), DataChanged(), ErrorSums()
_log = logging.getLogger(__name__)


class Machine(Protocol):
    """What a driver needs of a device, with or without a privacy budget."""

    name: str
    revision: int
    """Grows whenever the snapshot is worth writing again."""
    model_revision: int

    @property
    def model(self) -> Model | None: ...

    @property
    def held_back(self) -> bool: ...

    @property
    def caught_up(self) -> bool:
        """Whether the model has had all of the rows that it is going to have."""

    def hello(self) -> Uplink:
        """The first message of each stream."""

    def receive(self, message: Downlink, meter: Meter) -> list[Uplink]:
        """May compute for as long as `meter` lets it. A Goodbye is the driver's to act on."""

    def replace_table(self, table: Table) -> list[Uplink]:
        """These are all of the device's rows now."""

    def cannot_read(self, error: InputError) -> list[Uplink]:
        """There may be newer rows, but this is what came of reading them."""

    def snapshot(self) -> Snapshot: ...


def overtaken(id: int, last: int) -> bool:
    """Ids rise within one run of the coordinator."""
    return id < last and id >> 32 == last >> 32


class Agent:
    def __init__(
        self,
        name: str,
        table: Table | None,
        nonce: int,
        *,
        positive: str | None = None,
        min_rows: int = 0,
        max_memory: float = math.inf,
        saved: Snapshot | None = None,
        model: Model | None = None,
        disclosures: Disclosures | None = None,
        salt: bytes | None = None,
        alone: bool = False,
        factories: Factories = _USUAL,
        observe: Callable[[Uplink], object] | None = None,
    ) -> None:
        """`nonce` is 31 random bits, new at each start. `salt` hides the rows' fingerprint.
        `alone`, it is the whole of a fleet in its user's own process, and seals no text."""
        check_device_name(name)
        self.name, self.model_revision, self.revision = name, 0, 0
        self.model = model
        """The last that the coordinator offered for keeping."""
        self._positive, self._min_rows, self._max_memory = positive, min_rows, max_memory
        self._factories, self._last_state, self._saved = factories, nonce << 32, saved
        # Another least number of rows may move the test rows, which makes it another version.
        if saved and saved.values.get("min_rows", min_rows) == min_rows:
            salt = bytes.fromhex(saved.values["salt"])
        self._salt, self._alone = salt or secrets.token_bytes(16), alone
        self._outlet, self._last_offer, self._last_request = Outlet(observe=observe), 0, 0
        known = [saved.arrays["known"]] if saved and "known" in saved.arrays else []
        disclosures = Disclosures() if disclosures is None else disclosures
        self._local_dataset = LocalDataset(name, self._salt, min_rows, disclosures, *known)
        self._schema: Schema | None = None
        self._setup: Setup | None = None
        self._client: Client | None = None
        self._worked_on = 0
        """The version of the rows that `_client` has."""
        self._announced: Hello | None = None
        self._told: DataChanged | None = None
        """None until the coordinator has welcomed this stream."""
        self._unreadable = self._unusable = ""
        self._live = _NO_ERRORS
        self._scored: list[RowHashes] = []
        """The rows of that tally."""
        if table is not None:
            self._local_dataset.replace(table)

    @property
    def held_back(self) -> bool:
        data_version, table = self._local_dataset.data_version, self._local_dataset.table
        if data_version:
            return data_version.held_back
        return not self._unreadable if table is None else len(table) < self._min_rows

    @property
    def caught_up(self) -> bool:
        local_dataset = self._local_dataset
        stuck = local_dataset.table is None or bool(self._unusable)
        return self.model is not None and (stuck or local_dataset.learned)

    def hello(self) -> Uplink:
        return self._outlet.release(self._greeting())[0]

    def _hello(self) -> Hello:
        local_dataset, data_version = self._local_dataset, self._local_dataset.data_version
        version = data_version.id if data_version else local_dataset.version
        if local_dataset.table is None and self._saved:
            version = self._saved.values["data"]
        continues = data_version is not None and data_version.continues
        return Hello(PROTOCOL_VERSION, self.name, version, self.held_back, continues)

    def _greeting(self) -> Hello:
        self._schema = self._setup = self._told = None
        self._announced, self._outlet.held_back = self._hello(), self.held_back
        return self._announced

    def replace_table(self, table: Table) -> list[Uplink]:
        before = self._local_dataset.version
        try:
            arrived = self._local_dataset.replace(table)
        except InputError as error:
            return self.cannot_read(error)
        self._unreadable = ""
        self._unusable *= before == self._local_dataset.version
        if self._scored and not self._local_dataset.has(np.concatenate(self._scored)):
            # A row that has gone stops counting, and could otherwise be scored again and again.
            self._live, self._scored = _NO_ERRORS, []
        if arrived is not None and self.model is not None:
            self._live += unseen.tally(unseen.errors(self.model, arrived))
            self._scored.append(row_hashes(arrived))
        return self._change()

    def cannot_read(self, error: InputError) -> list[Uplink]:
        if (trouble := _discreet(error)) != self._unreadable:
            _log.warning("keeping the rows as they were: %s", error)
        self._unreadable = trouble
        return self._change()

    def _change(self) -> list[Uplink]:
        if self._told is None:
            return []
        local_dataset = self._local_dataset
        change = DataChanged(
            ready=local_dataset.ready,
            idle=local_dataset.data_version is None and not self.held_back,
            waiting=local_dataset.waiting,
            trouble=self._unreadable or self._unusable,
        )
        told, self._told = self._told, change
        if self._live.rows >= FEWEST_ROWS and local_dataset.may_score(np.concatenate(self._scored)):
            change, self._live, self._scored = replace(change, live=self._live), _NO_ERRORS, []
        return [] if change == told else self._outlet.release(change)

    def receive(self, message: Downlink, meter: Meter) -> list[Uplink]:
        if isinstance(message, FitRequest | EvaluateRequest):
            return self._outlet.release(self._work_on(message, meter))
        try:
            answer = self._prepare(message)
        except (InputError, TooLarge) as error:
            # Rows that have never been of use are the user's to mend before the agent runs.
            if not (
                self._local_dataset.has_fallback or (self.model and isinstance(error, InputError))
            ):
                raise
            answer = self._fall_back(error, _discreet(error))
        return self._outlet.release(answer) + self._change()

    def _prepare(self, message: Downlink) -> Uplink | None:
        if isinstance(message, Welcome):
            return self._accept_welcome(message)
        # What was on its way before a Hello is of no use until the Welcome that answers it.
        if self._told is None:
            return None
        if isinstance(message, PullData):
            self._local_dataset.rebuild(withhold=message.withhold)
            self._unusable = ""
            return self._greeting()
        if isinstance(message, SchemaMismatch):
            return self._fall_back(InputError(message.reason), message.reason)
        if isinstance(message, Schema):
            self._schema = message
        elif isinstance(message, Setup) and self._schema:
            self._begin(message, self._schema)
        return None

    def _fall_back(self, error: FedmochaError, trouble: str) -> Hello | None:
        _log.warning("keeping the rows as they were: %s", error)
        self._unusable, self._setup = trouble, None
        self._local_dataset.fall_back()
        return (
            self._greeting() if self._local_dataset.data_version and self._has_moved_on() else None
        )

    def _has_moved_on(self) -> bool:
        said, now = self._announced, self._hello()
        return said is not None and replace(said, continues=now.continues) != now

    def _accept_welcome(self, welcome: Welcome) -> Uplink | None:
        check_welcome(welcome)
        if welcome.epsilon:
            raise PeerError("the fleet's job is private, and this device has no budget")
        self._schema, self._setup, self._told = None, None, _UNCHANGED
        self._announced = self._announced or self._hello()
        self._local_dataset.prepare_for(welcome)
        data_version, said = self._local_dataset.data_version, self._announced
        # Only now is it known how many windows there are, and which rows the fleet has had.
        if self._has_moved_on() or (welcome.wants_summary and said != self._hello()):
            return self._greeting()
        self._outlet.held_back = self.held_back
        if data_version is None or data_version.held_back or not welcome.wants_summary:
            return None
        if self._positive is not None:
            welcome = replace(welcome, positive=self._positive)
        return summaries_of([data_version.dataset], welcome, [None if self._alone else self.name])[
            0
        ]

    def _begin(self, setup: Setup, schema: Schema) -> None:
        before, data_version = self._client, self._local_dataset.data_version
        if data_version is None:
            self._setup = setup if self.held_back else None
            return
        same_stage = before is not None and before.setup.key == setup.key
        if not (
            before
            and same_stage
            and before.dataset is data_version.dataset
            and before.transform.schema.scaling == schema.scaling
        ):
            transform = self._factories.transform(schema, setup.features)
            check_setup(setup, transform, data_version.dataset.table, self._max_memory)
            if same_stage:
                self._saved, before = self.snapshot(), None
            elif before and before.dataset is not data_version.dataset:
                before = None
            self._client = None
            work: Client = half_of(setup.method, "device")(
                setup, transform, data_version.dataset, self._factories, before
            )
            self._client, self._worked_on, self._last_request = work, data_version.id, 0
            saved, self._saved = self._saved, None
            if saved and saved.values["stage"] == setup.key:
                unchanged = saved.values["data"] == self._worked_on and not same_stage
                # Release 0.2 trained on the wild cells that are now emptied.
                unchanged &= (
                    saved.values.get("cleaned", False) or not data_version.dataset.table.wild
                )
                (work.restore if unchanged else work.carry_over)(saved.arrays)
            self.revision += 1
        self._setup = setup
        self._local_dataset.confirm()

    def _work_on(self, message: FitRequest | EvaluateRequest, meter: Meter) -> Uplink | None:
        if isinstance(message, FitRequest):
            return turn.take() if (turn := self._turn(message, meter)) else None
        if (setup := self._setup) is None or message.stage != setup.key:
            return None
        # One that goes unanswered is repeated in full.
        offer = (self._client and self._client.recall(message)) if message.state else message
        return self._accept(offer, setup, meter) if offer else None

    def _turn(self, request: FitRequest, meter: Meter) -> Turn | None:
        work, setup = self._client, self._setup
        if work is None or setup is None or request.stage != setup.key:
            return None
        if self.held_back or overtaken(request.id, self._last_request + 1):
            return None
        self._last_request, self._last_state = request.id, self._last_state + 1
        self.revision += 1
        return Turn(
            work, request, self._last_state, meter, work.dataset.seed + self._last_state % 2**32
        )

    @staticmethod
    def receive_together(
        ordered: Sequence[tuple["Agent", FitRequest, Meter]],
        answer_all: Callable[[list[Turn]], list[FitResult]],
    ) -> list[list[Uplink]]:
        """`receive`, for one order each."""
        turns = [agent._turn(request, meter) for agent, request, meter in ordered]
        results = iter(answer_all([turn for turn in turns if turn]))
        return [
            agent._outlet.release(next(results) if turn else None)
            for (agent, _, _), turn in zip(ordered, turns, strict=True)
        ]

    def _accept(self, offer: EvaluateRequest, setup: Setup, meter: Meter) -> Uplink:
        work = self._client if self._local_dataset.data_version else None
        result = work.score(offer) if work else EvaluateResult(offer.id, None, None)
        if result.test and result.test.rows < min(self._min_rows, FEWEST_ROWS):
            result = replace(result, test=None)
        if offer.challenge and work and self.model and (rows := self._local_dataset.waiting_rows()):
            challenger = work.model(offer, self.name, meter)
            challenge = unseen.challenge(
                self.model, challenger, rows, self._local_dataset.newest_cover
            )
            return replace(result, challenge=challenge)
        if offer.keep and not overtaken(offer.id, self._last_offer):
            if work:
                self.model = work.model(offer, self.name, meter)
            else:
                assert self._schema is not None
                transform = self._factories.transform(self._schema, setup.features)
                self.model = half_of(setup.method, "device").fleets(
                    setup, transform, offer, self.name
                )
            self._last_offer, self.model_revision = offer.id, self.model_revision + 1
            self._local_dataset.note_model()
        return result

    def snapshot(self) -> Snapshot:
        work = self._client
        if work is None and self._saved is not None:
            return self._saved
        values = {"salt": self._salt.hex(), "min_rows": self._min_rows}
        if work is None:
            return Snapshot(values | {"data": self._local_dataset.version, "stage": None}, {})
        values |= {"data": self._worked_on, "stage": work.setup.key, "cleaned": True}
        return Snapshot(values, work.arrays() | {"known": self._local_dataset.known})


def _discreet(error: FedmochaError) -> str:
    """An error may quote a cell or a path, and neither is to leave the device."""
    if isinstance(error, TooLarge):
        return f"its new rows are too many: {error}"
    row = re.search(r": row ([0-9]+)\b", str(error))
    place = f" at row {row[1]}" if row else ""
    return f"its new rows cannot be read{place}, so it keeps the last good ones; its log says why"
