"""The course of training as a few lines of log."""

import logging
import time

from fedmocha.coordinator.machine import Coordinator
from fedmocha.core.figures import count, scientific
from fedmocha.core.token_bucket import TokenBucket

_EVERY_SECONDS = 10.0
_SPELLS_IN_A_ROW, _SPELL_SECONDS = 10, 600.0
_log = logging.getLogger(__name__)


class ProgressLog:
    def __init__(self) -> None:
        self._phase = ""
        self._round = 0
        self._quiet_until = 0.0
        # A fleet whose rows keep coming converges every few seconds, for months.
        self._spells = TokenBucket(_SPELLS_IN_A_ROW, _SPELL_SECONDS)
        self._silent = False

    def notice(self, coordinator: Coordinator) -> None:
        """Cheap enough to call after every event."""
        if coordinator.phase == self._phase and (
            coordinator.round == self._round or time.monotonic() < self._quiet_until
        ):
            return
        now = time.monotonic()
        if self._phase == "finished" and coordinator.phase != "finished":
            self._silent = self._spells.wait(now) > 0
            self._spells.spend(now, not self._silent)
        elif self._phase == coordinator.phase:
            self._silent = False
        self._phase, self._round = coordinator.phase, coordinator.round
        self._quiet_until = now + _EVERY_SECONDS
        if self._phase == "waiting":
            _log.info("waiting for %s to join", count(coordinator.expected, "device"))
            return
        if self._phase == "training":
            doing = coordinator.activity
        else:
            doing = "converged" if coordinator.converged else "stopped short"
        gap = "unknown" if coordinator.gap is None else scientific(coordinator.gap)
        level = logging.DEBUG if self._silent else logging.INFO
        _log.log(level, "%s: round %d, gap %s", doing, self._round, gap)
