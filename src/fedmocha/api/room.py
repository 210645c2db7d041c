"""The memory that is left for a device's rows and its work on them."""

import ctypes
import logging
import math
import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from fedmocha.core.errors import InputError

_MIB = 2**20
# For what is loaded or set aside later, whatever the rows: the link, readers and their buffers.
_RESERVE, _LEAST = 44 * _MIB, 4 * _MIB
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_log = logging.getLogger(__name__)
_whole_process = False


def count_whole_process() -> None:
    """For an agent. In a program, the cap is on what the device adds to the program's own."""
    global _whole_process
    _whole_process = True


class Room:
    def __init__(self, max_memory: int | None) -> None:
        """`max_memory` is in MiB."""
        self._cap = max_memory * _MIB if max_memory else _machine() / 2
        self._taken = _resident() if _whole_process else 0
        self._loaded = False
        self.is_tight = _whole_process and bool(max_memory)
        """The solver is to be loaded before the rows, which could otherwise take its room."""
        if self.is_tight:
            _hoard_nothing()
        if max_memory and self._cap < self._taken:
            raise InputError(
                f"`max_memory=` is {max_memory:,} MiB, and the agent takes "
                f"{self._taken / _MIB:,.0f} MiB before it has any rows"
            )

    @property
    def left(self) -> float:
        """In bytes."""
        return max(self._cap - self._taken - _RESERVE, _LEAST)

    def load(self, solver: Callable[[], None]) -> None:
        """Once. What that takes is not left for rows."""
        if self._loaded:
            return
        before = _resident()
        solver()
        self._loaded = True
        if _whole_process:
            self._taken += max(_resident() - before, 0)
        if self.left <= _LEAST:
            _log.warning(
                "a `max_memory=` of %.0f MiB leaves next to no room for rows, and may be exceeded: "
                "the device needs about %.0f MiB without any",
                self._cap / _MIB,
                (self._taken + _RESERVE) / _MIB,
            )


def _hoard_nothing() -> None:
    """glibc would keep freed arrays, in a heap for each thread: some 20 MiB at the peak."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 2**17)


def _resident() -> int:
    return int(psutil.Process().memory_info().rss)


def _machine() -> float:
    """Its memory, or a container's limit if that is less."""
    limit = math.inf
    with suppress(OSError, ValueError):
        limit = int(_CGROUP_LIMIT.read_text())
    return float(min(psutil.virtual_memory().total, limit))
