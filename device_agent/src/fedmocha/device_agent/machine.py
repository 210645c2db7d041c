"""A device as a state machine: a message goes in, the messages to send come out."""

import math
import secrets
from collections.abc import Callable
from dataclasses import replace

from fedmocha.core.limits import check_device_name
from fedmocha.core.messages import PROTOCOL_VERSION, Downlink, Hello, Offer, Order, Setup, Uplink
from fedmocha.core.methods import half_of
from fedmocha.core.model import Model
from fedmocha.core.outline import Schema, Welcome
from fedmocha.core.snapshot import Snapshot
from fedmocha.core.summary import fingerprint
from fedmocha.core.table import Table
from fedmocha.core.windows import training_windows
from fedmocha.device_agent.dataset import Dataset, rows_for
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.outlet import Outlet
from fedmocha.device_agent.request_checks import check_setup, check_welcome
from fedmocha.device_agent.work import Factories, Work

_USUAL = Factories()


def _overtaken(id: int, last: int) -> bool:
    """Ids rise within one run of the coordinator."""
    return id < last and id >> 32 == last >> 32


class Agent:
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
        alone: bool = False,
        factories: Factories = _USUAL,
        observe: Callable[[Uplink], object] | None = None,
    ) -> None:
        """`nonce` is 31 random bits, new at each start. `salt` hides the rows' fingerprint.
        `alone`, it is the whole of a fleet in its user's own process, and seals no text."""
        check_device_name(name)
        self.name, self.model_revision, self.revision = name, 0, 0
        self.model: Model | None = None
        """The last that the coordinator offered for keeping."""
        self._positive, self._min_rows, self._max_memory = positive, min_rows, max_memory
        self._factories, self._last_state, self._saved = factories, nonce << 32, saved
        # Another least number of rows may move the test rows, which makes it another version.
        if saved and saved.values.get("min_rows", min_rows) == min_rows:
            salt = bytes.fromhex(saved.values["salt"])
        self._salt, self._alone = salt or secrets.token_bytes(16), alone
        self._outlet, self._last_offer = Outlet(observe=observe), 0
        self._load(table)

    def _load(self, table: Table) -> None:
        self._table, self._version = table, fingerprint(table, self._salt)
        self._outlet.held_back = len(table) < self._min_rows
        self._dataset: Dataset | None = None
        self._schema: Schema | None = None
        self._work: Work | None = None
        self._last_order = 0

    @property
    def held_back(self) -> bool:
        return self._outlet.held_back

    def hello(self) -> Uplink:
        """The first message of each stream."""
        self._schema = None
        hello = Hello(PROTOCOL_VERSION, self.name, self._version, self.held_back)
        return self._outlet.release(hello)[0]

    def replace_table(self, table: Table) -> list[Uplink]:
        if fingerprint(table, self._salt) == self._version:
            return []
        self._load(table)
        self.revision += 1
        return [self.hello()]

    def receive(self, message: Downlink, meter: Meter) -> list[Uplink]:
        """May compute for as long as `meter` lets it. A Goodbye is the driver's to act on."""
        return self._outlet.release(self._answer(message, meter))

    def _answer(self, message: Downlink, meter: Meter) -> Uplink | None:
        work, dataset = self._work, self._dataset
        if isinstance(message, Order | Offer):
            if work is None or dataset is None or message.stage != work.setup.key:
                return None
            if isinstance(message, Offer):
                return self._accept(message, work, meter)
            if self.held_back or _overtaken(message.id, self._last_order + 1):
                return None
            self._last_order, self._last_state = message.id, self._last_state + 1
            self.revision += 1
            return work.answer(message, self._last_state, meter, dataset.seed + self.revision)
        if isinstance(message, Welcome):
            return self._settle_in(message)
        # What was on its way before a Hello is of no use until the Welcome that answers it.
        if isinstance(message, Schema) and dataset:
            self._schema = message
        elif isinstance(message, Setup) and self._schema and dataset:
            self._begin(message, self._schema, dataset)
        return None

    def _settle_in(self, welcome: Welcome) -> Uplink | None:
        check_welcome(welcome)
        self._schema = None
        if not (self._dataset and self._dataset.answers_to(welcome)):
            rows = rows_for(self._table, welcome)
            few = len(rows) < self._min_rows
            if not len(rows):
                if not few:
                    raise rows.error(
                        f"no stretch of rows with one label and no gap fills a window of "
                        f"{welcome.window}: give a shorter `window=`"
                    )
                rows = training_windows(self._table, welcome.window, "auto", short=True)
            self._dataset = Dataset(rows, welcome, self._min_rows, self.name)
            if few != self.held_back:
                # It is the windows that must be many, and only now is their number known.
                self._outlet.held_back = few
                return Hello(PROTOCOL_VERSION, self.name, self._version, few)
        if self.held_back or not welcome.wants_summary:
            return None
        if self._positive is not None:
            welcome = replace(welcome, positive=self._positive)
        return self._dataset.summary(welcome, None if self._alone else self.name)

    def _begin(self, setup: Setup, schema: Schema, dataset: Dataset) -> None:
        before = self._work
        if (
            before
            and before.setup.key == setup.key
            and before.transform.schema.units == schema.units
        ):
            return
        transform = self._factories.transform(schema, setup.features)
        check_setup(setup, transform, dataset.table, self._max_memory)
        self._work = None
        work: Work = half_of(setup.method, "device")(
            setup, transform, dataset, self._factories, before
        )
        self._work, saved, self._saved = work, self._saved, None
        if saved and (saved.values["data"], saved.values["stage"]) == (self._version, setup.key):
            work.restore(saved.arrays)

    def _accept(self, offer: Offer, work: Work, meter: Meter) -> Uplink:
        receipt = work.score(offer)
        if offer.keep and not _overtaken(offer.id, self._last_offer):
            self.model, self._last_offer = work.model(offer, self.name, meter), offer.id
            self.model_revision += 1
        return receipt

    def snapshot(self) -> Snapshot:
        if self._work is None and self._saved is not None:
            return self._saved
        key = self._work.setup.key if self._work else None
        values = {"salt": self._salt.hex(), "data": self._version, "stage": key}
        values["min_rows"] = self._min_rows
        return Snapshot(values, self._work.arrays() if self._work else {})
