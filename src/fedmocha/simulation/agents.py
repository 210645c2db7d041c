"""The devices of a simulation, or those of them that one process holds."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple, Protocol

from fedmocha.core.job import Job
from fedmocha.data.table import Table
from fedmocha.device_agent.machine import receive_together
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.methods.agents import local_agent
from fedmocha.protocol.messages import Downlink, Uplink
from fedmocha.simulation.true_theta import MeasuredSolver

_OBJECTS_A_DEVICE = 100

Event = tuple[str, Downlink, float]
"""A device, a message for it, and its speed meanwhile."""


class Done(NamedTuple):
    """What came of each errand."""

    answers: list[list[Uplink]]
    seconds: list[float]
    restarted: Mapping[str, Uplink]
    """The Hellos of devices that have lost what they knew, and so did nothing."""


class Devices(Protocol):
    names: list[str]

    def hellos(self) -> Mapping[str, Uplink]: ...

    def carry_out(self, events: Sequence[Event]) -> Done:
        """In turn. No device has more than one order among them."""


@contextmanager
def seldom_collecting(devices: int) -> Iterator[None]:
    """A round's messages live until it closes, and the collector would search them many times."""
    usual = gc.get_threshold()
    gc.set_threshold(max(usual[0], _OBJECTS_A_DEVICE * devices))
    try:
        yield
    finally:
        gc.set_threshold(*usual)


class Agents:
    """Real agents, on meters that count their work."""

    def __init__(
        self,
        tables: Mapping[str, Table],
        job: Job,
        *,
        alone: bool,
        true_theta: bool,
        nonce: int = 1,
    ) -> None:
        make_solver = MeasuredSolver if true_theta else None
        options = {"salt": b"simulated", "alone": alone, "make_solver": make_solver}
        self._agents = {
            name: local_agent(name, table, job, nonce, **options) for name, table in tables.items()
        }
        self.names = list(tables)

    def hellos(self) -> dict[str, Uplink]:
        return {name: agent.hello() for name, agent in self._agents.items()}

    def carry_out(self, events: Sequence[Event]) -> Done:
        done = Done([[] for _ in events], [], {})
        for _, run in groupby(enumerate(events), lambda each: type(each[1][1])):
            places, own = zip(*run, strict=True)
            names, messages, speeds = zip(*own, strict=True)
            agents, meters = [self._agents[name] for name in names], list(map(FlopMeter, speeds))
            for positions, answers in receive_together(agents, messages, meters):
                for position, answer in zip(positions, answers, strict=True):
                    done.answers[places[position]].append(answer)
            done.seconds.extend(meter.elapsed() for meter in meters)
        return done
