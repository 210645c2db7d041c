"""The failures that end a new device, and that one with a model only waits out."""

import logging
import random
import time

from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.memory import OUT_OF_MEMORY, is_out_of_memory

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0
_log = logging.getLogger(__name__)


class Order(Exception):
    """An operator has asked for the device to end in this case."""


class Revoked(Order, InputError):
    pass


class GaveUp(Order, FedmochaError):
    pass


class Setbacks:
    """Of one task. In a run of failures the pauses grow, and each cause is logged once."""

    def __init__(self) -> None:
        self._pause, self._resumed_at = FIRST_PAUSE, time.monotonic()
        self._causes: set[str] = set()

    def pause_after(self, error: Exception) -> float:
        if time.monotonic() - self._resumed_at > LONGEST_PAUSE:
            self._pause, self._causes = FIRST_PAUSE, set()
        foreseen = isinstance(error, FedmochaError) or is_out_of_memory(error)
        cause = OUT_OF_MEMORY if is_out_of_memory(error) else str(error) or repr(error)
        if cause not in self._causes:
            self._causes.add(cause)
            _log.error("%s (keeping the model, and trying again)", cause, exc_info=not foreseen)
        pause = random.uniform(self._pause / 2, self._pause)
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
        self._resumed_at = time.monotonic() + pause
        return pause
