"""Work that lets go of the interpreter, on every core."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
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
    if len(items) < 2 or cores() == 1:
        return list(map(work, items))
    return list(_pool(os.getpid()).map(work, items))
