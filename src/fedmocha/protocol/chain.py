"""A round's messages as one sequence, though they came in stacks and one by one."""

from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Indices, joined, starts_of
from fedmocha.protocol.stack import Message, Stack


class Chain(Sequence[Message]):
    def __init__(self, parts: Sequence[Sequence[Message]], order: Indices | None = None) -> None:
        """`order` picks from the parts' messages, laid end to end. By default it is all of them."""
        self.parts, self.starts = parts, starts_of(list(map(len, parts)))
        self.order = np.arange(self.starts[-1]) if order is None else order
        self._wholes = list(chain.from_iterable(map(wholes, parts)))

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, position: Any) -> Any:
        place = self.order[position]
        part = int(self.starts.searchsorted(place, "right")) - 1
        return self.parts[part][place - self.starts[part]]

    def __iter__(self) -> Iterator[Message]:
        return map(list(chain.from_iterable(self.parts)).__getitem__, self.order.tolist())

    def column(self, field: str) -> Array:
        """Messages × values, of a field that is not shared and has the same size in all."""
        found = list(map(attrgetter(field), self._wholes))
        if np.ndarray not in (kinds := set(map(type, found))):
            flat = np.array(found)
        else:
            flat = joined(found) if len(kinds) == 1 else np.concatenate(found, axis=None)
        return np.asarray(flat.reshape(self.starts[-1], -1)[self.order], np.float64)


def wholes(messages: Sequence[Message]) -> Sequence[Message]:
    """The objects that hold the messages' fields: one for a whole stack."""
    return [messages.whole] if type(messages) is Stack else messages


def kind_of(messages: Sequence[Any]) -> type:
    return type(wholes(messages)[0])
