"""Drives a coordinator and its agents on a virtual clock."""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.scheduler import Sends
from fedmocha.coordinator.timing import Timing
from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.data.table import Table
from fedmocha.methods.registry import METHODS
from fedmocha.protocol.messages import Downlink, FitRequest, FitResult, Goodbye, Uplink
from fedmocha.simulation.agents import Agents, Devices, Event, seldom_collecting
from fedmocha.simulation.sizes import Sizes
from fedmocha.simulation.world import World

MAX_ROUNDS = 10_000
_FOREVER = 1e9  # Seconds.

Watch = Callable[[Coordinator], object]
"""Is called after each round, and ends the run by returning True."""


class _Node:
    """A device's link, and when it and the link are next free."""

    __slots__ = ("down_free", "inbox", "link", "name", "ordered", "speed", "up_free", "work_ends")

    def __init__(self, name: str, world: World) -> None:
        self.name, self.link = name, world.links.get(name, world.link)
        self.speed = world.speed / world.slowdown.get(name, 1.0)
        self.down_free = self.up_free = self.work_ends = 0.0
        self.ordered = False
        """It has an order in the wave, so when its work ends is not known yet."""
        self.inbox: tuple[tuple[float, Downlink], ...] = ()
        """What reaches it while it is busy, and when."""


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
    """Devices do not hear each other, so their work is put off until its outcome could matter, and
    then done in one wave."""

    def __init__(self, devices: Devices, job: Job, world: World) -> None:
        self.coordinator = Coordinator(METHODS, job, len(devices.names), _timing(world), 1)
        self._devices, self._nodes = devices, {name: _Node(name, world) for name in devices.names}
        self._world, self._random = world, random.Random(job.seed)
        self._sizes = Sizes(len(self._nodes))
        self._events: list[tuple[float, int, _Node, Uplink | None]] = []
        """A message reaches the coordinator or, with None, a device looks at its inbox."""
        self._count = itertools.count()
        self._held: list[tuple[int, _Node, FitResult]] = []
        self._event_batch: list[Event] = []
        self._arrivals: list[tuple[_Node, float]] = []
        self._now, self._event_batch_due = 0.0, math.inf

    def run(self, watch: Watch | None) -> Coordinator:
        coordinator, events, watched = self.coordinator, self._events, 0
        self._greet(self._devices.hellos())
        while True:
            until = self._now
            if not (events and events[0][0] <= until):
                until = max(coordinator.wake_at, until)
            if events and events[0][0] <= min(until, self._event_batch_due):
                self._now, _, node, message = heapq.heappop(events)
                if message is None:
                    self._open_inbox(node)
                elif sends := coordinator.receive(node.name, message, self._now):
                    self._send_down(sends)
                continue
            if self._event_batch and self._event_batch_due <= until:
                self._work()
                continue
            self._now = until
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

    def _greet(self, hellos: Mapping[str, Uplink]) -> None:
        """These devices have just started, and what was on its way to or from them is lost."""
        self._events[:] = sorted(each for each in self._events if each[2].name not in hellos)
        self._held = [each for each in self._held if each[1].name not in hellos]
        for name, hello in hellos.items():
            node = self._nodes[name]
            node.inbox = ()
            self.coordinator.disconnected(name, self._now)
            self._send_up(node, hello, self._now)

    def _look_at(self, time: float, node: _Node) -> None:
        heapq.heappush(self._events, (time, next(self._count), node, None))

    def _send_down(self, sends: Sends) -> None:
        now, traffic = self._now, self.coordinator.traffic
        for name, message in sends:
            if isinstance(message, Goodbye):
                raise InputError(message.reason)
            node, size = self._nodes[name], self._sizes.of(message)
            traffic.down += size
            node.down_free = max(node.down_free, now) + 8 * size / node.link.down
            arrival = node.down_free + node.link.round_trip / 2
            busy = node.ordered or (node.work_ends > arrival and type(message) is FitRequest)
            if busy or node.inbox:
                node.inbox += ((arrival, message),)
                self._look_at(arrival, node)
            else:
                self._hand(node, message, arrival)

    def _open_inbox(self, node: _Node) -> None:
        if node.ordered:
            self._work()
        if node.work_ends > self._now:
            self._look_at(node.work_ends, node)
            return
        come = [message for arrival, message in node.inbox if arrival <= self._now]
        node.inbox = node.inbox[len(come) :]
        overtaken = [id(each) for each in come if type(each) is FitRequest][:-1]
        for message in come:
            if id(message) not in overtaken:
                self._hand(node, message, self._now)

    def _hand(self, node: _Node, message: Downlink, time: float) -> None:
        speed = node.speed
        if type(message) is FitRequest:
            node.ordered = True
            speed *= 1 - self._world.variability * self._random.random()
        self._event_batch.append((node.name, message, speed))
        self._arrivals.append((node, time))
        if (due := time + node.link.round_trip / 2) < self._event_batch_due:
            self._event_batch_due = due

    def _work(self) -> None:
        event_batch, arrivals = self._event_batch, self._arrivals
        self._event_batch, self._arrivals, self._event_batch_due = [], [], math.inf
        done = self._devices.carry_out(event_batch)
        del event_batch
        for (node, time), answers, seconds in zip(
            arrivals, done.answers, done.seconds, strict=True
        ):
            node.ordered, node.work_ends = False, max(node.work_ends, time) + seconds
            for answer in answers:
                if type(answer) is not FitResult:
                    self._send_up(node, answer, node.work_ends)
                elif self._world.drop and self._lost(node):
                    continue
                elif rounds := self._world.late.get(node.name):
                    self._held.append((self.coordinator.round + rounds, node, answer))
                else:
                    self._send_up(node, answer, node.work_ends)
        if done.restarted:
            self._greet(done.restarted)

    def _lost(self, node: _Node) -> bool:
        drop = self._world.drop
        chance = drop(node.name, self.coordinator.round + 1) if callable(drop) else drop
        return chance > 0 and self._random.random() < chance

    def _release(self, closed: int) -> None:
        for due, node, result in self._held:
            if due <= closed:
                self._send_up(node, result, max(node.work_ends, self._now))
        self._held = [each for each in self._held if each[0] > closed]

    def _send_up(self, node: _Node, message: Uplink, time: float) -> None:
        size = self._sizes.of(message)
        self.coordinator.traffic.up += size
        node.up_free = max(node.up_free, time) + 8 * size / node.link.up
        arrival = node.up_free + node.link.round_trip / 2
        heapq.heappush(self._events, (arrival, next(self._count), node, message))


