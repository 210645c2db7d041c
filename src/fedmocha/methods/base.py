"""The interface behind which everything about one way of training lies."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from fedmocha.coordinator.method import CoordinatorMethod

if TYPE_CHECKING:
    from fedmocha.device_agent.client import Client
    from fedmocha.protocol.messages import Payload


class Method(CoordinatorMethod):
    @abstractmethod
    def payload_types(self) -> tuple[type[Payload], ...]:
        """Those that a device is sent. An agent imports them before it knows its job's method."""

    @abstractmethod
    def client_type(self) -> type[Client]:
        """The device's half. Import it here, so that a coordinator never loads it."""
