"""When rounds open and close, who is sent a request, and which results count.

A result is only queued when it arrives, which costs the same in a fleet of any size. The rest is
done on arrays, once a round. Devices go by `Member.number`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fedmocha.coordinator.history import Outcome
from fedmocha.coordinator.member import Member, Roster, Timings
from fedmocha.coordinator.strategy import Aggregation, Strategy
from fedmocha.coordinator.timing import Timing
from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.protocol.chain import Chain, wholes
from fedmocha.protocol.messages import Downlink, FitRequest, FitResult, Payload
from fedmocha.protocol.stack import Stack, take, values

# The deadline is this many times what the median device needs.
_HEADROOM = 2.0
# How much of an earlier, greater need is remembered: work varies from round to round.
_MEMORY = 0.7
_LONGEST_DEADLINE = 600.0
_REQUESTS_REMEMBERED = 8
# A device whose time runs out at a θ above this did too little to be worth its transfers.
_USELESS_THETA = 0.5
_MOST_STRETCH = 1_000.0
# The quick devices wait for a straggler once they move this much less than its last result did.
_AHEAD = 0.05
# Or after so many rounds, if this share of the fleet is still at work: the error is then theirs.
# Tuning can do without those, but never goes on without most of the fleet.
_MOST_ROUNDS_AHEAD, _MANY_STRAGGLERS = 3, 0.2
_LONGEST_PAUSE = 5.0
_UNFINISHED = 0.25


@dataclass(slots=True)
class Group:
    """A message of one kind for each of these devices."""

    names: Sequence[str]
    messages: Sequence[Downlink]


Sends = list[tuple[str, Downlink] | Group]


def pairs(sends: Sends) -> Iterator[tuple[str, Downlink]]:
    """Each message with its device's name, for a driver that sends them one by one."""
    for each in sends:
        if isinstance(each, Group):
            yield from zip(each.names, each.messages, strict=True)
        else:
            yield each


@dataclass(slots=True, eq=False)
class _Sent:
    """One round's requests, as far as they may still be answered."""

    ids: Indices
    requests: Sequence[FitRequest]
    time: float
    round: int
    deadline: float
    """The round's, which a first guess may shorten."""
    promised: float
    """The deadline that the requests gave, before each device's `stretch`."""

    def request(self, id: int) -> FitRequest:
        if type(self.requests) is Stack:  # Where one is wanted by itself, the others will be too.
            self.requests = list(self.requests)
        return self.requests[int(self.ids.searchsorted(id))]


class Answers(NamedTuple):
    """A stack of results to one round's requests, or a single result."""

    numbers: Sequence[int]
    requests: Sequence[FitRequest]
    results: Sequence[FitResult]
    times: Sequence[float]
    sent: _Sent

    def without(self, numbers: set[int]) -> "Answers":
        kept = [i for i, number in enumerate(self.numbers) if number not in numbers]
        return Answers._make([*(take(column, kept) for column in self[:-1]), self.sent])


