"""A token bucket."""

import math


class TokenBucket:
    """Permits `burst` events at once, and one every `period` seconds in the long run."""

    __slots__ = ("_burst", "_full_at", "_period")

    def __init__(self, burst: int, period: float) -> None:
        self._burst = burst
        self._period = period
        self._full_at = -math.inf

    def wait(self, now: float) -> float:
        """Seconds until an event is permitted."""
        return max(self._full_at - (self._burst - 1) * self._period - now, 0.0)

    def spend(self, now: float, events: float = 1.0) -> None:
        self._full_at = max(self._full_at, now) + events * self._period
