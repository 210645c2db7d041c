"""SIGINT and SIGTERM as a request to an event loop, on every platform."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_stop_signal(stop: Callable[[], object]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    before = {
        number: signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop))
        for number in (signal.SIGINT, signal.SIGTERM)
    }

    timer: asyncio.TimerHandle

    def pulse() -> None:
        # A signal that lands on one of gRPC's threads is handled only when this one wakes.
        nonlocal timer
        timer = loop.call_later(0.5, pulse)

    timer = loop.call_later(0.5, pulse)
    try:
        yield
    finally:
        timer.cancel()
        for number, handler in before.items():
            signal.signal(number, handler)
