"""Getting each device its model, and its scores back. Nothing else writes a `Scorecard`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from fedmocha.coordinator.member import Member
from fedmocha.coordinator.scheduler import Sends
from fedmocha.coordinator.strategy import ModelUpdates, Strategy
from fedmocha.core.metrics import Scores
from fedmocha.protocol.messages import Challenge, EvaluateRequest, EvaluateResult, Payload


def erase_scores(device: Member) -> None:
    device.scores.train = device.scores.test = device.scores.compared = None
    device.scores.baselines.clear()
    device.scores.declined = False


def _score_baseline(device: Member, name: str, test: Scores) -> None:
    scores = device.scores
    if scores.compared_version not in (0, device.data_version):
        scores.baselines.clear()
    scores.baselines[name], scores.compared = test, None
    scores.compared_version = device.data_version


def _score_own(device: Member, result: EvaluateResult) -> None:
    scores = device.scores
    scores.declined = result.declined
    if result.declined:
        return
    scores.train, scores.test = result.train, result.test
    if not scores.baselines:
        return
    if scores.compared_version:
        same_rows = scores.compared_version == device.data_version
    else:  # An earlier release scored the baselines, and did not say on which rows.
        rows = {result.test and result.test.rows}
        same_rows = rows == {each.rows for each in scores.baselines.values()}
    if same_rows:
        scores.compared = result.test


class Delivery:
    """The version of the fleet's models that is on offer, until another replaces it."""

    def __init__(self) -> None:
        self.current = False
        """The models on offer are the best that there are."""
        self.outdated: set[str] = set()
        """Devices whose rows have changed since those were made."""
        self.informed: set[int] = set()
        """The numbers of those that have sent a FitResult on their present streams."""
        self.cancel()

    def cancel(self) -> None:
        self.answered: set[str] = set()
        """Of this version or, where devices take turns, of any in this stage."""
        self.challenges: dict[str, Challenge] = {}
        self._withdraw_offer()

    def _withdraw_offer(self) -> None:
        self.id: int | None = None
        """None while nothing is on offer."""
        self.awaited: set[str] = set()
        self.unscored: set[str] = set()
        self.offered_at = math.inf
        """When the longest wait for an EvaluateResult began, or the requests were last repeated."""
        self._own: Mapping[str, Payload] = {}
        self._short: Mapping[str, Payload] = {}
        self._withdrawn: set[str] = set()
        self._offered: set[str] = set()
        """A request that is repeated has the whole model."""

    def begin(
        self,
        strategy: Strategy,
        request: EvaluateRequest,
        updates: ModelUpdates,
        spreads: Mapping[str, float],
        *,
        scored: bool = False,
    ) -> None:
        """Each device is sent this `request`, with its model for a payload. `scored` says that
        these are the models that the devices scored before a restart."""
        if strategy.in_turns:
            self._withdraw_offer()
        else:
            self.cancel()
        self.id, self._request, self._stage = request.id, request, strategy.stage
        (self._own, self._fleet, self._short), self._spreads = updates, spreads
        self.unscored = set() if scored else set(strategy.row)

    def offer(self, devices: Iterable[Member], now: float, *, again: bool = False) -> Sends:
        """A device is offered its own model or, if it has none, the fleet's to refine."""
        if self.id is None:
            return []
        if again or not self.awaited:
            self.offered_at = now
        sends: Sends = []
        for device in devices:
            name = device.name
            if device.configured and (self._request.keep or self._has_own(name)):
                payload = self._payload(device)
                spread = self._spreads.get(name, self._spreads.get(""))
                sends.append((name, replace(self._request, payload=payload, spread=spread)))
                self.awaited.add(name)
                self._offered.add(name)
        return sends

    def _has_own(self, name: str) -> bool:
        return name in self._own and name not in self._withdrawn

    def _payload(self, device: Member) -> Payload:
        name = device.name
        if name in self._withdrawn:
            return self._fleet
        if device.number in self.informed and name in self._short and name not in self._offered:
            return self._short[name]
        return self._own.get(name, self._fleet)

    def acknowledge(self, device: Member, result: EvaluateResult) -> str | None:
        """Returns what is wrong with the result, if anything is."""
        if result.request != self.id:
            return None
        self.awaited.discard(device.name)
        if not all(each.sound for each in (result.train, result.test) if each):
            return "its scores were negative or not finite"
        if self._stage.tuning:
            return None
        self.answered.add(device.name)
        if self._request.challenge:
            found = result.challenge
            # One that has declined the last model cannot speak for the settings that gave that.
            if found and found.sound and not device.scores.declined:
                self.challenges[device.name] = found
        elif self._has_own(device.name):
            self.unscored.discard(device.name)
            if self._stage.baseline and result.test:
                _score_baseline(device, self._stage.baseline, result.test)
            elif not self._stage.baseline:
                _score_own(device, result)
        return None

    def release(self, device: Member) -> None:
        """The device's stream has ended, so no result is awaited."""
        self.awaited.discard(device.name)
        self.informed.discard(device.number)

    def withdraw(self, name: str) -> None:
        """The device's own model is on offer no more."""
        self.answered.discard(name)
        self._withdrawn.add(name)
