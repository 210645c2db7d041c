"""The simulated links, and the messages that are on their way to the coordinator."""

from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from typing import Any

import numpy as np

from fedmocha.coordinator.machine import Traffic
from fedmocha.core.arrays import Array, Indices
from fedmocha.protocol.chain import kind_of
from fedmocha.protocol.messages import Downlink, FitResult, Uplink
from fedmocha.protocol.stack import take
from fedmocha.simulation.sizes import Sizes
from fedmocha.simulation.world import Link

# A message is at a position among others, which were sent together as a batch.
_ARRIVAL = np.dtype(
    [("time", float), ("device", int), ("batch", int), ("position", int), ("is_fit_result", bool)]
)


class Network:
    """A link carries one message at a time in each direction."""

    def __init__(self, links: Sequence[Link], traffic: Traffic) -> None:
        table = np.array([(link.down, link.up, link.round_trip / 2) for link in links])
        self._down, self._up, self.latency = table.T
        self._down_free, self._up_free = np.zeros((2, len(links)))
        self._traffic, self._sizes = traffic, Sizes(len(links))
        self.arrivals: Any = np.empty(0, _ARRIVAL)
        """Of the messages on their way up, in the order of time."""
        self.batches: dict[int, Sequence[Uplink]] = {}
        self._serials = count()

    def send_down(
        self, devices: Indices, messages: Sequence[Downlink], times: Array | float
    ) -> Array:
        """Returns when each arrives."""
        sizes = np.array(self._sizes.of(messages))
        self._traffic.down += int(sizes.sum())
        sent = np.maximum(self._down_free[devices], times) + 8 * sizes / self._down[devices]
        self._down_free[devices] = sent
        return np.asarray(sent + self.latency[devices])

    def send_up(self, devices: Indices, batches: Sequence[Sequence[Uplink]], times: Array) -> None:
        """The batches, end to end, have a message from each device: all FitResults, or none."""
        sizes = np.array([size for batch in batches for size in self._sizes.of(batch)])
        self._traffic.up += int(sizes.sum())
        sent = np.maximum(self._up_free[devices], times) + 8 * sizes / self._up[devices]
        self._up_free[devices] = sent
        kept = np.unique(self.arrivals["batch"]).tolist()
        added = {next(self._serials): batch for batch in batches}
        self.batches = {serial: self.batches[serial] for serial in kept} | added
        new, lengths = np.empty(len(devices), _ARRIVAL), list(map(len, batches))
        new["time"], new["device"] = sent + self.latency[devices], devices
        new["batch"] = np.repeat(list(added), lengths)
        new["position"] = np.concatenate(list(map(np.arange, lengths)))
        new["is_fit_result"] = kind_of(batches[0]) is FitResult
        arrivals = np.concatenate([self.arrivals, new])
        self.arrivals = arrivals.take(arrivals["time"].argsort(kind="stable"))

    def lose(self, devices: Indices) -> None:
        self.arrivals = self.arrivals[~np.isin(self.arrivals["device"], devices)]

    def by_batch(self, arrivals: Any) -> Iterator[tuple[Any, Sequence[Any]]]:
        """These arrivals, a batch at a time and the earliest first, with their messages."""
        arrivals = arrivals.take(np.lexsort((arrivals["position"], arrivals["batch"])))
        edges = np.flatnonzero(np.diff(arrivals["batch"], prepend=-1, append=-1)).tolist()
        batches = [arrivals[start:end] for start, end in pairwise(edges)]
        for own in sorted(batches, key=lambda each: each.item(0)):
            yield own, take(self.batches[own["batch"].item(0)], own["position"])
