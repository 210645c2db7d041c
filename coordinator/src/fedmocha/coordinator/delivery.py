"""Getting each device its model, and its scores back. Nothing else writes a `Scorecard`."""

import math
from collections.abc import Iterable, Set

from fedmocha.coordinator.member import Member
from fedmocha.coordinator.scheduler import Sends
from fedmocha.coordinator.strategy import Strategy
from fedmocha.protocol.messages import Challenge, EvaluateRequest, EvaluateResult


def erase_scores(device: Member) -> None:
    device.scores.train = device.scores.test = None
    device.scores.baselines.clear()


class Delivery:
    """One version of the fleet's models, on offer until another replaces it."""

    def __init__(
        self,
        strategy: Strategy,
        id: int,
        *,
        scored: bool = False,
        informed: Set[str] = frozenset(),
        challenge: bool = False,
    ) -> None:
        """`scored` says that these are the models that the devices scored before a restart. The
        `informed` have replied on their present streams. In a `challenge` nobody keeps them."""
        self.unacknowledged: set[str] = set()
        self.unscored = set() if scored else set(strategy.row)
        self.offered_at = math.inf
        """When the longest wait for a receipt began, or the offers were last repeated."""
        self._id, self._stage, self._baseline = id, strategy.setup.key, strategy.stage.baseline
        self._own, self._fleet, short = strategy.model_updates()
        self._short = {name: offer for name, offer in short.items() if name in informed}
        self.challenges: dict[str, Challenge] = {}
        self._challenge = challenge

    def offer(self, devices: Iterable[Member], now: float, *, again: bool = False) -> Sends:
        """A member is offered its own model, and any other device the fleet's to refine."""
        if again or not self.unacknowledged:
            self.offered_at = now
        sends: Sends = []
        for device in devices:
            name = device.name
            if device.configured and (name in self._own or not (self._baseline or self._challenge)):
                payload = self._short.pop(name, None) or self._own.get(name, self._fleet)
                keep = not (self._baseline or self._challenge)
                request = EvaluateRequest(self._id, self._stage, payload, keep, self._challenge)
                sends.append((name, request))
                self.unacknowledged.add(name)
        return sends

    def acknowledge(self, device: Member, result: EvaluateResult) -> str | None:
        """Returns what is wrong with the receipt, if anything is."""
        if result.request != self._id:
            return None
        self.unacknowledged.discard(device.name)
        if not all(each.sound for each in (result.train, result.test) if each):
            return "its scores were negative or not finite"
        if self._challenge:
            found = result.challenge
            if found and found.excess.sound and 0 <= found.before < math.inf:
                self.challenges[device.name] = found
        elif device.name in self._own:
            self.unscored.discard(device.name)
            if not self._baseline:
                device.scores.train, device.scores.test = result.train, result.test
            elif result.test:
                device.scores.baselines[self._baseline] = result.test
        return None

    def release(self, name: str) -> None:
        """The device's stream has ended, so no receipt is awaited."""
        self.unacknowledged.discard(name)

    def withdraw(self, name: str) -> None:
        """Erase the device's own model."""
        self._own.pop(name, None)
        self._short.pop(name, None)
