"""The devices of a simulation, or those of them that one process holds."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from fedmocha.core.job import Job
from fedmocha.data.table import Table
from fedmocha.device_agent.client import Factories
from fedmocha.device_agent.machine import Agent
from fedmocha.device_agent.making import local_agent
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.device_agent.solver import Solver
from fedmocha.methods.dual.batch import Batches
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.messages import Downlink, FitRequest, Uplink
from fedmocha.protocol.outline import Features, Schema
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


def _factories(true_theta: bool) -> Factories:
    last: list[Transform] = []

    def shared_transform(schema: Schema, features: Features) -> Transform:
        if schema.scaling:
            return Transform(schema, features)
        if not last or last[0].features != features or last[0].schema is not schema:
            last[:] = [Transform(schema, features)]
        return last[0]

    return Factories(MeasuredSolver if true_theta else Solver, shared_transform)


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
        options = {"salt": b"simulated", "alone": alone, "factories": _factories(true_theta)}
        self._agents = {
            name: local_agent(name, table, job, nonce, **options) for name, table in tables.items()
        }
        self.names, self._private, self._batches = list(tables), bool(job.epsilon), Batches()

    def hellos(self) -> dict[str, Uplink]:
        return {name: agent.hello() for name, agent in self._agents.items()}

    def carry_out(self, events: Sequence[Event]) -> Done:
        done, agents = Done([], [], {}), self._agents
        for requests, run in groupby(events, lambda event: type(event[1]) is FitRequest):
            own: Any = [(agents[name], message, FlopMeter(speed)) for name, message, speed in run]
            if requests and not self._private:
                done.answers.extend(Agent.receive_together(own, self._batches.answer_all))
            else:
                done.answers.extend(agent.receive(message, meter) for agent, message, meter in own)
            done.seconds.extend(meter.elapsed() for _, _, meter in own)
        return done
