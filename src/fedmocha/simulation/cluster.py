"""A simulation's devices on the workers of a Dask cluster, each reading and keeping its own share.

The coordinator and the clock stay in the calling process. A share that is not where it was left,
because its worker has died, is read again there, and its devices join as restarted agents do.
"""

import logging
import pickle
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from logging.handlers import BufferingHandler
from typing import Any

import dask
import numpy as np
from distributed import Client, KilledWorker, get_worker

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.job import Job
from fedmocha.core.memory import PERHAPS_MEMORY
from fedmocha.core.words import natural
from fedmocha.data.table import Table
from fedmocha.device_agent.machine import Answers
from fedmocha.preprocessing.kinds.text import free_text_among, glimpses, with_free_text_declared
from fedmocha.protocol.messages import Downlink, Uplink
from fedmocha.protocol.stack import positions_by_key, take
from fedmocha.simulation.agents import Agents, Done
from fedmocha.tables.fleet import FleetSource

_SECONDS_BETWEEN_ROLL_CALLS = 0.5
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Share:
    """All that a worker needs to take one up."""

    run: str
    index: int
    count: int
    source: FleetSource
    job: Job
    true_theta: bool
    free_text: Set[str] = frozenset()
    alone: bool = False


_tables: dict[tuple[str, int], dict[str, Table]] = {}
_agents: dict[tuple[str, int], tuple[Agents, int]] = {}
"""On a worker: its shares, each with the number of the call that is to come."""


def _read(share: _Share) -> tuple[str, Any]:
    heard = BufferingHandler(capacity=10**6)
    logging.getLogger("fedmocha").addHandler(heard)
    try:
        tables, seen = share.source.read(share.index, share.count)
    finally:
        logging.getLogger("fedmocha").removeHandler(heard)
    _tables[share.run, share.index] = tables
    warnings = [each.getMessage() for each in heard.buffer]
    return get_worker().address, (list(tables), seen, glimpses(tables), warnings)


def _receive(share: _Share, call: int, data: bytes) -> tuple[str, bytes]:
    key = share.run, share.index
    agents, expected = _agents.pop(key, (None, None))
    if agents is None or expected != call:
        tables = _tables.pop(key, None) or share.source.read(share.index, share.count)[0]
        tables = with_free_text_declared(tables, share.free_text)
        options = {"alone": share.alone, "true_theta": share.true_theta}
        agents = Agents(tables, share.job, nonce=call + 1, **options)
        done = Done([], np.zeros(1), agents.hellos())
    else:
        done = agents.receive(*pickle.loads(data))
    _agents[key] = agents, call + 1
    return get_worker().address, pickle.dumps(done)


def _forget(run: str) -> None:
    for held in (_tables, _agents):
        for key in [key for key in held if key[0] == run]:
            del held[key]


class Cluster:
    """Has the methods of `Devices`."""

    def __init__(self, client: Client, first: _Share) -> None:
        self._client, self._homes = client, list(client.nthreads())
        count = len(self._homes)
        self._shares = [replace(first, index=index, count=count) for index in range(count)]
        self._calls = [0] * count
        found = self._each(_read, dict.fromkeys(range(count), ()))
        names, seen, glimpsed, warnings = zip(*found.values(), strict=True)
        for warning in dict.fromkeys(chain(*warnings)):
            _log.warning("%s", warning)
        where = {name: (index, i) for index, own in enumerate(names) for i, name in enumerate(own)}
        self.names = sorted(where, key=natural)
        self._owners, self._places = np.reshape([where[n] for n in self.names], (-1, 2)).T
        """Each device's share, and its place in that."""
        first.source.check(self.names, set().union(*seen))
        free_text, alone = free_text_among(glimpsed), len(self.names) == 1
        self._shares = [replace(each, free_text=free_text, alone=alone) for each in self._shares]

    def hellos(self) -> dict[str, Uplink]:
        found = self._call(dict.fromkeys(np.unique(self._owners).tolist(), b""))
        hellos = {name: hello for done in found.values() for name, hello in done.restarted.items()}
        return {name: hellos[name] for name in self.names}

    def receive(self, devices: Indices, messages: Sequence[Downlink], speeds: Array) -> Done:
        shares, places = positions_by_key(self._owners[devices].tolist()), self._places[devices]
        loads = {
            index: pickle.dumps((places[own], take(messages, own), speeds[own]))
            for index, own in shares.items()
        }
        answers, seconds = [], np.zeros(len(devices))
        restarted: dict[str, Uplink] = {}
        for index, done in self._call(loads).items():
            own = shares[index]
            seconds[own] = done.seconds
            answers += [Answers(take(own, each.positions), each.messages) for each in done.answers]
            if lost := len(done.restarted):
                _log.warning("a worker was lost, and its %d devices start again", lost)
                restarted |= done.restarted
        return Done(answers, seconds, restarted)

    def _call(self, loads: Mapping[int, bytes]) -> dict[int, Done]:
        found = self._each(_receive, {i: (self._calls[i], data) for i, data in loads.items()})
        for index in loads:
            self._calls[index] += 1
        return {index: pickle.loads(data) for index, data in found.items()}

    def _each(self, task: Callable[..., Any], arguments: Mapping[int, Any]) -> dict[int, Any]:
        """Each task is tied to its share's worker. Dask would move it to one that is idle."""

        def submit(index: int, workers: list[str] | None) -> Any:
            own = self._shares[index], *arguments[index]
            return self._client.submit(task, *own, workers=workers, pure=False)

        def result(index: int, future: Any) -> Any:
            while not _ends_soon(future):
                if self._homes[index] not in self._client.nthreads():
                    future.cancel()
                    return submit(index, None).result()
            return future.result()

        futures, found = {index: submit(index, [self._homes[index]]) for index in arguments}, {}
        try:
            for index, future in futures.items():
                self._homes[index], found[index] = result(index, future)
        except KilledWorker as error:
            raise FedmochaError(f"the cluster's workers keep dying, {PERHAPS_MEMORY}") from error
        return found


def _ends_soon(future: Any) -> bool:
    with suppress(TimeoutError):
        future.exception(timeout=_SECONDS_BETWEEN_ROLL_CALLS)
    return bool(future.done())


@contextmanager
def on_cluster(
    client: Client, source: FleetSource, job: Job, *, true_theta: bool = False
) -> Iterator[Cluster]:
    if job.epsilon:
        raise InputError(
            "`epsilon=` does not go with a cluster: a worker that dies would lose its ledgers"
        )
    if not client.nthreads():
        raise FedmochaError("the Dask cluster has no workers")
    run = secrets.token_hex(8)
    try:
        # Messages travel inside the tasks, so that Dask can run those again.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
            yield Cluster(client, _Share(run, 0, 1, source, job, true_theta))
    finally:
        with suppress(OSError):
            client.run(_forget, run, on_error="ignore")
