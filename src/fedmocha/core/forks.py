"""Threads inside a program that may fork at any moment.

A child has none of its parent's threads, but has every lock that they held, in BLAS, SQLite or
the importer. So our threads work only within `deferred()`, and a fork waits for them.
"""

import asyncio
import ctypes
import logging
import os
import selectors
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

# The last hook to be registered runs first. Ours must, since it waits for work that needs the locks
# which the hooks of filelock, logging and the thread pools take.
import filelock  # noqa: F401

Result = TypeVar("Result")
_log = logging.getLogger(__name__)


class Watcher:
    """Is told of each fork, once it has been given to `watch`."""

    def before_fork(self) -> None:
        """In the parent, while no other thread is within `deferred()`."""

    def after_fork(self) -> None:
        """In the child."""


class _Process:
    """A child starts with a new one."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.working: Counter[int] = Counter()
        """How deep each thread is within `deferred()`."""
        self.waiting_forks = 0
        self.watchers: WeakSet[Watcher] = WeakSet()
        self.loop: asyncio.AbstractEventLoop | None = None

    def enter(self, *, brief: bool = False) -> None:
        """A fork that waits goes first, unless the work is `brief`."""
        thread = threading.get_ident()
        with self.changed:
            if not (brief or thread in self.working):
                self.changed.wait_for(lambda: not self.waiting_forks)
            self.working[thread] += 1

    def leave(self) -> None:
        with self.changed:
            self.working -= Counter([threading.get_ident()])
            self.changed.notify_all()


_process = _Process()


@contextmanager
def deferred() -> Iterator[None]:
    """No other thread forks meanwhile. Enter it before taking any lock, and within it never wait
    for work that has yet to enter."""
    process = _process
    process.enter()
    try:
        yield
    finally:
        process.leave()


def watch(watcher: Watcher) -> None:
    with _process.changed:
        _process.watchers.add(watcher)


class Workers(ThreadPoolExecutor):
    """A fork comes between their tasks."""

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        return super().submit(deferred()(fn), *args, **kwargs)


class _Selector(selectors.DefaultSelector):
    """A fork comes while the event loop is idle."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        _process.leave()
        try:
            return super().select(timeout)
        finally:
            _process.enter(brief=True)


def event_loop() -> asyncio.AbstractEventLoop:
    """This process's own, which runs for ever on a thread."""
    with _process.changed:
        if _process.loop is None:
            loop = _process.loop = asyncio.SelectorEventLoop(_Selector())
            loop.set_default_executor(Workers())
            loop.set_exception_handler(lambda _, context: _log.debug("%s", context["message"]))
            threading.Thread(target=loop.run_forever, name="fedmocha", daemon=True).start()
        return _process.loop


def _before() -> None:
    process, forking = _process, {threading.get_ident()}
    process.changed.acquire()
    process.waiting_forks += 1
    try:
        process.changed.wait_for(lambda: process.working.keys() <= forking)
    finally:
        process.waiting_forks -= 1
    for watcher in process.watchers:
        watcher.before_fork()


def _after_in_parent() -> None:
    _process.changed.notify_all()
    _process.changed.release()


def _after_in_child() -> None:
    global _process
    parent, _process = _process, _Process()
    watchers = list(parent.watchers)
    # Never freed, even at exit: the finalisers of the parent's tasks would clean up after them.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((parent, watchers)))
    for watcher in watchers:
        watcher.after_fork()


if sys.platform != "win32":
    os.register_at_fork(
        before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child
    )
