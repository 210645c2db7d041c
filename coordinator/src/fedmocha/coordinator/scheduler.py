"""When rounds open and close, who is sent an order, and which replies count.

Nothing else writes a device's `DeviceTiming`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median_low

from fedmocha.coordinator.history import Outcome
from fedmocha.coordinator.member import Member
from fedmocha.coordinator.strategy import Aggregation
from fedmocha.coordinator.timing import Timing
from fedmocha.protocol.messages import Downlink, FitRequest, FitResult, Payload

Sends = list[tuple[str, Downlink]]

# The deadline is this many times what the median device needs.
_HEADROOM = 2.0
# How much of an earlier, greater need is remembered: work varies from round to round.
_MEMORY = 0.7
_LONGEST_DEADLINE = 600.0
_REQUESTS_REMEMBERED = 8
# A device whose time runs out at a θ above this did too little to be worth its transfers.
_USELESS_THETA = 0.5
_MOST_STRETCH = 1_000.0
# The quick devices wait for a straggler once they move this much less than its last reply did.
_AHEAD = 0.05
# Or after so many rounds, if this share of the fleet is still at work: the error is then theirs.
# Tuning can do without those, but never goes on without most of the fleet.
_MOST_ROUNDS_AHEAD, _MANY_STRAGGLERS = 3, 0.2
_LONGEST_PAUSE = 5.0


@dataclass(slots=True)
class Sent:
    request: FitRequest
    time: float
    round: int
    deadline: float
    """The round's. The order of a very slow device allows it longer."""


@dataclass(slots=True)
class Answer:
    device: Member
    request: FitRequest
    result: FitResult
    late: bool


