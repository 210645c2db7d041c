"""A bar on standard error that shows the round, the gap and how many devices are replying."""

import math
import sys
import time
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

if TYPE_CHECKING:
    from fedmocha.coordinator.machine import Coordinator

_SECONDS_BETWEEN_DRAWS = 0.1
_SECONDS_BETWEEN_LINES = 5.0


class RoundProgress:
    """Where standard error is not a terminal, it prints a plain line now and then."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            auto_refresh=False,
        )
        self._task = self._bar.add_task("starting", total=1.0)
        self._next = 0.0
        self._shown = 0

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def show(self, coordinator: "Coordinator") -> None:
        now = time.monotonic()
        if now < self._next or not (self._live or coordinator.round > self._shown):
            return
        self._shown = coordinator.round
        self._next = now + (_SECONDS_BETWEEN_DRAWS if self._live else _SECONDS_BETWEEN_LINES)
        text, done = _describe(coordinator)
        if self._live:
            self._bar.update(self._task, description=text, completed=done, refresh=True)
        else:
            print(text, file=sys.stderr)


def _describe(coordinator: "Coordinator") -> tuple[str, float]:
    """The line, and how far the gap has come towards the tolerance on a log scale."""
    if not coordinator.history.recent:
        return f"{coordinator.members.joined} of {coordinator.expected} devices have joined", 0.0
    last = coordinator.history.recent[-1]
    gap = "unknown" if last.gap is None else f"{last.gap:.1e}"
    text = (
        f"{last.activity}: round {last.round}, gap {gap}, {last.replied}/{last.enrolled} replying"
    )
    if last.gap is None:
        return text, 0.0
    tol = coordinator.job.tol
    return text, min(max(math.log(max(last.gap, tol)) / math.log(tol), 0.0), 0.999)
