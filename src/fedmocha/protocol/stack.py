"""Many devices' messages of one kind, held field by field.

Whatever handles a group's messages takes a `Sequence` of them, and a list always does. A `Stack` is
the sequence that need never be cut into objects, so a simulated round passes whole from the
strategy to the clients and back. To be stacked, a message and its payload name their `SHARED`
fields.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache
from itertools import repeat
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from fedmocha.core.arrays import Indices

Message = TypeVar("Message")


class Stack(Sequence[Message]):
    def __init__(self, whole: Message, count: int) -> None:
        self.whole, self._count = whole, count
        """Each field, here and in its payload, is `SHARED` or an array with the devices first."""

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: Any) -> Any:
        def cut(column: Any) -> Any:
            return column.item(position) if column.ndim == 1 else column[position]

        return _by_field(cut, self.whole)

    def __iter__(self) -> Iterator[Message]:
        return _messages_of(self.whole)


def _messages_of(whole: Any) -> Iterator[Any]:
    columns: list[Iterable[Any]] = []
    for name in whole.__match_args__:
        column = getattr(whole, name)
        if name in whole.SHARED:
            columns.append(repeat(column))
        elif name == "payload":
            columns.append(_messages_of(column))
        else:
            columns.append(column.tolist() if column.ndim == 1 else column)
    return map(type(whole), *columns)


def _by_field(make: Callable[..., Any], first: Any, *others: Any) -> Any:
    """A message like the `first`, with each field that is not shared made from those of all."""
    kind: type = type(first)
    read, own, payload = _fields_of(kind)
    fields = list(read(first))
    columns = list(zip(fields, *map(read, others), strict=True))
    for place in own:
        fields[place] = make(*columns[place])
    if payload is not None:
        fields[payload] = _by_field(make, *columns[payload])
    return kind(*fields)


@cache
def _fields_of(kind: Any) -> tuple[Callable[[Any], tuple[Any, ...]], list[int], int | None]:
    """What reads them all, the places of those that are each device's own, and the payload's."""
    names = kind.__match_args__
    own = [i for i, name in enumerate(names) if name not in (*kind.SHARED, "payload")]
    read = attrgetter(*names) if len(names) > 1 else lambda each: (getattr(each, names[0]),)
    return read, own, names.index("payload") if "payload" in names else None


def stacked(messages: Sequence[Message]) -> Stack[Message]:
    """They must be `alike`."""
    if isinstance(messages, Stack):
        return messages
    return Stack(_by_field(lambda *values: np.array(values), *messages), len(messages))


def take(messages: Sequence[Message], positions: Sequence[int]) -> Sequence[Message]:
    """The `positions` rise, and none comes twice."""
    if len(positions) == len(messages):
        return messages
    if not isinstance(messages, Stack):
        return [messages[position] for position in positions]
    chosen: Indices = np.asarray(positions, np.intp)
    return Stack(_by_field(lambda column: column[chosen], messages.whole), len(chosen))


def values(messages: Sequence[Any], name: str) -> list[Any]:
    """One field of every envelope."""
    if not isinstance(messages, Stack):
        return [getattr(each, name) for each in messages]
    value = getattr(messages.whole, name)
    return [value] * len(messages) if name in messages.whole.SHARED else value.tolist()


def alike(messages: Sequence[Any]) -> list[Sequence[int]]:
    """The positions of each run of messages that can make one `Stack`."""
    if isinstance(messages, Stack) or len(messages) == 1:
        return [range(len(messages))]
    return list(positions_by_key(map(_shape, messages)).values())


def _shape(message: Any) -> Hashable:
    fields = ((name, getattr(message, name)) for name in message.__match_args__)
    return tuple(
        _shape(value)
        if name == "payload"
        else value
        if name in message.SHARED
        else getattr(value, "shape", None)
        for name, value in fields
    )


Key = TypeVar("Key", bound=Hashable)


def positions_by_key(keys: Iterable[Key]) -> dict[Key, list[int]]:
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return positions
