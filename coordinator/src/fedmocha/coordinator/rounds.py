"""When rounds open and close, who is sent an order, and which replies count."""

import math
from dataclasses import dataclass
from statistics import median_low

from fedmocha.coordinator.batch import Answer, Batch, wrong_size
from fedmocha.coordinator.device import Device
from fedmocha.coordinator.fit import Fit
from fedmocha.coordinator.record import Outcome
from fedmocha.coordinator.timing import Timing
from fedmocha.core.messages import Downlink, Order, Reply

Sends = list[tuple[str, Downlink]]

# The deadline is this many times what the median device needs.
_HEADROOM = 2.0
# How much of an earlier, greater need is remembered: work varies from round to round.
_MEMORY = 0.7
_LONGEST_DEADLINE = 600.0
_ORDERS_REMEMBERED = 8
# A device whose time runs out at a θ above this did too little to be worth its transfers.
_USELESS_THETA = 0.5
_MOST_STRETCH = 1_000.0


@dataclass(slots=True)
class _Sent:
    order: Order
    time: float
    round: int
    deadline: float
    """The round's. The order of a very slow device allows it longer."""


class Rounds:
    """A device's unanswered orders all have one base, so at most one of their replies counts."""

    def __init__(self, timing: Timing, fixed_deadline: float | None, nonce: int) -> None:
        self.timing = timing
        self.number = 0
        """Of the last round closed."""
        self.deadline = fixed_deadline or timing.first_deadline
        self.closes_at: float | None = None
        """None between rounds."""
        self._opened_at = 0.0
        self._guessing = 0
        """While the deadline is only a guess: how many answers it takes to know better."""
        self._fixed = fixed_deadline is not None
        self._last_id = nonce << 32
        self._unanswered: dict[str, list[_Sent]] = {}
        self._awaited: set[str] = set()
        self._answers: dict[str, Answer] = {}

    def take_ids(self, count: int) -> int:
        """The first of `count` ids that no run of this coordinator has used."""
        self._last_id += count + 1
        return self._last_id - count

    def open(self, fit: Fit, devices: list[Device], tol: float, now: float) -> Sends:
        if fit.step_type.exact_work and not self._fixed:
            self.deadline = math.inf
        elif not self._fixed and (needs := [d.need for d in devices if d.need and d.briefed]):
            wanted = min(_HEADROOM * median_low(needs), _LONGEST_DEADLINE)
            self.deadline = max(wanted, self.timing.shortest_deadline)
        self._opened_at, self.closes_at = now, now + self.deadline
        idle = [device for device in devices if device.briefed and self._is_idle(device, now)]
        adapts = not (self._fixed or fit.step_type.exact_work)
        self._guessing = (len(idle) + 1) // 2 if adapts and not any(d.need for d in idle) else 0
        sends: Sends = []
        orders = fit.orders(idle, self.take_ids(len(idle)), self.deadline, tol)
        for order, device in zip(orders, idle, strict=True):
            unanswered = self._unanswered.setdefault(device.name, [])
            if len(unanswered) == _ORDERS_REMEMBERED:
                del unanswered[1]  # The oldest is the likeliest to be answered late.
            unanswered.append(_Sent(order, now, self.number, self.deadline))
            sends.append((device.name, order))
        self._awaited = {d.name for d in idle if d.punctual or math.isinf(self.deadline)}
        return sends

    def _is_idle(self, device: Device, now: float) -> bool:
        """Whether it has no order, or one so overdue that it is taken for lost."""
        if device.name in self._answers:
            return False
        unanswered = self._unanswered.get(device.name)
        if not unanswered:
            return True
        last = unanswered[-1]
        usual = device.turnaround
        allowed = last.deadline * device.stretch
        patience = allowed if usual <= allowed else 1.5 * usual
        return now >= last.time + max(patience, self.timing.resend_after)

    def accept(self, fit: Fit, device: Device, reply: Reply, now: float) -> bool:
        """Keep the reply for the round's close. False if it is stale, repeated or malformed."""
        for sent in self._unanswered.get(device.name, ()):
            if sent.order.id == reply.order:
                break
        else:
            return False
        self.withdraw(device.name)
        trials = fit.validation.shape[1]
        if fault := wrong_size(sent.order, reply, len(fit.problems), trials, fit.weights):
            device.last_error = fault
            return False
        turnaround = now - sent.time
        device.punctual = turnaround <= sent.deadline
        device.work_seconds = min(reply.seconds, turnaround) if reply.seconds > 0 else 0.0
        device.round_trip = turnaround - device.work_seconds
        if not reply.resync:
            need = turnaround if reply.solved else turnaround + device.work_seconds
            device.need = max(need, _MEMORY * (device.need or 0.0))
            if not self._fixed and (device.stretch > 1 or not reply.solved):
                useless = not reply.solved and reply.theta.max() > _USELESS_THETA
                stretch = device.stretch * (4.0 if useless else 0.7)
                device.stretch = min(max(stretch, 1.0), _MOST_STRETCH)
        self._answers[device.name] = Answer(device, sent.order, reply, sent.round < self.number)
        if len(self._answers) == self._guessing and self.closes_at is not None:
            self._cut_short(_HEADROOM * (now - self._opened_at))
        return True

    def _cut_short(self, deadline: float) -> None:
        self.deadline = min(self.deadline, max(deadline, self.timing.shortest_deadline))
        self.closes_at = self._opened_at + self.deadline
        for name in self._awaited:
            self._unanswered[name][-1].deadline = self.deadline

    def expects_stragglers(self, devices: list[Device], now: float) -> bool:
        """Whether some device is at work on an earlier order, and not overdue by its habits."""
        for device in devices:
            if unanswered := self._unanswered.get(device.name):
                oldest = unanswered[0]
                if now < oldest.time + max(oldest.order.deadline, 1.5 * device.turnaround):
                    return True
        return False

    def withdraw(self, name: str) -> None:
        """No reply to an earlier order of this device's will count, and no round waits for one."""
        self._unanswered.pop(name, None)
        self._awaited.discard(name)

    def discard(self, name: str) -> None:
        """Withdraw the device's orders, and drop its answer if it has given one."""
        self.withdraw(name)
        self._answers.pop(name, None)

    def clear(self) -> None:
        self._unanswered.clear()
        self._awaited.clear()
        self._answers.clear()
        self.closes_at = None

    def due(self, now: float) -> float:
        """When the open round is to close."""
        assert self.closes_at is not None
        return now if self._answers and not self._awaited else self.closes_at

    @property
    def unattended(self) -> bool:
        """No device has an order or has answered one."""
        return not (self._unanswered or self._answers)

    def close(self, fit: Fit, devices: list[Device], tol: float, now: float) -> dict[int, Outcome]:
        """Apply the answers. Returns the outcome for each device that one was counted for."""
        self.number += 1
        outcomes: dict[int, Outcome] = {}
        for batch, faults in fit.absorb(list(self._answers.values()), tol):
            self._note(batch, faults, outcomes)
        for device in devices:
            if device.number not in outcomes:
                device.missed_rounds += 1
                unanswered = self._unanswered.get(device.name)
                if unanswered and now >= unanswered[0].time + unanswered[0].deadline:
                    device.punctual = False
        self._answers.clear()
        self.closes_at = None
        return outcomes

    def _note(self, batch: Batch, faults: dict[int, str], outcomes: dict[int, Outcome]) -> None:
        if not batch.resync:
            passes, theta = batch.passes.mean(axis=1).tolist(), batch.theta.max(axis=1).tolist()
        for position, answer in enumerate(batch.answers):
            device = answer.device
            if position in faults:
                device.last_error = faults[position]
                continue
            device.last_round = self.number
            if not batch.resync:
                device.passes, device.theta = passes[position], theta[position]
                device.total_passes += device.passes
                device.solved = answer.reply.solved
            on_time = Outcome.REPLIED if answer.reply.solved else Outcome.PARTIAL
            outcomes[device.number] = Outcome.LATE if answer.late else on_time
