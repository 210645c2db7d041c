"""The memory that is left for a device's rows and its work on them."""

import ctypes
import logging
import math
import platform
from contextlib import suppress
from pathlib import Path

import psutil

from fedmocha.core.errors import InputError

_MIB = 2**20
# For what is loaded or set aside later, whatever the rows: the link, readers and their buffers.
_RESERVE, _LEAST = 44 * _MIB, 4 * _MIB
_LEAST_DEFAULT_CAP = 128 * _MIB  # In less, the agent itself would leave no room for rows.
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_log = logging.getLogger(__name__)
_whole_process = False


def count_whole_process() -> None:
    """For an agent. In a program, the cap is on what the device adds to the program's own."""
    global _whole_process
    _whole_process = True
    _tune_malloc(_M_ARENA_MAX, 1)  # Or each thread would hoard freed arrays in a heap of its own.


def room_for_rows(max_memory: int | None) -> float:
    """In bytes, where `max_memory` is in MiB."""
    cap = max_memory * _MIB if max_memory else max(_machine() / 2, _LEAST_DEFAULT_CAP)
    taken = _resident() if _whole_process else 0
    if max_memory and cap < taken:
        raise InputError(
            f"`max_memory=` is {max_memory:,} MiB, and the agent takes "
            f"{taken / _MIB:,.0f} MiB before it has any rows"
        )
    if max_memory and _whole_process:
        _tune_malloc(_M_MMAP_THRESHOLD, 2**17)  # Slower, but a freed array goes back at once.
    if cap - taken - _RESERVE <= _LEAST:
        _log.warning(
            "a `max_memory=` of %.0f MiB leaves next to no room for rows, and may be exceeded: "
            "the device needs about %.0f MiB without any",
            cap / _MIB,
            (taken + _RESERVE) / _MIB,
        )
    return max(cap - taken - _RESERVE, _LEAST)


def _tune_malloc(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)


def _resident() -> int:
    return int(psutil.Process().memory_info().rss)


def _machine() -> float:
    """Its memory, or a container's limit if that is less."""
    limit = math.inf
    with suppress(OSError, ValueError):
        limit = int(_CGROUP_LIMIT.read_text())
    return float(min(psutil.virtual_memory().total, limit))
