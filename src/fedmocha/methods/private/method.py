"""Private training: its options, stage and report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedmocha.core.errors import PeerError
from fedmocha.core.job import Job
from fedmocha.methods.base import Method

if TYPE_CHECKING:
    from fedmocha.coordinator.strategy import Strategy
    from fedmocha.device_agent.client import Client


class Private(Method):
    names = ("private",)

    def implied_by(self, job: Job) -> bool:
        return bool(job.epsilon)

    def strategy_type(self) -> type[Strategy]:
        from fedmocha.methods.private.strategy import PrivateStrategy

        return PrivateStrategy

    def client_type(self) -> type[Client]:
        """Only a `PrivateHolder` makes its client, so the device's own budget decides."""
        raise PeerError("the fleet's job is private, and this device has no budget")
