"""Each device's rhythm: whether one that is away is asleep, overdue, or to be set aside."""

import logging
import math

import numpy as np

from fedmocha.coordinator.member import Member, Roster, Timings
from fedmocha.coordinator.plan.stopping import SECONDS_TO_RETURN
from fedmocha.coordinator.timing import Timing
from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.core.figures import duration

_HOUR, _DAY, _WEEK = 3_600.0, 86_400.0, 604_800.0
_SHORTEST_SLEEP = 60.0  # Seconds. A shorter absence is a broken link.
_ABSENCES_FOR_A_RHYTHM = 3
# What is remembered of the longest absence at each return. A weekend outlasts the week's nights.
_MEMORY = 0.9
# In units of the longest absence.
_OVERDUE, _LONG_OVERDUE = 2.0, 5.0
_log = logging.getLogger(__name__)


class Attendance:
    def __init__(self, timings: Timings, timing: Timing, *, lasting: bool) -> None:
        """A `lasting` fleet does not end with its training."""
        self._timings, self._timing, self._lasting = timings, timing, lasting
        self._has_warned, self.review_at = False, math.inf
        """No device becomes overdue before this."""

    def arrive(self, device: Member, now: float) -> None:
        timings, number = self._timings, device.number
        absence = now + self._timing.calendar - timings["left_at"].item(number)
        if absence >= _SHORTEST_SLEEP:
            longest = timings["longest_absence"]
            longest[number] = max(absence, _MEMORY * longest[number])
            timings["absences"][number] += 1
            self._check_limit(device, absence)
        timings["left_at"][number], timings["asleep"][number] = math.nan, False

    def _check_limit(self, device: Member, absence: float) -> None:
        limit = self._timing.forget_after
        if limit is not None and absence > limit and device.timing.visits and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s sleeps for %s, and devices are set aside after %s: raise --forget-after",
                device.name,
                duration(absence),
                duration(limit),
            )

    def record_visit(self, device: Member) -> None:
        self._timings["visits"][device.number] = True

    def leave(self, device: Member, now: float) -> None:
        timings, numbers = self._timings, np.array([device.number])
        timings["left_at"][numbers] = now + self._timing.calendar
        timings["asleep"][numbers] = self.sleepers(numbers)
        self._plan_review(numbers)

    def restarted(self) -> None:
        """Sleepers that were connected when the coordinator stopped are away now."""
        numbers = np.arange(len(self._timings))
        unseen = self.sleepers(numbers) & np.isnan(self._timings["left_at"][numbers])
        self._timings["asleep"][numbers[unseen]] = True
        if self._timings["asleep"].any():
            self.review_at = -math.inf

    def review(self, now: float) -> None:
        """Note which sleepers have become overdue."""
        timings, self.review_at = self._timings, math.inf
        numbers = np.flatnonzero(timings["asleep"])
        unseen = numbers[np.isnan(timings["left_at"][numbers])]
        timings["left_at"][unseen] = now + self._timing.calendar
        timings["asleep"][numbers] = now < self._overdue_at(numbers)
        self._plan_review(numbers)

    def _plan_review(self, numbers: Indices) -> None:
        asleep = numbers[self._timings["asleep"][numbers]]
        self.review_at = float(self._overdue_at(asleep).min(initial=self.review_at))

    def _overdue_at(self, numbers: Indices) -> Array:
        timings = self._timings
        guessed = _DAY * (timings["visits"][numbers] & ~self._has_rhythm(numbers))
        usual = np.maximum(timings["longest_absence"][numbers], guessed)
        return np.asarray(timings["left_at"][numbers] - self._timing.calendar + _OVERDUE * usual)

    def _has_rhythm(self, numbers: Indices) -> Mask:
        return np.asarray(self._timings["absences"][numbers] >= _ABSENCES_FOR_A_RHYTHM)

    def sleepers(self, numbers: Indices) -> Mask:
        """Those that are known to come and go."""
        timings = self._timings
        return np.asarray(timings["visits"][numbers] | (timings["absences"][numbers] > 0))

    def counted_on(self, roster: Roster) -> int:
        """How many a quorum is of. A lasting fleet waits for all that belong to it."""
        if self._lasting:
            return len(roster)
        just_left = roster.column("silence") < SECONDS_TO_RETURN
        return int((roster.present() | self.sleepers(roster.numbers) | just_left).sum())

    def count_silence(self, roster: Roster, heard: Mask, elapsed: float) -> None:
        silence = np.where(heard, 0.0, roster.column("silence") + elapsed)
        self._timings.write(roster.numbers, silence=silence)

    def pardon(self, device: Member) -> None:
        self._timings["silence"][device.number] = 0.0

    def long_overdue(self, roster: Roster) -> list[Member]:
        overdue = roster.column("silence") > self._allowed_silence(roster.numbers)
        return [roster.devices[row] for row in np.flatnonzero(overdue)]

    def patience_left(self, numbers: Indices) -> float:
        """Seconds of silence until one of these is set aside, or is no longer counted on."""
        silence = self._timings["silence"][numbers]
        left = self._allowed_silence(numbers) - silence
        if not self._lasting:
            left = np.append(left, SECONDS_TO_RETURN - silence[silence < SECONDS_TO_RETURN])
        return float(left.min(initial=math.inf))

    def _allowed_silence(self, numbers: Indices) -> Array:
        """How long each may keep the others from their certificate."""
        if self._timing.forget_after is not None:
            return np.full(len(numbers), self._timing.forget_after)
        least = np.where(self._has_rhythm(numbers), _HOUR, _WEEK)
        return np.asarray(
            np.maximum(_LONG_OVERDUE * self._timings["longest_absence"][numbers], least)
        )

    def usual_lull(self, numbers: Indices) -> float:
        """How long it may be until any of these connects, if there is no outage."""
        if not self.sleepers(numbers).any():
            return 0.0
        return max(float(np.median(self._timings["longest_absence"][numbers])), _SHORTEST_SLEEP)
