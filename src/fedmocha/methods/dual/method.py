"""The dual method: its options, stages and report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedmocha.methods.base import Method

if TYPE_CHECKING:
    from fedmocha.coordinator.strategy import Strategy
    from fedmocha.device_agent.client import Client


class Dual(Method):
    names = ("splitting", "mocha", "cocoa")

    def strategy_type(self) -> type[Strategy]:
        from fedmocha.methods.dual.strategy import DualStrategy

        return DualStrategy

    def client_type(self) -> type[Client]:
        from fedmocha.methods.dual.client import DualClient

        return DualClient
