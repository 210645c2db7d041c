"""How many bytes a message would take on the wire."""

from collections import Counter
from typing import Any

from fedmocha.protocol.messages import Downlink, FitRequest, FitResult, Setup, Uplink
from fedmocha.protocol.outline import Schema
from fedmocha.protos.codec import encode

_SAMPLED_DEVICES = 100


class Sizes:
    """Encoding every message would cost as much as solving. So one stands for all of its shape or,
    in a large fleet, a rounded one for the next few."""

    def __init__(self, devices: int) -> None:
        self._known: dict[tuple[Any, ...], int] = {}
        self._stride, self._counts = max(devices // _SAMPLED_DEVICES, 1), Counter[type]()

    def of(self, message: Uplink | Downlink) -> int:
        shape: tuple[Any, ...]
        varies = False
        if type(message) is FitRequest and not (message.boosting or message.query):
            shape = (FitRequest, len(message.problems), message.w.size, message.consensus.size)
            varies = message.bits > 0
        elif type(message) is FitResult and not (message.growth or message.release):
            sizes = message.delta_v.size, message.consensus_loss.size, message.validation.size
            shape, varies = (FitResult, *sizes), message.residual.size > 0
        elif isinstance(message, Schema | Setup):
            shape = (type(message), getattr(message, "key", 0))
        else:
            shape, varies = (type(message),), True
        if varies:
            self._counts[type(message)] += 1
            varies = self._counts[type(message)] % self._stride == 0
        if varies or shape not in self._known:
            self._known[shape] = len(encode(message))
        return self._known[shape]
