"""The coordinator's side of the baseline in which each device grows its own forest: it waits."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedmocha.coordinator.stage import Stage
from fedmocha.coordinator.strategy import Aggregation, ModelUpdates, Strategy
from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.methods.trees.messages import Alone
from fedmocha.methods.trees.setup import trees_setup
from fedmocha.models.model import Model
from fedmocha.protocol.messages import FitRequest, FitResult
from fedmocha.protocol.outline import Schema

_WORKLOAD = 20.0  # A whole forest is some tens of batches.


class AloneStrategy(Strategy):
    result_type = Alone

    def __init__(
        self, stage: Stage, schema: Schema, key: int, names: list[str], entered: Mask
    ) -> None:
        super().__init__(stage, schema, key, names, entered)
        self.setup = trees_setup(stage, schema, key)
        self._grown: set[str] = set()

    @property
    def entered(self) -> Mask:
        return np.array([name in self._grown for name in self.row], bool)

    @property
    def finished(self) -> bool:
        """A baseline goes on until those that are present have entered."""
        return True

    @property
    def movement(self) -> float:
        """No device has any use for another's work, so rounds may as well wait for the slow."""
        return 0.0

    @property
    def workload(self) -> float:
        return _WORKLOAD

    def converged(self) -> bool:
        return True

    def has_work(self, rows: Indices, rounds: Array) -> Mask:
        return np.asarray(super().has_work(rows, rounds) & ~self.entered[rows])

    def configure(self, rows: Indices, ids: range) -> list[Alone]:
        return [Alone()] * len(rows)

    def validate(self, row: int, request: FitRequest, result: FitResult) -> str | None:
        return None

    def aggregate(
        self,
        rows: Indices,
        requests: Sequence[FitRequest],
        results: Sequence[FitResult],
        ceilings: Array,
    ) -> Aggregation:
        names, solved = list(self.row), np.array([result.solved for result in results])
        self._grown.update(names[row] for row in rows[solved].tolist())
        return Aggregation({}, {}, np.zeros(len(rows)), 1.0 - solved)

    def model_updates(self) -> ModelUpdates:
        return ModelUpdates(dict.fromkeys(self._grown, Alone()), Alone(), {})

    def model(self) -> Model:
        raise NotImplementedError("a baseline's models are only scored")

    def regroup(self, names: list[str]) -> None:
        self.row = {name: row for row, name in enumerate(names)}
        self._grown &= set(names)

    def state(self) -> dict[str, Any]:
        return {"entered": self.entered}

    def restore(self, state: Mapping[str, Any], *, finished: bool) -> None:
        """Every device is asked again, and one that has its forest says so at once."""
