"""Drives a coordinator and its agents on a virtual clock."""

import gc
import heapq
import itertools
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.scheduler import Sends
from fedmocha.coordinator.timing import Timing
from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.core.messages import Downlink, Goodbye, Order, Reply, Uplink
from fedmocha.core.outline import Features, Schema
from fedmocha.core.table import Table
from fedmocha.core.transform import Transform
from fedmocha.device_agent.machine import Machine
from fedmocha.device_agent.making import local_agent
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.device_agent.solver import Solver
from fedmocha.device_agent.work import Factories
from fedmocha.simulation.sizes import Sizes
from fedmocha.simulation.true_theta import MeasuredSolver
from fedmocha.simulation.world import World

MAX_ROUNDS = 10_000
_FOREVER = 1e9  # Seconds.
_OBJECTS_A_DEVICE = 20

Watch = Callable[[Coordinator], object]
"""Is called after each round, and ends the run by returning True."""


class _Node:
    """An agent, its link, and when each is next free."""

    __slots__ = ("agent", "down_free", "link", "newest", "speed", "up_free", "work_ends")

    def __init__(self, agent: Machine, world: World) -> None:
        self.agent, self.link = agent, world.links.get(agent.name, world.link)
        self.speed = world.speed / world.slowdown.get(agent.name, 1.0)
        self.down_free = self.up_free = self.work_ends = 0.0
        self.newest: Order | None = None


def _factories(world: World) -> Factories:
    last: list[Transform] = []

    def shared_transform(schema: Schema, features: Features) -> Transform:
        if schema.units:
            return Transform(schema, features)
        if not last or last[0].features != features:
            last[:] = [Transform(schema, features)]
        return last[0]

    return Factories(MeasuredSolver if world.true_theta else Solver, shared_transform)


def _timing(world: World) -> Timing:
    lossy = callable(world.drop) or world.drop > 0
    return Timing(
        first_deadline=_FOREVER if world.patient else Timing.first_deadline,
        shortest_deadline=_FOREVER if world.patient else 0.05,
        resend_after=0.0 if lossy else _FOREVER,
        forget_after=math.inf,
        offer_every=math.inf,
        bytes_cost=math.isfinite(world.link.up) or bool(world.links),
    )


class _Simulation:
    def __init__(self, tables: Mapping[str, Table], job: Job, world: World) -> None:
        self.coordinator = Coordinator(job, len(tables), _timing(world), 1)
        factories = _factories(world)
        self._nodes = {
            name: _Node(
                local_agent(
                    name,
                    table,
                    job,
                    1,
                    salt=b"simulated",
                    alone=len(tables) == 1,
                    factories=factories,
                ),
                world,
            )
            for name, table in tables.items()
        }
        self._world, self._random, self._sizes = world, random.Random(job.seed), Sizes(len(tables))
        self._events: list[tuple[float, int, Callable[[_Node, Any], None], _Node, Any]] = []
        self._count = itertools.count()
        self._held: list[tuple[int, _Node, Reply]] = []
        self._now = 0.0

    def run(self, watch: Watch | None) -> Coordinator:
        coordinator, events, watched = self.coordinator, self._events, 0
        for node in self._nodes.values():
            self._send_up(node, node.agent.hello(), 0.0)
        while True:
            wake_at = coordinator.wake_at
            if events and events[0][0] <= max(wake_at, self._now):
                self._now, _, action, node, message = heapq.heappop(events)
                action(node, message)
                continue
            self._now = max(wake_at, self._now)
            if self._now > self._world.time_limit or math.isinf(self._now):
                return coordinator
            self._send_down(coordinator.tick(self._now))
            if coordinator.round > watched:
                watched = coordinator.round
                self._release(watched)
                if watch and watch(coordinator) is True:
                    return coordinator
            if coordinator.phase == "finished":
                return coordinator

    def _at(
        self, time: float, action: Callable[[_Node, Any], None], node: _Node, what: Any
    ) -> None:
        heapq.heappush(self._events, (time, next(self._count), action, node, what))

    def _send_down(self, sends: Sends) -> None:
        for name, message in sends:
            if isinstance(message, Goodbye):
                raise InputError(message.reason)
            node, size = self._nodes[name], self._sizes.of(message)
            self.coordinator.traffic.down += size
            node.down_free = max(node.down_free, self._now) + 8 * size / node.link.down
            self._at(node.down_free + node.link.round_trip / 2, self._arrive, node, message)

    def _arrive(self, node: _Node, message: Downlink) -> None:
        if isinstance(message, Order):
            node.newest = message
        if node.work_ends > self._now:
            self._at(node.work_ends, self._handle, node, message)
        else:
            self._handle(node, message)

    def _handle(self, node: _Node, message: Downlink) -> None:
        speed = node.speed
        if isinstance(message, Order):
            if message is not node.newest:
                return
            node.newest = None
            speed *= 1 - self._world.variability * self._random.random()
        meter = FlopMeter(speed)
        answers = node.agent.receive(message, meter)
        node.work_ends = max(node.work_ends, self._now) + meter.elapsed()
        for answer in answers:
            if not isinstance(answer, Reply):
                self._send_up(node, answer, node.work_ends)
            elif not self._lost(node):
                self._send_reply(node, answer)

    def _lost(self, node: _Node) -> bool:
        drop = self._world.drop
        chance = drop(node.agent.name, self.coordinator.round + 1) if callable(drop) else drop
        return chance > 0 and self._random.random() < chance

    def _send_reply(self, node: _Node, reply: Reply) -> None:
        if rounds := self._world.late.get(node.agent.name):
            self._held.append((self.coordinator.round + rounds, node, reply))
        else:
            self._send_up(node, reply, node.work_ends)

    def _release(self, closed: int) -> None:
        for due, node, reply in self._held:
            if due <= closed:
                self._send_up(node, reply, max(node.work_ends, self._now))
        self._held = [each for each in self._held if each[0] > closed]

    def _send_up(self, node: _Node, message: Uplink, time: float) -> None:
        size = self._sizes.of(message)
        self.coordinator.traffic.up += size
        node.up_free = max(node.up_free, time) + 8 * size / node.link.up
        self._at(node.up_free + node.link.round_trip / 2, self._receive, node, message)

    def _receive(self, node: _Node, message: Uplink) -> None:
        if sends := self.coordinator.receive(node.agent.name, message, self._now):
            self._send_down(sends)


def simulate(
    tables: Mapping[str, Table], job: Job, world: World | None = None, watch: Watch | None = None
) -> Coordinator:
    """Train the fleet to the end. `Coordinator.seconds` is the simulated time."""
    if job.max_rounds is None:
        job = replace(job, max_rounds=MAX_ROUNDS)
    # A round's messages all live until it closes, and the collector would search them many times.
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] + _OBJECTS_A_DEVICE * len(tables))
    try:
        return _Simulation(tables, job, world or World()).run(watch)
    finally:
        gc.set_threshold(*usual)
