"""How many bytes a message would take on the wire."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from fedmocha.methods.dual.messages import DualRequest, DualResult
from fedmocha.protocol.chain import wholes
from fedmocha.protocol.messages import Downlink, Setup, Uplink
from fedmocha.protocol.outline import Schema
from fedmocha.protocol.stack import Stack
from fedmocha.protos.codec import encode

_SAMPLED_DEVICES = 100


def _shape(message: Any) -> tuple[tuple[Any, ...], bool]:
    """What its size depends on, and whether it depends on its values too."""
    payload = getattr(message, "payload", None)
    if type(payload) is DualRequest:
        sizes = len(payload.problems), payload.w.size, payload.consensus.size
        return (DualRequest, *sizes), payload.bits > 0
    if type(payload) is DualResult:
        sizes = payload.delta_v.size, payload.consensus_loss.size, payload.validation.size
        return (DualResult, *sizes), payload.residual.size > 0
    return (type(message), getattr(message, "key", 0)), not isinstance(message, Schema | Setup)


class Sizes:
    """Encoding every message would cost as much as solving. So one stands for all of its shape or,
    where values matter and the fleet is large, for the next few."""

    def __init__(self, devices: int) -> None:
        self._known: dict[tuple[Any, ...], int] = {}
        self._stride, self._counts = max(devices // _SAMPLED_DEVICES, 1), Counter[type]()

    def of(self, messages: Sequence[Uplink | Downlink]) -> list[int]:
        """They are of one kind."""
        same = type(messages) is Stack and not _shape(wholes(messages)[0])[1]
        step, sizes = len(messages) if same else self._stride, []
        for start in range(0, len(messages), step):
            count = min(step, len(messages) - start)
            sizes += [self._of_one(messages[start], count)] * count
        return sizes

    def _of_one(self, message: Uplink | Downlink, stands_for: int) -> int:
        shape, varies = _shape(message)
        self._counts[type(message)] += stands_for
        due = varies and self._counts[type(message)] % self._stride < stands_for
        if due or shape not in self._known:
            self._known[shape] = len(encode(message))
        return self._known[shape]
