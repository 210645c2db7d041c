"""The devices of a simulation, or those of them that one process holds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.job import Job
from fedmocha.data.table import Table
from fedmocha.device_agent.machine import Answers, receive_together
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.methods.agents import local_agent
from fedmocha.models.model import Model
from fedmocha.protocol.messages import Downlink, Uplink
from fedmocha.simulation.true_theta import MeasuredSolver


class Done(NamedTuple):
    """What came of giving some devices a message each. Positions are among those devices."""

    answers: list[Answers]
    seconds: Array
    """Of each one's work."""
    restarted: Mapping[str, Uplink]
    """The Hellos of devices that have lost what they knew, and so did nothing."""


class Devices(Protocol):
    names: list[str]

    def hellos(self) -> Mapping[str, Uplink]: ...

    def receive(self, devices: Indices, messages: Sequence[Downlink], speeds: Array) -> Done:
        """Give the devices at these places in `names` a message each, all of one kind."""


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
        keep_models: bool = False,
    ) -> None:
        make_solver = MeasuredSolver if true_theta else None
        options = {"salt": b"simulated", "alone": alone, "make_solver": make_solver}
        self._agents = [
            local_agent(name, table, job, nonce, **options) for name, table in tables.items()
        ]
        for agent in self._agents:
            agent.keeps_models = keep_models
        self.names = list(tables)

    def hellos(self) -> dict[str, Uplink]:
        return {agent.name: agent.hello() for agent in self._agents}

    def hello(self, device: int) -> Uplink:
        return self._agents[device].hello()

    def models(self) -> list[Model]:
        """Of those that have kept one."""
        return [agent.model for agent in self._agents if agent.model]

    def receive(self, devices: Indices, messages: Sequence[Downlink], speeds: Array) -> Done:
        agents = [self._agents[device] for device in devices.tolist()]
        meters = list(map(FlopMeter, speeds.tolist()))
        answers = receive_together(agents, messages, meters)
        return Done(answers, np.array([meter.elapsed() for meter in meters]), {})
