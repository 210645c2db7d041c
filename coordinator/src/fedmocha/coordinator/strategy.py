"""A method's half in the coordinator: one stage's mathematics, over an array of devices.

Membership, scheduling, delivery and checkpoints know a method through this class alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from fedmocha.coordinator.plan.stage import Stage
from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.models.model import Model
from fedmocha.optimize import Certificate
from fedmocha.protocol.messages import FitRequest, FitResult, Payload, Setup
from fedmocha.protocol.outline import Schema


class Aggregation(NamedTuple):
    """What came of a round's replies, by their position."""

    rejected: dict[int, str]
    suspected: dict[int, str]
    """Counted, though something that the device has said is false."""
    passes: Array
    theta: Array
    """Both NaN for a reply that holds no work."""


class ModelUpdates(NamedTuple):
    """One version of the fleet's models."""

    own: dict[str, Payload]
    """For each device that has entered."""
    fleet: Payload
    """For any other."""
    short: dict[str, Payload]
    """What does in place of `own` while the device holds all that it has replied to."""


class Strategy(ABC):
    """Each enrolled device has a row, and has `entered` once a reply of its has counted."""

    result_type: type[Payload]
    """The payload of the results that it takes."""
    setup: Setup
    """What every device is sent for this stage."""
    waits_for_all = False
    """Rounds have no deadline."""
    stops_itself = False
    """Its tuning is of use wherever it ends, and has a limit of its own on its rounds."""
    patience = 0.0
    """Seconds that rounds wait for a device whose stream has ended."""
    sigma_prime = 1.0

    def __init__(
        self, stage: Stage, schema: Schema, key: int, names: list[str], entered: Mask
    ) -> None:
        self.stage, self.schema = stage, schema
        self.row = {name: row for row, name in enumerate(names)}

    @property
    @abstractmethod
    def entered(self) -> Mask: ...

    @property
    @abstractmethod
    def movement(self) -> float:
        """How far the last round's replies moved their devices' models, relative to their size."""

    @property
    @abstractmethod
    def finished(self) -> bool:
        """`prune` has left nothing to work on."""

    @property
    def workload(self) -> float:
        """How many times the usual time the next round will take."""
        return 1.0

    @abstractmethod
    def configure(self, rows: Indices, ids: range) -> Sequence[Payload]:
        """The payloads of a round's requests, which will have these ids."""

    @abstractmethod
    def validate(self, row: int, request: FitRequest, result: FitResult) -> str | None:
        """Why the reply cannot be an answer to the order, if it cannot."""

    @abstractmethod
    def aggregate(
        self,
        rows: Indices,
        requests: Sequence[FitRequest],
        results: Sequence[FitResult],
        ceilings: Array,
    ) -> Aggregation:
        """Take a round's replies. `ceilings` bound the devices' losses under a model of zeros."""

    @abstractmethod
    def prune(self, hopeless: Sequence[bool] = ()) -> None:
        """Stop work on what has reached the stage's tolerance, and on hopeless candidates."""

    @abstractmethod
    def converged(self) -> bool:
        """Whether the stage's tolerance is met for the devices that have entered."""

    @abstractmethod
    def certificate(self) -> Certificate: ...

    @abstractmethod
    def scores(self) -> Array:
        """Of a tuning stage: candidates × rows, NaN where unknown. Lower is better."""

    @abstractmethod
    def model_updates(self) -> ModelUpdates:
        """The models as they are now."""

    @abstractmethod
    def model(self) -> Model:
        """Of the devices that have entered."""

    def next_batch(self) -> bool:
        """Go on to the rows that have come since, if that is how this method retrains."""
        return False

    def facts(self) -> dict[str, Any]:
        """What `result.json` is to say of this kind of model alone."""
        return {}

    @abstractmethod
    def inherit(self, before: Self) -> None:
        """Start from where the stage before ended, as `stage.parents` says."""

    @abstractmethod
    def regroup(self, names: list[str]) -> None:
        """Give exactly these devices a row, erasing what is known of any other."""

    @abstractmethod
    def reset_row(self, row: int, *, continues: bool) -> None:
        """The device's rows have changed. If it `continues`, most of the old are still there."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Arrays by name, `entered` among them."""

    @abstractmethod
    def restore(self, state: Mapping[str, Any], *, finished: bool) -> None:
        """`finished` says that no rounds are to follow, if it is still `converged`."""
