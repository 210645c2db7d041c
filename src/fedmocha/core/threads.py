"""How threads share the cores."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_WORKER = "fedmocha-worker"


def cores() -> int:
    """That the caller may keep busy. Work that is already shared out has one."""
    if threading.current_thread().name.startswith(_WORKER):
        return 1
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return usable or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(cores(), _WORKER)


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """For work that lets go of the interpreter."""
    if len(items) < 2 or cores() == 1:
        return list(map(work, items))
    return list(_pool(os.getpid()).map(work, items))


def wake_without_preempting() -> None:
    """For a process that is ours alone, before it starts threads. Each message wakes several of
    gRPC's, and on a busy machine each would stop a running thread only to wait for its locks. Under
    Linux's batch policy they wait their turn, and the process has the same share of the CPU."""
    if sys.platform == "linux":
        with suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
