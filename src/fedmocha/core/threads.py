"""Work that lets go of the interpreter, on every core."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

_CELLS_FOR_THREADS = 2**15  # With fewer, threads only wait for each other.
_libraries = cache(ThreadpoolController)

Item = TypeVar("Item")
Result = TypeVar("Result")


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return usable or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(cores())


def side_by_side(
    work: Callable[[Item], Result], items: Sequence[Item], cells: float = math.inf
) -> list[Result]:
    """`work` must not come back here. An item's arrays have about so many `cells`."""
    if len(items) < 2 or cells < _CELLS_FOR_THREADS:
        return list(map(work, items))
    with _libraries().limit(limits=1):
        return list(_pool(os.getpid()).map(work, items))
