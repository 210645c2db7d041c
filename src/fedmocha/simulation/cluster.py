"""A simulation's devices on the workers of a Dask cluster, each reading and keeping its own share.

The coordinator and the clock stay in the calling process. A share that is not where it was left,
because its worker has died, is read again there, and its devices join as restarted agents do.
"""

import logging
import pickle
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from itertools import chain, groupby, islice
from logging.handlers import BufferingHandler
from typing import Any

import dask
import numpy as np
from distributed import Client, KilledWorker, get_worker

from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.job import Job
from fedmocha.core.memory import PERHAPS_MEMORY
from fedmocha.core.words import natural
from fedmocha.data.table import Table
from fedmocha.preprocessing.kinds.text import free_text_among, glimpses, with_free_text_declared
from fedmocha.protocol.messages import FitRequest, FitResult, Uplink
from fedmocha.simulation.agents import Agents, Done, Event, seldom_collecting
from fedmocha.tables.fleet import FleetSource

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
"""On a worker: its shares, each with the number of the wave that is to come."""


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


def _carry_out(share: _Share, event_batch: int, data: bytes) -> tuple[str, bytes]:
    key = share.run, share.index
    agents, expected = _agents.pop(key, (None, None))
    if agents is None or expected != event_batch:
        tables = _tables.pop(key, None) or share.source.read(share.index, share.count)[0]
        tables = with_free_text_declared(tables, share.free_text)
        options = {"alone": share.alone, "true_theta": share.true_theta}
        agents = Agents(tables, share.job, nonce=event_batch + 1, **options)
        outcome: Any = agents.hellos()
    else:
        with seldom_collecting(len(agents.names)):
            names, messages, speeds = pickle.loads(data)
            done = agents.carry_out(list(zip(names, _unpacked(messages), speeds, strict=True)))
            answers = _packed(list(chain.from_iterable(done.answers)))
            outcome = list(map(len, done.answers)), answers, done.seconds
    _agents[key] = agents, event_batch + 1
    return get_worker().address, pickle.dumps(outcome)


def _forget(run: str) -> None:
    for held in (_tables, _agents):
        for key in [key for key in held if key[0] == run]:
            del held[key]


def _packed(messages: Sequence[Any]) -> list[Any]:
    """FitRequests and replies go field by field: pickling each small array would cost more than the
    work that it asks for."""

    def column(values: list[Any]) -> Any:
        first = values[0]
        alike = isinstance(first, np.ndarray) and all(v.shape == first.shape for v in values)
        return np.array(values) if alike else values

    runs = ((kind, list(run)) for kind, run in groupby(messages, type))
    return [
        (kind, [column([getattr(each, field.name) for each in run]) for field in fields(kind)])
        if kind in (FitRequest, FitResult)
        else (None, run)
        for kind, run in runs
    ]


def _unpacked(packed: list[Any]) -> Iterator[Any]:
    return chain.from_iterable(map(kind, *parts) if kind else parts for kind, parts in packed)


class Cluster:
    """Has the methods of `Devices`."""

    def __init__(self, client: Client, first: _Share) -> None:
        self._client, self._homes = client, list(client.nthreads())
        count = len(self._homes)
        self._shares = [replace(first, index=index, count=count) for index in range(count)]
        self._event_batches = [0] * count
        found = self._each(_read, dict.fromkeys(range(count), ()))
        names, seen, glimpsed, warnings = zip(*found.values(), strict=True)
        for warning in dict.fromkeys(chain(*warnings)):
            _log.warning("%s", warning)
        self._owner = {name: index for index, own in enumerate(names) for name in own}
        self.names = sorted(self._owner, key=natural)
        first.source.check(self.names, set().union(*seen))
        free_text, alone = free_text_among(glimpsed), len(self.names) == 1
        self._shares = [replace(each, free_text=free_text, alone=alone) for each in self._shares]

    def hellos(self) -> dict[str, Uplink]:
        found = self._event_batch(dict.fromkeys(self._owner.values(), b""))
        return {name: found[self._owner[name]][name] for name in self.names}

    def carry_out(self, events: Sequence[Event]) -> Done:
        places: dict[int, list[int]] = {}
        for place, event in enumerate(events):
            places.setdefault(self._owner[event[0]], []).append(place)
        loads = {}
        for index, own in places.items():
            names, messages, speeds = zip(*(events[place] for place in own), strict=True)
            loads[index] = pickle.dumps((names, _packed(messages), speeds))
        restarted: dict[str, Uplink] = {}
        done = Done([[]] * len(events), [0.0] * len(events), restarted)
        for index, outcome in self._event_batch(loads).items():
            if isinstance(outcome, dict):
                _log.warning("a worker was lost, and its %d devices start again", len(outcome))
                restarted |= outcome
                continue
            answers = _unpacked(outcome[1])
            for place, count, seconds in zip(places[index], outcome[0], outcome[2], strict=True):
                done.answers[place], done.seconds[place] = list(islice(answers, count)), seconds
        return done

    def _event_batch(self, loads: Mapping[int, bytes]) -> dict[int, Any]:
        found = self._each(
            _carry_out, {i: (self._event_batches[i], data) for i, data in loads.items()}
        )
        for index in loads:
            self._event_batches[index] += 1
        return {index: pickle.loads(data) for index, data in found.items()}

    def _each(self, task: Callable[..., Any], arguments: Mapping[int, Any]) -> dict[int, Any]:
        futures = [
            self._client.submit(
                task,
                self._shares[index],
                *own,
                workers=[self._homes[index]],
                allow_other_workers=True,
                pure=False,
            )
            for index, own in arguments.items()
        ]
        try:
            results = self._client.gather(futures)
        except KilledWorker as error:
            raise FedmochaError(f"the cluster's workers keep dying, {PERHAPS_MEMORY}") from error
        found = {}
        for index, (home, result) in zip(arguments, results, strict=True):
            self._homes[index], found[index] = home, result
        return found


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
        # A wave's messages travel inside its tasks, so that Dask can run those again.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
            yield Cluster(client, _Share(run, 0, 1, source, job, true_theta))
    finally:
        with suppress(OSError):
            client.run(_forget, run, on_error="ignore")
