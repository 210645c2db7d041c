"""What waits for a device, on either side of its stream."""

import asyncio
from typing import Generic, TypeVar

from fedmocha.core.errors import PeerError
from fedmocha.protocol.messages import EvaluateRequest, FitRequest

_MOST_WAITING = 100

T = TypeVar("T")


class Mailbox(Generic[T]):
    """A queue for one reader, in which a request replaces the one of its kind that still waits."""

    __slots__ = ("_items", "_reader")

    def __init__(self) -> None:
        self._items: dict[object, T] = {}
        self._reader: asyncio.Future[None] | None = None

    def put(self, kind: type, item: T) -> None:
        key = kind if kind is FitRequest or kind is EvaluateRequest else object()
        # The newcomer goes last, since it may depend on a Setup that came in between.
        self._items.pop(key, None)
        if len(self._items) >= _MOST_WAITING:
            raise PeerError(f"over {_MOST_WAITING} messages are waiting to be taken up")
        self._items[key] = item
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    async def take(self) -> T:
        if not self._items:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        return self._items.pop(next(iter(self._items)))
