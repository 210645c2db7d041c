"""How many bytes a message would take on the wire."""

from collections import Counter
from typing import Any

from fedmocha.methods.dual.messages import DualRequest, DualResult
from fedmocha.protocol.messages import Downlink, Setup, Uplink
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
        payload = getattr(message, "payload", None)
        if type(payload) is DualRequest:
            shape = (DualRequest, len(payload.problems), payload.w.size, payload.consensus.size)
            varies = payload.bits > 0
        elif type(payload) is DualResult:
            sizes = payload.delta_v.size, payload.consensus_loss.size, payload.validation.size
            shape, varies = (DualResult, *sizes), payload.residual.size > 0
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
