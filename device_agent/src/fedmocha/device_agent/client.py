"""A method's half on a device: one stage's work on its rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fedmocha.device_agent.dataset import Dataset
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.solver import Solver
from fedmocha.models.model import Model
from fedmocha.preprocessing.rows import Rows
from fedmocha.preprocessing.transform import Transform
from fedmocha.preprocessing.wellformed import check_schema
from fedmocha.protocol.messages import EvaluateRequest, EvaluateResult, FitRequest, FitResult, Setup
from fedmocha.protocol.outline import Features, Schema

LONGEST_SOLVE = 600.0
"""Seconds. No order makes a device work for longer."""


def time_for_work(deadline: float, round_trip: float) -> float:
    """What is left of the deadline after the transfers. On a link so slow that the reply is late
    whatever happens, it is made worth its transfer."""
    left = 0.9 * deadline - round_trip
    return min(left if left >= deadline / 4 else max(deadline, round_trip), LONGEST_SOLVE)


def _transform(schema: Schema, features: Features) -> Transform:
    check_schema(schema)
    return Transform(schema, features)


@dataclass(frozen=True)
class Factories:
    """How an agent gets its tools. A simulation shares transforms, and has solvers of its own."""

    solver: Callable[[Rows], Solver] = Solver
    transform: Callable[[Schema, Features], Transform] = _transform


class Turn(NamedTuple):
    """An order that a device has taken up."""

    work: "Client"
    request: FitRequest
    state: int
    meter: Meter
    seed: int

    def take(self) -> FitResult:
        return self.work.answer(self.request, self.state, self.meter, self.seed)


class Client(ABC):
    __slots__ = ("dataset", "setup", "transform")

    def __init__(
        self,
        setup: Setup,
        transform: Transform,
        dataset: Dataset,
        factories: Factories,
        before: "Client | None",
    ) -> None:
        """`before` is the last stage's, which is of no more use, and may be taken apart."""
        self.setup, self.transform, self.dataset = setup, transform, dataset

    @abstractmethod
    def answer(self, request: FitRequest, state: int, meter: Meter, seed: int) -> FitResult:
        """Work on the order, and remember the outcome as `state`."""

    @classmethod
    @abstractmethod
    def fleets(cls, setup: Setup, transform: Transform, offer: EvaluateRequest, name: str) -> Model:
        """The fleet's model as it is on offer, for a device that has no rows to refine it on."""

    @abstractmethod
    def model(self, offer: EvaluateRequest, name: str, meter: Meter) -> Model:
        """The device's model, from the one on offer."""

    @abstractmethod
    def score(self, offer: EvaluateRequest) -> EvaluateResult:
        """No model is to be scored on test rows that it was fitted on."""

    def recall(self, offer: EvaluateRequest) -> EvaluateRequest | None:
        """The whole of an offer that names a state; None if the device has it no more."""
        return None

    def arrays(self) -> dict[str, Any]:
        """What is worth keeping through a restart, or for the next edition of the rows."""
        return {}

    def restore(self, arrays: Mapping[str, Any]) -> None:  # noqa: B027
        """Take up the `arrays` of the same rows."""

    def carry_over(self, arrays: Mapping[str, Any]) -> None:  # noqa: B027
        """Start from the `arrays` of an earlier edition."""
