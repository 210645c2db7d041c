"""How many bytes a message would take on the wire."""

from typing import Any

from fedmocha.core.messages import Downlink, Order, Reply, Setup, Uplink
from fedmocha.core.outline import Schema
from fedmocha.protos.codec import encode


class Sizes:
    """Encodes one message of each shape, since encoding them all would cost as much as solving."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], int] = {}

    def of(self, message: Uplink | Downlink) -> int:
        shape: tuple[Any, ...]
        if isinstance(message, Order) and not (message.boosting or message.query):
            shape = (Order, len(message.problems), message.w.size, message.consensus.size)
        elif isinstance(message, Reply) and not (message.growth or message.release):
            shape = (
                Reply,
                message.delta_v.size,
                message.consensus_loss.size,
                message.validation.size,
            )
        elif isinstance(message, Schema | Setup):
            shape = (type(message), getattr(message, "key", 0))
        else:
            return len(encode(message))
        if shape not in self._known:
            self._known[shape] = len(encode(message))
        return self._known[shape]
