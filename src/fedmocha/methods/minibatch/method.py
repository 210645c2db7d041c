"""The mini-batch baselines: their options."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedmocha.methods.base import Method

if TYPE_CHECKING:
    from fedmocha.coordinator.strategy import Strategy
    from fedmocha.device_agent.client import Client


class Minibatch(Method):
    names = ("minibatch-sdca", "minibatch-sgd")

    def strategy_type(self) -> type[Strategy]:
        from fedmocha.methods.minibatch.strategy import MinibatchStrategy

        return MinibatchStrategy

    def client_type(self) -> type[Client]:
        from fedmocha.methods.minibatch.client import MinibatchClient

        return MinibatchClient
