"""Keeps watching from slowing training, however many watch and however large the fleet."""

import math
import time
from collections.abc import Callable
from typing import Generic, TypeVar

SHARE_OF_TIME = 0.005
LONGEST_AGE = 20.0

T = TypeVar("T")


class Rationed(Generic[T]):
    """A value that is kept for 200 times as long as it took to compute.

    A small fleet's views are thereby always fresh, and a large one's are a few seconds old.
    """

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute = compute
        self._expires = -math.inf
        self._key: object = None
        self._value: T

    def get(self, key: object = None) -> T:
        """A `key` that differs from the last one forces a fresh value."""
        if key != self._key or time.monotonic() >= self._expires:
            started = time.thread_time()
            self._value = self._compute()
            age = min((time.thread_time() - started) / SHARE_OF_TIME, LONGEST_AGE)
            self._key, self._expires = key, time.monotonic() + age
        return self._value
