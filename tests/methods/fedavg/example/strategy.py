import numpy as np

from fedmocha.coordinator.strategy import Aggregation
from fedmocha.methods.fedavg.messages import FedAvgRequest, FedAvgResult
from fedmocha.methods.linear.strategy import LinearStrategy
from fedmocha.preprocessing.schema import outputs
from fedmocha.preprocessing.transform import Transform


class FedAvgStrategy(LinearStrategy):
    """Averages each device's latest model, so one that misses a round still counts."""

    result_type = FedAvgResult

    def __init__(self, stage, schema, key, names, entered):
        super().__init__(stage, schema, key, names, entered)
        self.shape = (len(stage.held_out), outputs(schema), Transform(schema, stage.features).size)
        self.latest = {}  # By device: the weights that it started from, and those that it reached.

    @property
    def entered(self):
        return np.array([name in self.latest for name in self.row], bool)

    def average(self):
        reached = [end for _, end in self.latest.values()]
        return np.mean(reached, axis=0) if reached else np.zeros(np.prod(self.shape), np.float32)

    def configure(self, rows, ids):
        job = self.stage.candidates[0]
        return [FedAvgRequest(self.average(), job.step_size / self.shape[2], job.lam)] * len(rows)

    def validate(self, row, request, result):
        reached = result.payload.weights
        if reached.shape != request.payload.weights.shape or not np.isfinite(reached).all():
            return "its weights were malformed"
        return None

    def aggregate(self, rows, requests, results, ceilings):
        names = list(self.row)
        for row, request, result in zip(rows, requests, results, strict=True):
            self.latest[names[row]] = (request.payload.weights, result.payload.weights)
        return Aggregation.blank(len(rows))

    def converged(self):
        average = self.average()
        close = self.stage.tolerance * np.linalg.norm(average)
        return all(np.linalg.norm(start - average) <= close for start, _ in self.latest.values())

    def weights(self, trial=0):
        return np.tile(self.average().reshape(self.shape)[trial], (len(self.row), 1, 1))

    def adaptation(self):
        return np.zeros(self.shape[1])  # A device that took no part uses the model as it is.

    def regroup(self, names):
        self.row = {name: row for row, name in enumerate(names)}
        self.latest = {name: pair for name, pair in self.latest.items() if name in self.row}

    def reset_row(self, row, *, continues):
        self.latest.pop(list(self.row)[row], None)

    def state(self):
        latest = [self.latest[name] for name in self.row if name in self.latest]
        return {"entered": self.entered, "latest": np.array(latest)}

    def restore(self, state, *, finished):
        names = [name for name, row in self.row.items() if state["entered"][row]]
        self.latest = dict(zip(names, state["latest"], strict=True))