class Scheduler:
    """A device's unanswered requests all have one base, so at most one of their results counts."""

    def __init__(
        self, timing: Timing, timings: Timings, deadline: float | None, nonce: int, number: int
    ) -> None:
        """A `deadline` that is given is every round's."""
        self.timing, self._timings = timing, timings
        self.number = number
        """Of the last round closed."""
        self.deadline = deadline or timing.first_deadline
        self._pause = 0.0
        """The last rest between two rounds, which spares batteries and bandwidth."""
        self.answers: list[Answers] = []
        self._answered: set[int] = set()
        self._unanswered: dict[int, dict[int, _Sent]] = {}
        """Each device's requests by id, oldest first."""
        self._awaited: set[int] = set()
        self._opened_at: float | None = None
        """None between rounds."""
        self._rests_until = -math.inf
        self._newcomer = False
        """A device has come that the open round has not asked."""
        self._late_movement = 1.0
        """How far the last late result moved its model."""
        self._guessing = 0
        """While the deadline is only a guess: how many results it takes to know better."""
        self._fixed, self._last_id = deadline is not None, nonce << 32

    @property
    def wake_at(self) -> float:
        """When the open round is to close, or the next to open."""
        if self._opened_at is None:
            return self._rests_until
        if (self.answers and not self._awaited) or (self._newcomer and self._unattended):
            return -math.inf
        return self._opened_at + self.deadline

    def results_before_change(self, numbers: Sequence[int]) -> int:
        """How many results, from these devices in turn, it takes before `wake_at` may move. A
        driver may hand over as many at once."""
        if self._opened_at is None:
            return 1 if self._unanswered else len(numbers)
        if self._guessing:
            numbers = numbers[: self._guessing - len(self._answered)]
        awaited = self._awaited.copy()
        for count, number in enumerate(numbers, 1):
            awaited.discard(number)
            if not awaited:
                return count
        return len(numbers)

    @property
    def is_open(self) -> bool:
        return self._opened_at is not None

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
        self, roster: Roster, strategy: Strategy, resting: Mask, now: float, *, waits_for_all: bool
    ) -> Sends:
        """With nobody to ask and no result to count, there is no round."""
        timings, present = self._timings, roster.present()
        askable_at = np.where(present & ~resting, self._askable_at()[roster.numbers], math.inf)
        rows, self._newcomer = np.flatnonzero(askable_at <= now), False
        if not (len(rows) or self.answers):
            self._opened_at, self._rests_until = None, float(askable_at.min(initial=math.inf))
            return []
        needs = np.sort(timings["need"][roster.numbers[present]])
        needs = needs[needs > 0]
        if waits_for_all and not self._fixed:
            self.deadline = math.inf
        elif needs.size and not self._fixed:
            median = needs.item((len(needs) - 1) // 2)
            wanted = min(_HEADROOM * median * strategy.workload, _LONGEST_DEADLINE)
            self.deadline = max(wanted, self.timing.shortest_deadline)
        if strategy.in_turns and not self._fixed:  # There may be no next round for a day.
            self.deadline = max(self.deadline, self.timing.first_deadline)
        self._opened_at, self._rests_until = now, -math.inf
        numbers = roster.numbers[rows]
        guesses = not (self._fixed or waits_for_all or (timings["need"][numbers] > 0).any())
        guessing = (len(rows) + 1) // 2
        self._guessing = guessing if guesses and guessing > len(self._answered) else 0
        awaited = timings["punctual"][numbers] | math.isinf(self.deadline)
        self._awaited = set(numbers[awaited].tolist())
        ids = self.take_ids(len(rows))
        sent = self._request(numbers, ids, strategy.setup.key, strategy.configure(rows, ids), now)
        return [Group(take(roster.names, rows.tolist()), sent.requests)] if ids else []

    def _askable_at(self) -> Array:
        """By number: at once, or when its request is so overdue that it is taken for lost."""
        timings, askable_at = self._timings, np.full(len(self._timings), -math.inf)
        askable_at[list(self._answered)] = math.inf
        if self._unanswered:
            numbers, time, deadline, _, _ = self._outstanding(latest=True)
            allowed, usual = deadline * timings["stretch"][numbers], timings.turnaround(numbers)
            patience = np.where(usual <= allowed, allowed, 1.5 * usual)
            askable_at[numbers] = time + np.maximum(patience, self.timing.resend_after)
        return askable_at

    def _outstanding(self, *, latest: bool = False) -> tuple[Any, ...]:
        """The devices at work, and of the oldest or the latest request of each: when it was sent,
        its deadline, the deadline promised, and its round."""
        ends = (list(own.values())[-1 if latest else 0] for own in self._unanswered.values())
        table = np.array([(sent.time, sent.deadline, sent.promised, sent.round) for sent in ends])
        return np.fromiter(self._unanswered, np.intp), *table.reshape(-1, 4).T

    def _request(
        self, numbers: Indices, ids: range, stage: int, payloads: Sequence[Payload], now: float
    ) -> _Sent:
        """Put the payloads in envelopes, and remember that those are unanswered."""
        id_column: Any = np.arange(ids.start, ids.stop)
        deadlines: Any = self.deadline * self._timings["stretch"][numbers]
        round_trips: Any = np.nan_to_num(self._timings["round_trip"][numbers])
        requests: Sequence[FitRequest]
        if isinstance(payloads, Stack):
            whole = FitRequest(id_column, stage, deadlines, round_trips, payloads.whole)
            requests = Stack(whole, len(ids))
        else:
            rest = zip(deadlines.tolist(), round_trips.tolist(), payloads, strict=True)
            requests = [FitRequest(id, stage, *own) for id, own in zip(ids, rest, strict=True)]
        sent = _Sent(id_column, requests, now, self.number, self.deadline, self.deadline)
        for number, id in zip(numbers.tolist(), ids, strict=True):
            own = self._unanswered.setdefault(number, {})
            if len(own) == _REQUESTS_REMEMBERED:
                del own[list(own)[1]]  # The oldest is the likeliest to be answered late.
            own[id] = sent
        return sent

    def receive(
        self, numbers: Sequence[int], results: Sequence[FitResult], times: Sequence[float]
    ) -> list[int]:
        """Queue a stack of results, in the order of their requests, or a single one. Returns the
        devices whose results were not stale. Any other result of theirs now is."""
        taken: list[int] = []
        ids, unanswered = values(results, "request"), self._unanswered
        by_round: dict[_Sent, list[int]] = defaultdict(list)
        for position, number in enumerate(numbers):
            if (own := unanswered.get(number)) and (sent := own.get(ids[position])):
                del unanswered[number]
                by_round[sent].append(position)
            elif own and len(own) == _REQUESTS_REMEMBERED:
                oldest, recent, *_ = own
                if oldest < ids[position] < recent:
                    # Its requests are replaced and forgotten faster than it can answer one.
                    self._timings["work_seconds"][number] = times[position] - own[recent].time
        for sent, positions in by_round.items():
            if type(results) is Stack:
                places: Any = sent.ids.searchsorted(take(ids, positions))
                asked = take(numbers, positions), take(sent.requests, places)
                answers = Answers(*asked, take(results, positions), take(times, positions), sent)
            else:
                answers = Answers(numbers, [sent.request(ids[0])], results, times, sent)
            self.answers.append(answers)
            taken += answers.numbers
        self._answered.update(taken)
        self._awaited.difference_update(taken)
        if taken and self._opened_at is None:
            self.stop_resting()
        elif self._opened_at is not None and 0 < self._guessing <= len(self._answered):
            self._shorten_deadline(self._opened_at)
        return taken

    def _shorten_deadline(self, opened_at: float) -> None:
        """Half of the devices have answered, which shows what they need."""
        waited = max(max(each.times) for each in self.answers) - opened_at
        self.deadline = min(self.deadline, max(_HEADROOM * waited, self.timing.shortest_deadline))
        self._guessing = 0
        for number in self._awaited:
            next(reversed(self._unanswered[number].values())).deadline = self.deadline

    def answered(self) -> Indices:
        """The devices of the queued `answers`, in their order."""
        return np.fromiter(chain.from_iterable(each.numbers for each in self.answers), np.intp)

    def worth(self) -> dict[int, float]:
        """How much of a round's work each of the queued `answers` has done."""
        return {
            number: 1.0 if result.solved and not result.resync else _UNFINISHED
            for each in self.answers
            for number, result in zip(each.numbers, each.results, strict=True)
        }

    def close(self, aggregation: Aggregation | None, expected: Indices, now: float) -> Indices:
        """Returns an `Outcome` for each device, by its number."""
        timings, outcomes = self._timings, np.full(len(self._timings), Outcome.ABSENT, np.uint8)
        outcomes[expected] = Outcome.MISSING
        if aggregation:
            self._count(aggregation, outcomes)
        timings["missed_rounds"][np.flatnonzero(outcomes == Outcome.MISSING)] += 1
        if self._unanswered:
            numbers, time, deadline, _, _ = self._outstanding()
            timings["punctual"][numbers[now >= time + deadline]] = False
            self._free_answered_requests()
        self.answers, self._answered, self._opened_at = [], set(), None
        self.number += 1
        return outcomes

    def _count(self, aggregation: Aggregation, outcomes: Indices) -> None:
        """Note in each device's timing how it answered."""
        answers, numbers, timings = self.answers, self.answered(), self._timings
        results = Chain([each.results for each in answers])
        seconds, left = results.column("seconds")[:, 0], results.column("theta")[:, 0]
        of_parts = [
            (each.sent.time, each.sent.deadline, each.sent.round, wholes(each.results)[0].resync)
            for each in answers
        ]
        sent_at, deadline, round, resync = np.repeat(of_parts, np.diff(results.starts), axis=0).T
        solved, worked = results.column("solved")[:, 0] > 0, resync == 0
        turnaround = np.fromiter(chain.from_iterable(x.times for x in answers), float) - sent_at
        work = np.where(seconds > 0, np.minimum(seconds, turnaround), 0.0)
        timings.write(numbers, work_seconds=work, round_trip=turnaround - work)
        timings.write(numbers, punctual=turnaround <= deadline)
        need = np.fmax(turnaround + work * ~solved, _MEMORY * timings["need"][numbers])
        timings.write(numbers, worked, need=need)
        if not self._fixed:
            useless = ~solved & (left > _USELESS_THETA)
            stretch = timings["stretch"][numbers] * np.where(useless, 4.0, 0.7)
            timings.write(numbers, worked, stretch=stretch.clip(1.0, _MOST_STRETCH))
        counted, passes = np.ones(len(numbers), bool), aggregation.passes
        counted[list(aggregation.rejected)] = False
        timings["last_round"][numbers[counted]] = self.number + 1
        useful, total = counted & ~np.isnan(passes), timings["total_passes"][numbers] + passes
        timings.write(numbers, useful, passes=passes, total_passes=total)
        timings.write(numbers, useful, theta=aggregation.theta, solved=solved)
        on_time = np.where(solved, Outcome.REPLIED, Outcome.PARTIAL)
        outcomes[numbers[counted]] = np.where(round < self.number, Outcome.LATE, on_time)[counted]

    def _free_answered_requests(self) -> None:
        """Or one unanswered request would keep its whole round's alive."""
        still: dict[_Sent, list[int]] = defaultdict(list)
        for own in self._unanswered.values():
            for id, sent in own.items():
                still[sent].append(id)
        for sent, ids in still.items():
            places: Any = sent.ids.searchsorted(sorted(ids))
            sent.ids, sent.requests = sent.ids[places], take(sent.requests, places)

    def stragglers_due(
        self, devices: int, movement: float, late: bool, now: float, *, final: bool
    ) -> float | None:
        """If the quick devices have little to learn until one still at work answers, when that is
        to be expected at the latest."""
        self._late_movement = movement if late else self._late_movement
        if not self._unanswered:
            return None
        numbers, time, _, promised, round = self._outstanding()
        allowed = promised * self._timings["stretch"][numbers]
        due = time + np.maximum(allowed, 1.5 * self._timings.turnaround(numbers))
        if not (at_work := now < due).any():
            return None
        if final:
            far_ahead = self.number - round[at_work].min() >= _MOST_ROUNDS_AHEAD
            many = far_ahead and at_work.sum() >= _MANY_STRAGGLERS * devices
        else:
            many = 2 * at_work.sum() > devices
        little_to_learn = movement <= _AHEAD * self._late_movement
        return float(due[at_work].min()) if many or little_to_learn else None

    def rest(self, now: float, due: float | None = None) -> None:
        """Any result ends it."""
        self._pause = min(max(1.5 * self._pause, self.deadline / 4), _LONGEST_PAUSE)
        self._rests_until = max(now + self._pause, min(due or now, now + _LONGEST_PAUSE))

    def look_again_by(self, time: float) -> None:
        self._rests_until = min(self._rests_until, time)

    def stop_resting(self) -> None:
        self._pause, self._rests_until = 0.0, -math.inf

    def expect(self, device: Member, *, afresh: bool = False) -> None:
        """The device can be asked now. `afresh`, its lateness so far is not held against it."""
        self._newcomer, self._rests_until = True, -math.inf
        if afresh:
            self._timings["punctual"][device.number] = True

    def withdraw(self, number: int) -> None:
        """No result of the device's earlier requests will count, and no round waits for one."""
        self._unanswered.pop(number, None)
        self._awaited.discard(number)

    def discard(self, numbers: set[int]) -> None:
        """Withdraw the devices' requests, and drop the results that they have sent."""
        for number in numbers:
            self.withdraw(number)
        if not numbers.isdisjoint(self._answered):
            self._answered -= numbers
            left = (each.without(numbers) for each in self.answers)
            self.answers = [each for each in left if each.numbers]

    def clear(self) -> None:
        self.answers, self._answered, self._unanswered, self._awaited = [], set(), {}, set()
        self._opened_at, self._rests_until = None, -math.inf
