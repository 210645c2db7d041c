"""Drives a coordinator and its agents on a virtual clock."""

import heapq
import math
import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.scheduler import Group, Sends, pairs
from fedmocha.coordinator.timing import Timing
from fedmocha.core.arrays import Array, Indices
from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.data.table import Table
from fedmocha.device_agent.machine import Answers
from fedmocha.methods.registry import METHODS
from fedmocha.protocol.chain import kind_of
from fedmocha.protocol.messages import Downlink, FitRequest, FitResult, Goodbye, Uplink
from fedmocha.protocol.stack import Stack, take
from fedmocha.simulation.agents import Agents, Devices
from fedmocha.simulation.network import Network
from fedmocha.simulation.world import Sleep, World

MAX_ROUNDS = 10_000
_FOREVER = 1e9  # Seconds.

Watch = Callable[[Coordinator], object]
"""Is called after each round, and ends the run by returning True."""


def _by_kind(timed: Iterable[tuple[tuple[str, Downlink], float]]) -> Iterator[tuple[Group, Array]]:
    """Single messages as groups of one kind, in which each device still gets its own in order."""
    turns, groups = Counter[str](), defaultdict(list)
    for (name, message), time in timed:
        turns[name] += 1
        groups[turns[name], type(message)].append((name, message, time))
    for key in sorted(groups, key=lambda each: each[0]):
        names, messages, times = zip(*groups[key], strict=True)
        yield Group(names, messages), np.array(times)


def _timing(world: World) -> Timing:
    if world.sleep:
        return Timing(shortest_deadline=0.05, resend_after=0.0 if world.drop else _FOREVER)
    return Timing(
        first_deadline=_FOREVER if world.patient else Timing.first_deadline,
        shortest_deadline=_FOREVER if world.patient else 0.05,
        resend_after=0.0 if world.drop else _FOREVER,
        forget_after=math.inf,
        offer_every=math.inf,
        bytes_cost=math.isfinite(world.link.up) or bool(world.links),
    )


