"""The coordinator's half of a method whose models are linear."""

from abc import abstractmethod

import numpy as np

from fedmocha.coordinator.strategy import ByDevice, ModelUpdates, Strategy
from fedmocha.core.arrays import Array
from fedmocha.methods.linear.messages import LinearWeights
from fedmocha.models.model import Model, model_terms


class LinearStrategy(Strategy):
    can_be_misled = True

    @abstractmethod
    def weights(self, trial: int = 0) -> Array:
        """Rows × outputs × weights."""

    @abstractmethod
    def adaptation(self) -> Array:
        """For each output, the τ with which a device that took no part refines the mean model."""

    def model_updates(self) -> ModelUpdates:
        return self._updates(self.weights(), self.adaptation())

    def _updates(self, weights: Array, adaptation: Array) -> ModelUpdates:
        entered, singles = self.entered.copy(), weights.astype(np.float32)
        unrefitted = (self.weights(1) if self.stage.refit else weights[:, :0]).astype(np.float32)
        fleet = LinearWeights(
            weights[entered].mean(axis=0).astype(np.float32),
            adaptation=adaptation.astype(np.float32),
        )
        own = ByDevice(self.row, entered, lambda row: LinearWeights(singles[row], unrefitted[row]))
        return ModelUpdates(own, fleet, {})

    def model(self) -> Model:
        entered = self.entered
        return Model(
            devices=tuple(name for name, row in self.row.items() if entered[row]),
            weights=self.weights()[entered],
            adaptation=self.adaptation(),
            **model_terms(self.schema, self.setup),
        )
