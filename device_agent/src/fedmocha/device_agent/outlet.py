"""The one way out of a device. Whatever an `Agent` returns has passed through here."""

from collections.abc import Callable
from dataclasses import dataclass

from fedmocha.protocol.messages import DataChanged, EvaluateResult, Hello, Uplink, Visit


@dataclass(slots=True)
class Outlet:
    held_back: bool = False
    """The device has too few rows for anything to be derived from them."""
    observe: Callable[[Uplink], object] | None = None
    """Is shown each message that leaves."""

    def release(self, message: Uplink) -> list[Uplink]:
        if isinstance(message, Hello):
            self.held_back = message.held_back
        elif self.held_back and isinstance(message, DataChanged):
            message = DataChanged(ready=message.ready)
        elif self.held_back and isinstance(message, EvaluateResult):
            message = EvaluateResult(message.request, None, None)
        elif self.held_back and not isinstance(message, Visit):
            return []
        if self.observe:
            self.observe(message)
        return [message]
