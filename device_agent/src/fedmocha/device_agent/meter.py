"""A solver's allowance of work, on a real clock or a virtual one."""

import time
from typing import Protocol

# About two milliseconds on a laptop and fifty on a small board.
_SLICE_FLOPS = 1e7


class Meter(Protocol):
    """Starts running when a request is taken up."""

    def limit(self, seconds: float) -> None:
        """Allow this much time in all."""

    def grant(self) -> float:
        """Floating-point operations for the next slice of work; 0 once the time is up."""

    def spend(self, flops: float) -> None:
        """Account for work done."""

    def elapsed(self) -> float:
        """Seconds so far."""


class ClockMeter:
    """Hands out short slices until the time is up. On Windows, `monotonic` would tick only every
    16 ms, which is longer than many a solve."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._seconds = 0.0
        self._cancelled = False

    def limit(self, seconds: float) -> None:
        self._seconds = seconds

    def cancel(self) -> None:
        """Make the solver return at the end of its slice. Safe from any thread."""
        self._cancelled = True

    def grant(self) -> float:
        return 0.0 if self._cancelled or self.elapsed() >= self._seconds else _SLICE_FLOPS

    def spend(self, flops: float) -> None:
        pass

    def elapsed(self) -> float:
        return time.perf_counter() - self._start


class FlopMeter:
    """Turns work into time at a given speed, so that a simulation repeats exactly."""

    __slots__ = ("_allowed", "_speed", "_spent")

    def __init__(self, flops_per_second: float) -> None:
        self._speed = flops_per_second
        self._allowed = 0.0
        self._spent = 0.0

    def limit(self, seconds: float) -> None:
        self._allowed = seconds * self._speed

    def grant(self) -> float:
        return max(self._allowed - self._spent, 0.0)

    def spend(self, flops: float) -> None:
        self._spent += flops

    def elapsed(self) -> float:
        return self._spent / self._speed
