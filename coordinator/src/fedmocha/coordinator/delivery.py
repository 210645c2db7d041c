"""Getting each device its model, and its scores back."""

import math
from collections.abc import Iterable

import numpy as np

from fedmocha.coordinator.device import Device
from fedmocha.coordinator.fit import Fit
from fedmocha.coordinator.rounds import Sends
from fedmocha.core.messages import Offer, Receipt, Scores


def _sound(scores: Scores | None) -> bool:
    if scores is None:
        return True
    measures: tuple[float, ...] = (scores.error, scores.balanced_error or 0.0, scores.auc or 0.0)
    measures += (scores.log_loss or 0.0, scores.loss or 0.0, scores.loss_spread or 0.0)
    return scores.rows > 0 and all(0 <= measure < math.inf for measure in measures)


class Delivery:
    """One version of the fleet's models, on offer until another replaces it."""

    def __init__(self, fit: Fit, id: int) -> None:
        self.id = id
        self.scores: dict[str, Receipt] = {}
        self.unacknowledged: set[str] = set()
        self._stage, self._keep = fit.stage.key, fit.goal.final
        self._row = {name: row for name, row in fit.row.items() if fit.entered[row]}
        self.unscored = set(fit.names)
        self._weights = fit.model().astype(np.float32)
        self._unrefitted = fit.model(1).astype(np.float32) if fit.goal.refit else None
        self._fleet = self._weights[fit.entered].mean(axis=0)
        self._freedom = fit.freedom().astype(np.float32)

    def offer(self, devices: Iterable[Device]) -> Sends:
        """A member is offered its own model, and any other device the fleet's to refine."""
        sends: Sends = []
        for device in devices:
            row = self._row.get(device.name)
            if not device.briefed or (row is None and not self._keep):
                continue
            weights = self._fleet if row is None else self._weights[row]
            freedom = self._freedom if row is None else self._freedom[:0]
            tested = (
                freedom[:0] if row is None or self._unrefitted is None else self._unrefitted[row]
            )
            offer = Offer(self.id, self._stage, weights, self._keep, freedom, tested)
            sends.append((device.name, offer))
            self.unacknowledged.add(device.name)
        return sends

    def acknowledge(self, device: Device, receipt: Receipt) -> None:
        if receipt.offer != self.id:
            return
        self.unacknowledged.discard(device.name)
        if not (_sound(receipt.train) and _sound(receipt.test)):
            device.last_error = "its scores were negative or not finite"
        elif device.name in self._row:
            self.scores[device.name] = receipt
            self.unscored.discard(device.name)
            if self._keep:
                device.train, device.test = receipt.train, receipt.test

    def withdraw(self, name: str) -> None:
        """Erase the device's own model."""
        self.scores.pop(name, None)
        if (row := self._row.pop(name, None)) is not None:
            self._weights[row] = 0
            if self._unrefitted is not None:
                self._unrefitted[row] = 0
