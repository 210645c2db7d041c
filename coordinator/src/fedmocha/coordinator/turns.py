"""Who has work to do, and who would only be told again what it knows.

While two thirds of the fleet are present, they work in every round, and rest once they can get no
further without the others. With fewer, the fleet trains *in turns*: each device does the work that
is useful when it comes, and a *lap* is over when two thirds have had a turn.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedmocha.coordinator.member import Roster
from fedmocha.coordinator.quorum import has_quorum
from fedmocha.coordinator.strategy import Strategy
from fedmocha.core.arrays import Indices, Mask


class Laps(NamedTuple):
    finished: int
    heard: int
    """Devices that have had a turn in the next."""


class Turns:
    """Of one stage. Devices go by their numbers, and only those that are present cost anything."""

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self.laps: int = saved["laps"] if saved else 0
        self.heard: set[int] = set(saved["heard"] if saved else ())
        """Those that have had a turn in this lap."""
        self.unserved: set[int] = set()
        """Those that are to have the newest model when their turn is over."""
        self._rounds: dict[int, float] = {}
        """Each one's in this turn. Infinite once another would change nothing."""
        self.quiet: set[int] = set()
        """Nothing has moved since their last round, so they have no turn when they come."""
        self._stayed: set[int] = set()
        """Present since the last lap ended. They have a new turn in each."""

    def to_json(self) -> dict[str, Any]:
        return {"laps": self.laps, "heard": sorted(self.heard)}

    def begin(self, number: int) -> None:
        """The device has come, or has new rows."""
        self._rounds.pop(number, None)

    def end(self, number: int) -> None:
        self._rounds.pop(number, None)
        self._stayed.discard(number)
        self.unserved.discard(number)

    def forget(self, number: int) -> None:
        self.end(number)
        self.heard.discard(number)

    def note_movement(self, numbers: Indices, devices: int, *, still: bool) -> None:
        """Of a round with these devices. If all are still, none is waiting for another."""
        self.quiet.update(numbers.tolist())
        if not still or len(self.quiet) >= devices:
            self.quiet = set()

    def begin_all(self) -> None:
        self.quiet = set()
        self._rounds = {}

    def rest(self, numbers: Indices) -> None:
        self._rounds |= dict.fromkeys(numbers.tolist(), math.inf)

    def count(self, worth: Mapping[int, float], counted: Indices) -> None:
        """Each reply was `worth` so much of a round, and some were `counted`."""
        for number, share in worth.items():
            self._rounds[number] = self._rounds.get(number, 0.0) + share
        self.heard.update(counted.tolist())
        self.unserved.update(counted.tolist())

    def end_lap_if_due(self, expected: int, present: Indices) -> None:
        if has_quorum(len(self.heard), expected):
            for number in self._stayed:
                self.begin(number)
            self.laps, self.heard, self._stayed = self.laps + 1, set(), set(present.tolist())

    def resting(self, roster: Roster, strategy: Strategy) -> Mask:
        """By row: those that are present, and have nothing to do."""
        resting = np.zeros(len(roster), bool)
        if self._rounds or strategy.in_turns:
            rows = np.flatnonzero(roster.present())
            rounds = np.array(list(map(self._rounds_of, roster.numbers[rows].tolist())))
            busy = strategy.has_work(rows, rounds) if strategy.in_turns else rounds < math.inf
            resting[rows] = ~busy
        return resting

    def _rounds_of(self, number: int) -> float:
        return self._rounds.get(number, math.inf if number in self.quiet else 0.0)
