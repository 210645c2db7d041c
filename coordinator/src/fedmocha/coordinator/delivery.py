"""Getting each device its model, and its scores back. Nothing else writes a `Scorecard`."""

import math
from collections.abc import Iterable

import numpy as np

from fedmocha.coordinator.learner import Learner
from fedmocha.coordinator.membership import Device
from fedmocha.coordinator.scheduler import Sends
from fedmocha.core.messages import Offer, Receipt
from fedmocha.core.metrics import Scores


def _sound(scores: Scores | None) -> bool:
    measures = (getattr(scores, name, None) or 0 for name in Scores.__slots__)
    return scores is None or (scores.rows > 0 and all(0 <= each < math.inf for each in measures))


def erase_scores(device: Device) -> None:
    device.scores.train = device.scores.test = None
    device.scores.baselines.clear()


class Delivery:
    """One version of the fleet's models, on offer until another replaces it."""

    def __init__(self, learner: Learner, id: int, *, scored: bool = False) -> None:
        """`scored` says that these are the models that the devices scored before a restart."""
        self.unacknowledged: set[str] = set()
        self.unscored = set() if scored else set(learner.row)
        self.offered_at = math.inf
        """When the longest wait for a receipt began, or the offers were last repeated."""
        stage, entered = learner.stage, learner.entered
        self._id, self._key, self._baseline = id, learner.setup.key, stage.baseline
        self._row = {name: row for name, row in learner.row.items() if entered[row]}
        self._weights = learner.weights().astype(np.float32)
        self._unrefitted = learner.weights(1).astype(np.float32) if stage.refit else None
        self._fleet = self._weights[entered].mean(axis=0)
        self._adaptation = learner.adaptation().astype(np.float32)

    def offer(self, devices: Iterable[Device], now: float, *, again: bool = False) -> Sends:
        """A member is offered its own model, and any other device the fleet's to refine."""
        if again or not self.unacknowledged:
            self.offered_at = now
        sends: Sends = []
        nothing = self._adaptation[:0]
        for device in devices:
            row = self._row.get(device.name)
            if not device.briefed or (row is None and self._baseline):
                continue
            tested = nothing if row is None or self._unrefitted is None else self._unrefitted[row]
            offer = Offer(
                id=self._id,
                stage=self._key,
                weights=self._fleet if row is None else self._weights[row],
                keep=not self._baseline,
                adaptation=self._adaptation if row is None else nothing,
                unrefitted=tested,
            )
            sends.append((device.name, offer))
            self.unacknowledged.add(device.name)
        return sends

    def acknowledge(self, device: Device, receipt: Receipt) -> str | None:
        """Returns what is wrong with the receipt, if anything is."""
        if receipt.offer != self._id:
            return None
        self.unacknowledged.discard(device.name)
        if not (_sound(receipt.train) and _sound(receipt.test)):
            return "its scores were negative or not finite"
        if device.name in self._row:
            self.unscored.discard(device.name)
            if not self._baseline:
                device.scores.train, device.scores.test = receipt.train, receipt.test
            elif receipt.test:
                device.scores.baselines[self._baseline] = receipt.test
        return None

    def release(self, name: str) -> None:
        """The device's stream has ended, so no receipt is awaited."""
        self.unacknowledged.discard(name)

    def withdraw(self, name: str) -> None:
        """Erase the device's own model."""
        if (row := self._row.pop(name, None)) is not None:
            self._weights[row] = 0
            if self._unrefitted is not None:
                self._unrefitted[row] = 0