def simulate(
    tables: Mapping[str, Table], job: Job, world: World | None = None, watch: Watch | None = None
) -> Coordinator:
    """Train the fleet to the end. `Coordinator.seconds` is the simulated time."""
    world = world or World()
    with seldom_collecting(len(tables)):
        agents = Agents(tables, job, alone=len(tables) == 1, true_theta=world.true_theta)
        return simulate_devices(agents, job, world, watch)


def check_start(tables: Mapping[str, Table], job: Job) -> None:
    """Raises what would keep these rows from starting this job. Nothing is trained."""
    coordinator = Coordinator(METHODS, job, len(tables), Timing(), 1)
    agents = Agents(tables, job, alone=False, true_theta=False)
    said = deque(agents.hellos().items())
    while said:
        for name, message in coordinator.receive(*said.popleft(), 0.0):
            if isinstance(message, Goodbye):
                raise InputError(message.reason)
            if coordinator.training is None:
                (answers,) = agents.carry_out([(name, message, World.speed)]).answers
                said.extend((name, each) for each in answers)


def simulate_devices(devices: Devices, job: Job, world: World, watch: Watch | None) -> Coordinator:
    if job.max_rounds is None:
        job = replace(job, max_rounds=MAX_ROUNDS)
    with seldom_collecting(len(devices.names)):
        return _Simulation(devices, job, world).run(watch)
