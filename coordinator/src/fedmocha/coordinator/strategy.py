"""A method's half in the coordinator: one stage's mathematics, over an array of devices.

Membership, scheduling, delivery and checkpoints know a method through this class alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np

from fedmocha.coordinator.stage import Stage
from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.models.model import Model
from fedmocha.optimize import Certificate
from fedmocha.protocol.chain import Chain
from fedmocha.protocol.messages import FitRequest, FitResult, Payload
from fedmocha.protocol.outline import Schema
from fedmocha.protocol.validation import OF_FOLD, OF_TRIAL

# Further rounds cost bytes, and gain little until the others have had their turns.
ROUNDS_A_TURN, _TUNING_ROUNDS_A_TURN = 4, 3


class Aggregation(NamedTuple):
    """What came of a round's results, by their position."""

    rejected: dict[int, str]
    suspected: dict[int, str]
    """Counted, though something that the device has said is false."""
    passes: Array
    theta: Array
    """Both NaN for a result that holds no work."""

    @classmethod
    def blank(cls, results: int) -> "Aggregation":
        return cls({}, {}, np.full(results, np.nan), np.full(results, np.nan))


class ByDevice(Mapping[str, Payload]):
    """The payloads of some rows, each made when it is asked for: one device's turn needs one."""

    def __init__(self, row: Mapping[str, int], has: Mask, make: Callable[[int], Payload]) -> None:
        self._row, self._has, self._make = row, has, make

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._row and bool(self._has[self._row[name]])

    def __getitem__(self, name: str) -> Payload:
        if name not in self:
            raise KeyError(name)
        return self._make(self._row[name])

    def __iter__(self) -> Iterator[str]:
        return compress(self._row, self._has.tolist())

    def __len__(self) -> int:
        return int(self._has.sum())


class ModelUpdates(NamedTuple):
    """One version of the fleet's models."""

    own: Mapping[str, Payload]
    """For each device that has entered."""
    fleet: Payload
    """For any other."""
    short: Mapping[str, Payload]
    """Shorter forms of `own`, for devices that still hold the state of their last result."""


class Retired(NamedTuple):
    """A finished model that a checkpoint of format 2 holds beside the one that is to replace it."""

    model: Model
    facts: dict[str, Any]


class Strategy(ABC):
    """Each enrolled device has a row. The defaults suit one stage that is trained in one go."""

    result_type: type[Payload]
    """The payload of the results that it takes."""
    stops_itself = False
    """Its tuning is of use wherever it ends, and has a limit of its own on its rounds."""
    sets_apart = False
    """It serves a device that is unlike the others by itself, with no need to tune again."""
    can_be_misled = False
    """It takes a class that a device has not labelled for one that does not happen there."""
    patience = 0.0
    """Seconds that rounds wait for a device whose stream has ended."""
    needs_quorum = False
    """What a minority does by itself cannot be made good when the others return."""
    in_turns = False
    """Set before each round: too few devices are present to decide for the fleet."""
    sigma_prime = 1.0
    """The last round's σ′, for the history."""
    retired: Retired | None = None
    """Set by `restore`, for the champion to take."""

    def __init__(
        self, stage: Stage, schema: Schema, key: int, names: list[str], entered: Mask
    ) -> None:
        """`entered` marks the devices that will bring a model from the stage before."""
        self.stage, self.schema = stage, schema
        self.row = {name: row for row, name in enumerate(names)}
        self.setup = stage.setup(schema, key)
        """What every device is sent for this stage."""

    @property
    @abstractmethod
    def entered(self) -> Mask:
        """The rows that have a model. While none has, nothing is delivered."""

    @abstractmethod
    def configure(self, rows: Indices, ids: range) -> Sequence[Payload]:
        """The payloads of a round's requests, which will have these ids: a list or a `Stack`."""

    @abstractmethod
    def validate(self, row: int, request: FitRequest, result: FitResult) -> str | None:
        """Why the result cannot be an answer to the request, if it cannot."""

    def validate_stack(
        self, rows: Indices, requests: Sequence[FitRequest], results: Sequence[FitResult]
    ) -> list[str | None]:
        """`validate` for each of some results that came together."""
        return list(map(self.validate, rows.tolist(), requests, results))

    @abstractmethod
    def aggregate(
        self,
        rows: Indices,
        requests: Chain[FitRequest],
        results: Chain[FitResult],
        ceilings: Array,
    ) -> Aggregation:
        """Take a round's results. `ceilings` bound the devices' losses under a model of zeros."""

    @abstractmethod
    def converged(self) -> bool:
        """Whether the stage's tolerance is met for the devices that have entered."""

    @abstractmethod
    def model_updates(self) -> ModelUpdates:
        """The models as they are now."""

    @abstractmethod
    def model(self) -> Model:
        """Of the devices that have entered."""

    @abstractmethod
    def regroup(self, names: list[str]) -> None:
        """Give exactly these devices a row, erasing what is known of any other."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """For a checkpoint: copies of its arrays by name, `entered` among them."""

    @abstractmethod
    def restore(self, state: Mapping[str, Any], *, finished: bool) -> None:
        """`finished` says that no rounds are to follow, if it is still `converged`."""

    @property
    def finished(self) -> bool:
        """The stage needs no more rounds."""
        return self.converged() and bool(self.entered.all())

    @property
    def is_whole(self) -> bool:
        """False while its models are only half built, and so not fit to replace earlier ones."""
        return True

    @property
    def movement(self) -> float:
        """How far the last round moved the models, relative to their size. Where that is next to
        nothing and some devices are away, the others rest."""
        return 1.0

    @property
    def workload(self) -> float:
        """How many times the usual time the next round will take."""
        return 1.0

    def has_work(self, rows: Indices, rounds: Array) -> Mask:
        """In turns: who has any use for another round, after so many in this turn."""
        return np.asarray(rounds < (_TUNING_ROUNDS_A_TURN if self.stage.tuning else ROUNDS_A_TURN))

    def interim_updates(self, to_beat: float) -> ModelUpdates | None:
        """Of a tuning stage: models to use meanwhile, unless earlier stages have scored better."""
        return None

    def reset_row(self, row: int, *, continues: bool) -> None:  # noqa: B027
        """The device's rows have changed. If it `continues`, most of the old are still there."""

    def set_apart(self, names: Set[str]) -> None:  # noqa: B027
        """These devices' labels have, or may have, another meaning than most."""

    def recall(self, in_use: Model) -> None:  # noqa: B027
        """After a `regroup`, for a method that cannot learn a returning device's model again."""

    def next_batch(self) -> bool:
        """Go on to the rows that have come since, if that is how this method retrains."""
        return False

    def certificate(self) -> Certificate:
        return Certificate(None, None, None)

    def facts(self) -> dict[str, Any]:
        """Its own keys of `result.json`, which its `Report` reads."""
        return {}

    def scores(self) -> Array:
        """Of a tuning stage that does not stop itself: candidates × rows, NaN where unknown."""
        return np.full((len(self.stage.candidates), len(self.row)), np.nan)

    def validation(self, candidate: int) -> Array:
        """Of a tuning stage: folds × rows × the sums of `protocol/validation.py`, or NaN."""
        shape = len(self.stage.held_out), len(self.row), len(OF_TRIAL) + len(OF_FOLD)
        return np.full(shape, np.nan)

    def prune(self, hopeless: Sequence[bool] = ()) -> None:  # noqa: B027
        """Stop work on what has reached the stage's tolerance, and on hopeless candidates."""

    def inherit(self, before: Self) -> None:  # noqa: B027
        """Start from where the stage before ended, as `stage.parents` says."""
