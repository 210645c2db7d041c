"""Getting each device its model, and its scores back. Nothing else writes a `Scorecard`."""

import math
from collections.abc import Iterable, Set
from dataclasses import replace

from fedmocha.coordinator.learner import Learner
from fedmocha.coordinator.membership import Member
from fedmocha.coordinator.scheduler import Sends
from fedmocha.protocol.messages import Contest, Receipt


def erase_scores(device: Member) -> None:
    device.scores.train = device.scores.test = None
    device.scores.baselines.clear()


class Delivery:
    """One version of the fleet's models, on offer until another replaces it."""

    def __init__(
        self,
        learner: Learner,
        id: int,
        *,
        scored: bool = False,
        informed: Set[str] = frozenset(),
        contest: bool = False,
    ) -> None:
        """`scored` says that these are the models that the devices scored before a restart. The
        `informed` have replied on their present streams. In a `contest` nobody keeps them."""
        self.unacknowledged: set[str] = set()
        self.unscored = set() if scored else set(learner.row)
        self.offered_at = math.inf
        """When the longest wait for a receipt began, or the offers were last repeated."""
        self._id, self._baseline = id, learner.stage.baseline
        self._own, self._fleet, short = learner.offers(id)
        self._short = {name: offer for name, offer in short.items() if name in informed}
        self.contests: dict[str, Contest] = {}
        self._contest = contest

    def offer(self, devices: Iterable[Member], now: float, *, again: bool = False) -> Sends:
        """A member is offered its own model, and any other device the fleet's to refine."""
        if again or not self.unacknowledged:
            self.offered_at = now
        sends: Sends = []
        for device in devices:
            name = device.name
            if device.briefed and (name in self._own or not (self._baseline or self._contest)):
                offer = self._short.pop(name, None) or self._own.get(name, self._fleet)
                offer = replace(offer, keep=False, contest=True) if self._contest else offer
                sends.append((name, offer))
                self.unacknowledged.add(name)
        return sends

    def acknowledge(self, device: Member, receipt: Receipt) -> str | None:
        """Returns what is wrong with the receipt, if anything is."""
        if receipt.offer != self._id:
            return None
        self.unacknowledged.discard(device.name)
        if not all(each.sound for each in (receipt.train, receipt.test) if each):
            return "its scores were negative or not finite"
        if self._contest:
            found = receipt.contest
            if found and found.excess.sound and 0 <= found.before < math.inf:
                self.contests[device.name] = found
        elif device.name in self._own:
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
        self._own.pop(name, None)
        self._short.pop(name, None)
