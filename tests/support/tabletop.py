"""A coordinator and its agents on a table top, with every message handed over by the test."""

from collections import deque

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.scheduler import pairs
from fedmocha.coordinator.timing import Timing
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.methods.agents import ordinary_agent
from fedmocha.methods.registry import METHODS
from fedmocha.protocol.messages import FitResult, Goodbye

TIMING = Timing(first_deadline=4.0, shortest_deadline=1.0, forget_after=60.0)


class Tabletop:
    """Messages take no time. Devices in `frozen` read nothing, and `tamper` may change a reply."""

    def __init__(self, fleet, job, timing=TIMING, *, continual=False, **options):
        self.coordinator = Coordinator(METHODS, job, len(fleet), timing, 1, continual=continual)
        self.now, self.agents, self.unread = 0.0, {}, {}
        self.said = []
        self.frozen, self.tamper, self.goodbyes = set(), {}, {}
        for name, table in fleet.items():
            self.join(name, table, **options)

    def join(self, name, table, **options):
        self.agents[name], self.unread[name] = ordinary_agent(name, table, 1, **options), deque()
        self.say(name, [self.agents[name].hello()])

    def say(self, name, messages):
        for message in messages:
            if isinstance(message, FitResult) and name in self.tamper:
                self.tamper[name](message)
            self.said.append((name, message))
            self.post(self.coordinator.receive(name, message, self.now))

    def give(self, fleet):
        """These are the devices' rows now. Returns once the fleet has caught up."""
        for name, table in fleet.items():
            self.say(name, self.agents[name].replace_table(table))
        return self.run()

    def post(self, sends):
        for name, message in sends:
            if isinstance(message, Goodbye):
                self.goodbyes[name] = message
            else:
                self.unread[name].append(message)

    def deliver(self):
        while ready := [n for n, unread in self.unread.items() if unread and n not in self.frozen]:
            for name in ready:
                self.say(
                    name, self.agents[name].receive(self.unread[name].popleft(), FlopMeter(1e12))
                )

    def run(self, until=lambda: False):
        """Until the condition holds, or nothing more will happen within an hour."""
        end = self.now + 3600
        while True:
            self.deliver()
            if until() or self.coordinator.wake_at > end:
                return self.coordinator
            self.now = max(self.now, self.coordinator.wake_at)
            self.post(list(pairs(self.coordinator.tick(self.now))))

    def rounds(self, count):
        last = self.coordinator.round + count
        return self.run(lambda: self.coordinator.round >= last)