class _Simulation:
    """Devices do not hear each other, so they do their work as soon as it is sent, all together,
    and only their answers wait for the clock. They go by their places in `Devices.names`."""

    def __init__(self, devices: Devices, job: Job, world: World) -> None:
        self._devices, self._names, self._world = devices, devices.names, world
        self._place = {name: place for place, name in enumerate(self._names)}
        self.coordinator = Coordinator(
            METHODS, job, len(self._names), _timing(world), 1, continual=world.sleep is not None
        )
        links = [world.links.get(name, world.link) for name in self._names]
        self._network = Network(links, self.coordinator.traffic)
        self._speed = world.speed / np.array([world.slowdown.get(n, 1.0) for n in self._names])
        self._work_ends = np.zeros(len(self._names))
        self._numbers = np.zeros(len(self._names), np.intp)
        """What the coordinator calls each."""
        self._waiting: dict[int, FitRequest] = {}
        """For a busy device: the request that it takes up next, unless another overtakes it."""
        self._held: list[tuple[int, int, FitResult]] = []
        """The results of the world's `late` devices, each with the round that releases it."""
        self._now, self._random = 0.0, random.Random(job.seed)

    def run(self, watch: Watch | None) -> Coordinator:
        coordinator, watched = self.coordinator, 0
        self._begin()
        while True:
            until = max(min(coordinator.wake_at, self._next_change()), self._now)
            waiting_due = self._waiting_due()
            if count := self._arriving_by(min(until, waiting_due)):
                self._deliver(self._network.arrivals[:count])
                continue
            if self._waiting and waiting_due <= until:
                self._start_waiting([d for d in self._waiting if self._work_ends[d] <= waiting_due])
                continue
            self._now = until
            if self._now > self._world.time_limit or math.isinf(self._now):
                return coordinator
            if self._now >= self._next_change():
                self._change()
                if self._is_over():
                    return coordinator
                continue
            sends = coordinator.tick(self._now)
            self._send(sends, [self._now] * len(sends))
            if coordinator.round > watched:
                watched = coordinator.round
                self._release(watched)
                if watch and watch(coordinator) is True:
                    return coordinator
            if self._is_over():
                return coordinator

    def _begin(self) -> None:
        self._greet(self._devices.hellos())

    def _next_change(self) -> float:
        """When a device next comes or goes."""
        return math.inf

    def _change(self) -> None:
        raise NotImplementedError

    def _is_over(self) -> bool:
        return self.coordinator.phase == "finished"

    def _greet(self, hellos: Mapping[str, Uplink]) -> None:
        devices = np.array([self._place[name] for name in hellos])
        self._cut_off(hellos.keys())
        self._network.send_up(devices, [list(hellos.values())], np.full(len(devices), self._now))

    def _cut_off(self, names: Set[str]) -> None:
        """What was on its way to or from these devices is lost."""
        self._network.lose(np.array([self._place[name] for name in names]))
        self._held = [each for each in self._held if self._names[each[1]] not in names]
        for name in filter(self.coordinator.devices.__contains__, names):
            self._waiting.pop(self._place[name], None)
            self.coordinator.disconnected(name, self._now)

    # To the coordinator

    def _arriving_by(self, time: float) -> int:
        return int(self._network.arrivals["time"].searchsorted(time, "right"))

    def _deliver(self, arrivals: Any) -> None:
        """Hand over the first of these, as far as they come before the coordinator would act."""
        is_result = arrivals["is_fit_result"]
        like_the_first = arrivals[: np.argmax(is_result != is_result[0]) or None]
        if is_result[0]:
            self._deliver_results(like_the_first)
        else:
            self._deliver_singly(like_the_first)

    def _deliver_results(self, arrivals: Any) -> None:
        network, training = self._network, self.coordinator.training
        assert training is not None
        count = training.results_before_change(self._numbers[arrivals["device"]].tolist())
        self._now = max(self._now, arrivals["time"].item(count - 1))
        arrivals = arrivals[: self._arriving_by(self._now)]
        network.arrivals = network.arrivals[len(arrivals) :]
        for own, results in network.by_batch(arrivals):
            numbers, times = self._numbers[own["device"]].tolist(), own["time"].tolist()
            if type(results) is Stack:
                training.take_fit_results(numbers, results, times)
            else:
                for number, result, time in zip(numbers, results, times, strict=True):
                    training.take_fit_results([number], [result], [time])

    def _deliver_singly(self, arrivals: Any) -> None:
        """What the coordinator answers is sent in one go, each message with its own time."""
        coordinator, network, count = self.coordinator, self._network, 0
        sends: Sends = []
        times: list[float] = []
        for time, device, batch, position, _ in arrivals.tolist():
            if time > self._now:
                if count and time > coordinator.wake_at:
                    break
                self._now = time
            name, count = self._names[device], count + 1
            if answers := coordinator.receive(name, network.batches[batch][position], self._now):
                sends += answers
                times += [self._now] * len(answers)
                if member := coordinator.devices.get(name):
                    self._numbers[device] = member.number
        network.arrivals = network.arrivals[count:]
        self._send(sends, times)

    # To the devices

    def _send(self, sends: Sends, times: list[float]) -> None:
        timed: Iterable[Any] = zip(sends, times, strict=True)
        for grouped, run in groupby(timed, lambda each: type(each[0]) is Group):
            for group, sent_at in run if grouped else _by_kind(run):
                self._send_group(group, sent_at)

    def _send_group(self, group: Group, times: Array | float) -> None:
        messages: Sequence[Any] = group.messages
        if (kind := kind_of(messages)) is Goodbye:
            raise InputError(messages[0].reason)
        devices = np.array([self._place[name] for name in group.names])
        arrivals = self._network.send_down(devices, messages, times)
        # Only where results get lost is a request sent in place of another.
        may_overtake = kind is FitRequest and bool(self._world.drop)
        if self._waiting:
            overtakes = (arrivals < self._work_ends[devices]) & may_overtake
            self._start_waiting(self._waiting.keys() & devices[~overtakes].tolist())
        if may_overtake and (busy := arrivals < self._work_ends[devices]).any():
            for position in np.flatnonzero(busy).tolist():
                self._waiting[devices.item(position)] = messages[position]
            messages = take(messages, np.flatnonzero(~busy).tolist())
            devices, arrivals = devices[~busy], arrivals[~busy]
        self._work(devices, messages, arrivals)

    def _waiting_due(self) -> float:
        """The earliest that the result of a waiting request can be back."""
        if not (devices := list(self._waiting)):
            return math.inf
        return float((self._work_ends[devices] + self._network.latency[devices]).min())

    def _start_waiting(self, devices: Iterable[int]) -> None:
        devices = sorted(devices, key=lambda device: self._waiting[device].id)
        requests = [self._waiting.pop(device) for device in devices]
        self._work(np.array(devices), requests, self._work_ends[devices])

    def _work(self, devices: Indices, messages: Sequence[Downlink], arrivals: Array) -> None:
        if not len(devices):
            return
        world, speeds, fitting = self._world, self._speed[devices], kind_of(messages) is FitRequest
        if fitting and (world.variability or world.drop):
            speeds *= [1 - world.variability * self._random.random() for _ in devices]
        answers, seconds, restarted = self._devices.receive(devices, messages, speeds)
        self._work_ends[devices] = np.maximum(self._work_ends[devices], arrivals) + seconds
        if fitting and (world.drop or world.late):
            answers = [kept for each in answers if (kept := self._hinder(devices, each)).positions]
        if answers:
            senders = devices[np.concatenate([each.positions for each in answers])]
            batches = [each.messages for each in answers]
            self._network.send_up(senders, batches, self._work_ends[senders])
        if restarted:
            self._greet(restarted)

    def _hinder(self, devices: Indices, answers: Answers) -> Answers:
        """The results that the world neither loses nor holds up."""
        drop, round, kept = self._world.drop, self.coordinator.round, []
        results: Sequence[Any] = answers.messages
        for i, device in enumerate(devices[answers.positions].tolist()):
            name = self._names[device]
            chance = drop(name, round + 1) if callable(drop) else drop
            if chance > 0 and self._random.random() < chance:
                continue
            if rounds := self._world.late.get(name):
                self._held.append((round + rounds, device, results[i]))
            else:
                kept.append(i)
        return Answers(take(answers.positions, kept), take(results, kept))

    def _release(self, closed: int) -> None:
        for due, device, result in self._held:
            if due <= closed:
                time = np.maximum(self._work_ends[[device]], self._now)
                self._network.send_up(np.array([device]), [[result]], time)
        self._held = [each for each in self._held if each[0] > closed]


