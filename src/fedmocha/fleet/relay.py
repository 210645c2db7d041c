"""Delay and loss in user space, for kernels without netem."""

import os
import random
import select
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

_LARGEST_FRAME = 2048


@dataclass(frozen=True)
class Relay:
    """Carries frames both ways between two non-blocking descriptors, in order."""

    inner: int
    outer: int
    delay: float
    """Seconds, each way."""
    loss: float

    def run(self) -> None:
        """Relay until one end is closed."""
        opposite = {self.inner: self.outer, self.outer: self.inner}
        # All frames wait equally long, so the first in is the first due.
        waiting: deque[tuple[float, int, bytes]] = deque()
        while True:
            while waiting and waiting[0][0] <= time.monotonic():
                _, end, frame = waiting.popleft()
                with suppress(BlockingIOError):
                    os.write(end, frame)
            timeout = max(waiting[0][0] - time.monotonic(), 0) if waiting else None
            for end in select.select(opposite, [], [], timeout)[0]:
                frame = os.read(end, _LARGEST_FRAME)
                if not frame:
                    return
                if random.random() >= self.loss:
                    waiting.append((time.monotonic() + self.delay, opposite[end], frame))
