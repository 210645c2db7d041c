"""What holds a device's rows and its model, and decides what may be told of them.

The device's own budget chooses its holder: `ordinary.py`, or the one of private training.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.snapshot import Snapshot
from fedmocha.data.table import Table
from fedmocha.device_agent.client import Client, Evaluation
from fedmocha.models.model import Model
from fedmocha.protocol.messages import (
    Challenge,
    DataAppended,
    DataChanged,
    EvaluateRequest,
    Hello,
    PullData,
    Setup,
    Uplink,
)
from fedmocha.protocol.outline import Schema, Summary, Welcome
from fedmocha.tables.pieces import Appended


class Seat(NamedTuple):
    """A device's client for the stage under way, and its place in that client's group."""

    client: Client
    member: int


class Holder(ABC):
    name: str
    model_revision = 0
    """Grows with each new model, whether it is taken or not."""
    fits_in_secret = False
    """Its model is fitted when first asked for, and no message may wait for that, since the
    coordinator could time the fit."""

    @property
    @abstractmethod
    def model(self) -> Model | None: ...

    @property
    def held_back(self) -> bool:
        """It has too few rows for anything derived from them to leave."""
        return False

    @property
    @abstractmethod
    def caught_up(self) -> bool:
        """Whether the model has had all of the rows that it is going to have."""

    def warm_up(self) -> None:  # noqa: B027
        """Load the code that it is likely to need, while it waits for the coordinator."""

    @abstractmethod
    def replace_table(self, table: Table | Appended) -> None:
        """These are all of the device's rows now. After an InputError, nothing has changed."""

    @abstractmethod
    def cannot_read(self, error: InputError) -> None:
        """There may be newer rows, but this is what came of reading them."""

    def rows(self) -> Table | None:
        """As the source last gave them, for a forecast."""
        return None

    def forget(self) -> None:  # noqa: B027
        """Its owner has ordered rows erased, so their loss is no reason to refuse a new model."""

    def refresh(self, read_rows: Callable[[], list[Uplink]]) -> list[Uplink]:
        """Look at whatever its owner may have changed."""
        return read_rows()

    def data_change(self) -> DataChanged | None:
        """What the coordinator has yet to hear of its rows."""
        return None

    @abstractmethod
    def hello(self) -> Hello: ...

    @abstractmethod
    def accept(self, welcome: Welcome) -> Hello | None:
        """Prepare for the job. Returns a new Hello if that makes the last one untrue."""

    @classmethod
    @abstractmethod
    def summaries(cls, holders: Sequence[Self], welcome: Welcome) -> list[Summary | None]: ...

    @classmethod
    @abstractmethod
    def begin(
        cls, holders: Sequence[Self], schemas: Sequence[Schema], setup: Setup
    ) -> list[Seat | None]:
        """Start a stage. A holder that has nothing to work on gets no seat."""

    def pull(self, request: PullData) -> Hello | DataAppended | None:
        """Go on to the newest rows."""
        return None

    def can_outlast(self, error: FedmochaError) -> bool:
        """Whether it may `fall_back` on this error in its rows, and need not end."""
        return False

    def fall_back(self, error: FedmochaError, reason: str | None = None) -> Hello | None:
        """Return to the last rows that were of use. The coordinator may have given a `reason`."""
        return None

    def screened(self, evaluation: Evaluation) -> Evaluation:
        """Without the scores that may not leave."""
        return evaluation

    def challenge(self, model: Callable[[], Model], offer: EvaluateRequest) -> Challenge | None:
        """Compare it with the device's model, if there is one."""
        return None

    @abstractmethod
    def keep(self, model: Model, offer: EvaluateRequest) -> bool:
        """Make it the device's model, unless that would be a step back. False says so openly."""

    @abstractmethod
    def snapshot(self) -> Snapshot: ...