class _SleepingSimulation(_Simulation):
    """Devices keep what they know while they sleep, as a suspended agent does."""

    def __init__(self, agents: Agents, job: Job, world: World, sleep: Sleep) -> None:
        ends = min(world.time_limit, sleep.periods * sleep.every)
        super().__init__(agents, job, replace(world, time_limit=ends))
        self._agents, self._sleep = agents, sleep
        phases = np.random.default_rng(job.seed).uniform(size=len(self._names))
        phases *= sleep.every - sleep.awake  # So that each wake lies within its period.
        self._changes = [(phase, True, device) for device, phase in enumerate(phases.tolist())]
        """A heap of when each device next wakes, or else goes to sleep."""
        heapq.heapify(self._changes)
        self._sleeps_at = np.zeros(len(self._names))
        self._last_at_work = 0.0
        """The time at which the fleet was last seen unfinished."""

    def _begin(self) -> None:
        """Nobody is awake yet."""

    def _next_change(self) -> float:
        return float(self._changes[0][0])

    def _change(self) -> None:
        time, wakes, device = heapq.heappop(self._changes)
        name, (awake, every) = self._names[device], (self._sleep.awake, self._sleep.every)
        heapq.heappush(
            self._changes, (time + (awake if wakes else every - awake), not wakes, device)
        )
        if wakes:
            self._sleeps_at[device], self._work_ends[device] = time + awake, time
            self._greet({name: self._agents.hello(device)})
            return
        if member := self.coordinator.devices.get(name):
            self.coordinator.members.attendance.record_visit(member)  # As `--once` would have.
        self._cut_off({name})

    def _is_over(self) -> bool:
        """Once every device has been awake to take its last model."""
        if not super()._is_over():
            self._last_at_work = self._now
        return self._now >= self._last_at_work + self._sleep.every

    def _work(self, devices: Indices, messages: Sequence[Downlink], arrivals: Array) -> None:
        kept = np.flatnonzero(arrivals < self._sleeps_at[devices])
        super()._work(devices[kept], take(messages, kept.tolist()), arrivals[kept])

    def run(self, watch: Watch | None) -> Coordinator:
        """Until its training first comes to rest, a coordinator has newer models than they hold."""
        coordinator = super().run(watch)
        if (held := self._agents.models()) and not coordinator.champion.settled:
            newest = coordinator.model() or held[0]
            coordinator.champion.offer(
                newest.beside(held), dict(coordinator.run().report.facts), settled=True
            )
        return coordinator


def simulate(
    tables: Mapping[str, Table], job: Job, world: World | None = None, watch: Watch | None = None
) -> Coordinator:
    """Train the fleet to the end. `Coordinator.seconds` is the simulated time."""
    world = world or World()
    alone, sleeps = len(tables) == 1, world.sleep is not None
    agents = Agents(tables, job, alone=alone, true_theta=world.true_theta, keep_models=sleeps)
    if world.sleep:
        return _SleepingSimulation(agents, job, world, world.sleep).run(watch)
    return simulate_devices(agents, job, world, watch)


def check_start(tables: Mapping[str, Table], job: Job) -> None:
    """Raises what would keep these rows from starting this job. Nothing is trained."""
    coordinator = Coordinator(METHODS, job, len(tables), Timing(), 1)
    agents = Agents(tables, job, alone=False, true_theta=False)
    said, place = deque(agents.hellos().items()), {name: i for i, name in enumerate(tables)}
    while said:
        for name, message in pairs(coordinator.receive(*said.popleft(), 0.0)):
            if isinstance(message, Goodbye):
                raise InputError(message.reason)
            if coordinator.training is None:
                done = agents.receive(np.array([place[name]]), [message], np.array([World.speed]))
                said.extend((name, each.messages[0]) for each in done.answers)


def simulate_devices(devices: Devices, job: Job, world: World, watch: Watch | None) -> Coordinator:
    if job.max_rounds is None:
        job = replace(job, max_rounds=MAX_ROUNDS)
    return _Simulation(devices, job, world).run(watch)
