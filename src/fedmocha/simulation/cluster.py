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
from fedmocha.preprocessing.kinds.text import glimpses, prose_among, with_prose_declared
from fedmocha.protocol.messages import Order, Reply, Uplink
from fedmocha.simulation.agents import Agents, Done, Errand, seldom_collecting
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
    prose: Set[str] = frozenset()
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


def _carry_out(share: _Share, wave: int, data: bytes) -> tuple[str, bytes]:
    key = share.run, share.index
    agents, expected = _agents.pop(key, (None, None))
    if agents is None or expected != wave:
        tables = _tables.pop(key, None) or share.source.read(share.index, share.count)[0]
        tables = with_prose_declared(tables, share.prose)
        options = {"alone": share.alone, "true_theta": share.true_theta}
        agents = Agents(tables, share.job, nonce=wave + 1, **options)
        outcome: Any = agents.hellos()
    else:
        with seldom_collecting(len(agents.names)):
            names, messages, speeds = pickle.loads(data)
            done = agents.carry_out(list(zip(names, _unpacked(messages), speeds, strict=True)))
            answers = _packed(list(chain.from_iterable(done.answers)))
            outcome = list(map(len, done.answers)), answers, done.seconds
    _agents[key] = agents, wave + 1
    return get_worker().address, pickle.dumps(outcome)


def _forget(run: str) -> None:
    for held in (_tables, _agents):
        for key in [key for key in held if key[0] == run]:
            del held[key]


def _packed(messages: Sequence[Any]) -> list[Any]:
    """Orders and replies go field by field: pickling each small array would cost more than the
    work that it asks for."""

    def column(values: list[Any]) -> Any:
        first = values[0]
        alike = isinstance(first, np.ndarray) and all(v.shape == first.shape for v in values)
        return np.array(values) if alike else values

    runs = ((kind, list(run)) for kind, run in groupby(messages, type))
    return [
        (kind, [column([getattr(each, field.name) for each in run]) for field in fields(kind)])
        if kind in (Order, Reply)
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
        self._waves = [0] * count
        found = self._each(_read, dict.fromkeys(range(count), ()))
        names, seen, glimpsed, warnings = zip(*found.values(), strict=True)
        for warning in dict.fromkeys(chain(*warnings)):
            _log.warning("%s", warning)
        self._owner = {name: index for index, own in enumerate(names) for name in own}
        self.names = sorted(self._owner, key=natural)
        first.source.check(self.names, set().union(*seen))
        prose, alone = prose_among(glimpsed), len(self.names) == 1
        self._shares = [replace(each, prose=prose, alone=alone) for each in self._shares]

    def hellos(self) -> dict[str, Uplink]:
        found = self._wave(dict.fromkeys(self._owner.values(), b""))
        return {name: found[self._owner[name]][name] for name in self.names}

    def carry_out(self, errands: Sequence[Errand]) -> Done:
        places: dict[int, list[int]] = {}
        for place, errand in enumerate(errands):
            places.setdefault(self._owner[errand[0]], []).append(place)
        loads = {}
        for index, own in places.items():
            names, messages, speeds = zip(*(errands[place] for place in own), strict=True)
            loads[index] = pickle.dumps((names, _packed(messages), speeds))
        restarted: dict[str, Uplink] = {}
        done = Done([[]] * len(errands), [0.0] * len(errands), restarted)
        for index, outcome in self._wave(loads).items():
            if isinstance(outcome, dict):
                _log.warning("a worker was lost, and its %d devices start again", len(outcome))
                restarted |= outcome
                continue
            answers = _unpacked(outcome[1])
            for place, count, seconds in zip(places[index], outcome[0], outcome[2], strict=True):
                done.answers[place], done.seconds[place] = list(islice(answers, count)), seconds
        return done

    def _wave(self, loads: Mapping[int, bytes]) -> dict[int, Any]:
        found = self._each(_carry_out, {i: (self._waves[i], data) for i, data in loads.items()})
        for index in loads:
            self._waves[index] += 1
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
