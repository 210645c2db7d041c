"""A method's half on a device: one stage's work for a group of devices.

A real agent is a group of one. A simulation groups the devices that a client says can go together.
A device's place in its group is its `member` number.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from fedmocha.core.errors import PeerError
from fedmocha.core.metrics import Scores
from fedmocha.device_agent.dataset import Dataset
from fedmocha.device_agent.examples import Examples
from fedmocha.device_agent.meter import Meter
from fedmocha.models.model import Model
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.messages import FitRequest, FitResult, Setup

_LONGEST_SOLVE = 600.0  # Seconds. No request makes a device work for longer.
MODEL_MISMATCH = "a model does not fit the stage that it names"
REQUEST_MISMATCH = "a request does not fit the stage that it names"

MakeSolver = Callable[..., Any]
"""Stands in for the local solver, in simulations and benchmarks."""


def time_for_work(deadline: float, round_trip: float) -> float:
    """What is left of the deadline after the transfers. On a link so slow that the result is late
    whatever happens, it is made worth its transfer."""
    left = 0.9 * deadline - round_trip
    return min(left if left >= deadline / 4 else max(deadline, round_trip), _LONGEST_SOLVE)


class Evaluation(NamedTuple):
    train: Scores | None = None
    test: Scores | None = None


class Client(ABC):
    request_type: type
    model_types: tuple[type, ...]
    """The payloads that it takes in a FitRequest and in an EvaluateRequest, whole models first."""
    cells_for_a_thread = 2**18
    """With fewer `cells`, a round is mostly Python, and threads only wait for each other."""

    def __init__(
        self,
        setup: Setup,
        examples: Examples,
        before: "Client | None",
        make_solver: MakeSolver | None = None,
    ) -> None:
        """`before` is this group's client of the last stage, which may be taken apart."""
        self.setup, self.examples = setup, examples

    @classmethod
    def groups(
        cls, setup: Setup, datasets: Sequence[Dataset], transforms: Sequence[Transform]
    ) -> list[list[int]]:
        """The positions of the devices that one client can work on."""
        return [[position] for position in range(len(datasets))]

    @abstractmethod
    def fit(
        self,
        members: Sequence[int],
        requests: Sequence[FitRequest],
        meters: Sequence[Meter],
        serial: int,
    ) -> Sequence[FitResult]:
        """A result for each member. None of them has had this `serial` before, even before a
        restart, so it can name what the call leads to."""

    def recall(self, member: int, payload: Any) -> Any:
        """The whole of a model that is sent in short; None if the device has it no more."""
        return payload

    @abstractmethod
    def evaluate(
        self, members: Sequence[int], payloads: Sequence[Any], *, breakdown: bool
    ) -> list[Evaluation]:
        """No model is to be scored on test rows that it was fitted on."""

    @abstractmethod
    def model(self, member: int, payload: Any, name: str, meter: Meter) -> Model:
        """The device's model: the one that was sent or, if that is the fleet's, its refinement."""

    @classmethod
    def fleet_model(cls, setup: Setup, transform: Transform, payload: Any, name: str) -> Model:
        """As it was sent, for a device that has no rows to refine it on."""
        raise PeerError(MODEL_MISMATCH)

    @property
    def cells(self) -> int:
        """Of its design matrix, once for each class, if that is dense; or else 0."""
        transform = self.examples.transforms[0]
        return 0 if transform.narrows else self.examples.targets.size * transform.size

    def seed(self, serial: int) -> int:
        return self.examples.datasets[0].seed + serial % 2**32

    def state(self) -> dict[str, Any]:
        """What a group of one keeps through a restart, or for its next data version."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take up the `state` of the same rows."""

    def carry_over(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Start from the `state` of an earlier data version."""


class DeviceMethod(Protocol):
    def client_type(self) -> type[Client]: ...