class Scheduler:
    """A device's unanswered orders all have one base, so at most one of their replies counts."""

    def __init__(
        self, timing: Timing, fixed_deadline: float | None, nonce: int, number: int
    ) -> None:
        self.timing = timing
        self.number = number
        """Of the last round closed."""
        self.deadline = fixed_deadline or timing.first_deadline
        self.pause = 0.0
        """The last rest between two rounds, which spares batteries and bandwidth."""
        self.answers: dict[str, Answer] = {}
        self._opened_at: float | None = None
        """None between rounds."""
        self._rests_until = -math.inf
        self._newcomer = False
        """A device has come that the open round has not asked."""
        self._news = 1.0
        """How far the last late reply moved its model."""
        self._guessing = 0
        """While the deadline is only a guess: how many answers it takes to know better."""
        self._fixed, self._last_id = fixed_deadline is not None, nonce << 32
        self._unanswered: dict[str, list[Sent]] = {}
        self._awaited: set[str] = set()

    @property
    def wake_at(self) -> float:
        """When the open round is to close, or the next to open."""
        if self._opened_at is None:
            return self._rests_until
        if (self.answers and not self._awaited) or (self._newcomer and self._unattended):
            return -math.inf
        return self._opened_at + self.deadline

    @property
    def is_busy(self) -> bool:
        """A round is open, and somebody has been asked in it."""
        return self._opened_at is not None and not self._unattended

    @property
    def _unattended(self) -> bool:
        return not (self._unanswered or self.answers)

    def has_round_to_close(self, now: float) -> bool:
        """A round in which nobody was there to be asked is opened afresh, now that somebody is."""
        opened_at = self._opened_at
        return opened_at is not None and not (self._unattended and now < opened_at + self.deadline)

    def take_ids(self, count: int) -> range:
        """Ids that no run of this coordinator has used."""
        self._last_id += count + 1
        return range(self._last_id - count, self._last_id)

    def open(
        self,
        devices: Sequence[Member],
        now: float,
        stage: int,
        ask: Callable[[list[Member], range], Sequence[Payload]],
        *,
        waits_for_all: bool,
        workload: float = 1.0,
    ) -> Sends:
        if waits_for_all and not self._fixed:
            self.deadline = math.inf
        elif not self._fixed and (
            needs := [n for d in devices if d.configured and (n := d.timing.need)]
        ):
            wanted = min(_HEADROOM * median_low(needs) * workload, _LONGEST_DEADLINE)
            self.deadline = max(wanted, self.timing.shortest_deadline)
        self._opened_at, self._newcomer, self._rests_until = now, False, -math.inf
        idle = [device for device in devices if device.configured and self._is_idle(device, now)]
        guesses = not (self._fixed or waits_for_all or any(d.timing.need for d in idle))
        self._guessing = (len(idle) + 1) // 2 if guesses else 0
        ids = self.take_ids(len(idle))
        sends: Sends = []
        for id, payload, device in zip(ids, ask(idle, ids), idle, strict=True):
            deadline, round_trip = self.deadline * device.timing.stretch, device.timing.round_trip
            request = FitRequest(id, stage, deadline, round_trip or 0.0, payload)
            unanswered = self._unanswered.setdefault(device.name, [])
            if len(unanswered) == _REQUESTS_REMEMBERED:
                del unanswered[1]  # The oldest is the likeliest to be answered late.
            unanswered.append(Sent(request, now, self.number, self.deadline))
            sends.append((device.name, request))
        self._awaited = {d.name for d in idle if d.timing.punctual or math.isinf(self.deadline)}
        return sends

    def _is_idle(self, device: Member, now: float) -> bool:
        """Whether it has no order, or one so overdue that it is taken for lost."""
        if device.name in self.answers:
            return False
        unanswered = self._unanswered.get(device.name)
        if not unanswered:
            return True
        last, usual = unanswered[-1], device.timing.turnaround
        allowed = last.deadline * device.timing.stretch
        patience = allowed if usual <= allowed else 1.5 * usual
        return now >= last.time + max(patience, self.timing.resend_after)

    def claim(self, name: str, result: FitResult) -> Sent | None:
        """The order that this answers, which no other reply then can. None if it is stale."""
        for sent in self._unanswered.get(name, ()):
            if sent.request.id == result.request:
                self.withdraw(name)
                return sent
        return None

    def count(self, device: Member, sent: Sent, result: FitResult, now: float) -> None:
        """Keep a reply for the round's close."""
        timing, turnaround = device.timing, now - sent.time
        timing.punctual = turnaround <= sent.deadline
        timing.work_seconds = min(result.seconds, turnaround) if result.seconds > 0 else 0.0
        timing.round_trip = turnaround - timing.work_seconds
        if not result.resync:
            need = turnaround if result.solved else turnaround + timing.work_seconds
            timing.need = max(need, _MEMORY * (timing.need or 0.0))
            if not self._fixed and (timing.stretch > 1 or not result.solved):
                useless = not result.solved and result.theta > _USELESS_THETA
                stretch = timing.stretch * (4.0 if useless else 0.7)
                timing.stretch = min(max(stretch, 1.0), _MOST_STRETCH)
        self.answers[device.name] = Answer(device, sent.request, result, sent.round < self.number)
        if self._opened_at is None:
            self.stop_resting()
        elif len(self.answers) == self._guessing:
            known = max(_HEADROOM * (now - self._opened_at), self.timing.shortest_deadline)
            self.deadline = min(self.deadline, known)
            for name in self._awaited:
                self._unanswered[name][-1].deadline = self.deadline

    def close(
        self, aggregation: Aggregation | None, devices: Sequence[Member], now: float
    ) -> dict[int, Outcome]:
        """Returns the outcome for each device that a reply was counted for, by its number."""
        self.number += 1
        outcomes: dict[int, Outcome] = {}
        work = (
            zip(aggregation.passes.tolist(), aggregation.theta.tolist(), strict=True)
            if aggregation
            else ()
        )
        for i, (answer, (passes, theta)) in enumerate(
            zip(self.answers.values(), work, strict=True)
        ):
            if aggregation and i not in aggregation.rejected:
                timing, solved = answer.device.timing, answer.result.solved
                timing.last_round = self.number
                if not math.isnan(passes):
                    timing.passes, timing.theta, timing.solved = passes, theta, solved
                    timing.total_passes += passes
                on_time = Outcome.REPLIED if solved else Outcome.PARTIAL
                outcomes[answer.device.number] = Outcome.LATE if answer.late else on_time
        for device in devices:
            if device.number not in outcomes:
                device.timing.missed_rounds += 1
                unanswered = self._unanswered.get(device.name)
                if unanswered and now >= unanswered[0].time + unanswered[0].deadline:
                    device.timing.punctual = False
        self.answers.clear()
        self._opened_at = None
        return outcomes

    def silent(self, devices: Sequence[Member], elapsed: float) -> list[Member]:
        """Those that have been for too long. Only rounds that somebody answered are to be told
        here, since an outage is no device's fault."""
        for device in devices:
            timing = device.timing
            timing.silence = 0.0 if timing.last_round == self.number else timing.silence + elapsed
        return [device for device in devices if device.timing.silence > self.timing.forget_after]

    def stragglers_due(
        self, devices: Sequence[Member], movement: float, late: bool, now: float, *, final: bool
    ) -> float | None:
        """If the quick devices have little to learn until one still at work replies, when that is
        to be expected at the latest."""
        self._news = movement if late else self._news
        dues, rounds_ahead = [], 0
        for device in devices:
            if unanswered := self._unanswered.get(device.name):
                oldest = unanswered[0]
                due = oldest.time + max(oldest.request.deadline, 1.5 * device.timing.turnaround)
                if now < due:
                    dues.append(due)
                    rounds_ahead = max(rounds_ahead, self.number - oldest.round)
        many = len(dues) >= _MANY_STRAGGLERS * len(devices) and rounds_ahead >= _MOST_ROUNDS_AHEAD
        many = many if final else 2 * len(dues) > len(devices)
        return min(dues) if dues and (many or movement <= _AHEAD * self._news) else None

    def rest(self, now: float, due: float | None = None) -> None:
        """Any reply ends it."""
        self.pause = min(max(1.5 * self.pause, self.deadline / 4), _LONGEST_PAUSE)
        self._rests_until = max(now + self.pause, min(due or now, now + _LONGEST_PAUSE))

    def stop_resting(self) -> None:
        self.pause, self._rests_until = 0.0, -math.inf

    def expect(self, device: Member, *, afresh: bool = False) -> None:
        """The device can be asked now. `afresh`, its silence so far is not held against it."""
        self._newcomer, self._rests_until = True, -math.inf
        if afresh:
            device.timing.silence, device.timing.punctual = 0.0, True

    def withdraw(self, name: str) -> None:
        """No reply to an earlier order of this device's will count, and no round waits for one."""
        self._unanswered.pop(name, None)
        self._awaited.discard(name)

    def discard(self, name: str) -> None:
        """Withdraw the device's orders, and drop its answer if it has given one."""
        self.withdraw(name)
        self.answers.pop(name, None)

    def clear(self) -> None:
        self._unanswered.clear()
        self._awaited.clear()
        self.answers.clear()
        self._opened_at, self._rests_until = None, -math.inf
