"""A fleet of agents that each run once a day, as under `--once`, and never two together."""

from collections import Counter, deque
from dataclasses import replace

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.scheduler import pairs
from fedmocha.coordinator.timing import Timing
from fedmocha.methods.agents import local_agent, ordinary_agent
from fedmocha.methods.registry import METHODS
from fedmocha.protocol.messages import FitResult
from support.chaos import as_stored
from support.tabletop import Tabletop

DAY = 86_400.0


class Visitors(Tabletop):
    """Each visit is of a new agent, which has only what the last one stored and its `tables`."""

    def __init__(self, fleet, job, timing=None, *, continual=True):
        self.job, self.timing, self.continual = job, timing or Timing(), continual
        self.coordinator = Coordinator(
            METHODS, job, len(fleet), self.timing, 1, continual=continual
        )
        self.now, self.agents, self.unread, self.said = 0.0, {}, {}, []
        self.frozen, self.tamper, self.goodbyes = set(), {}, {}
        self.tables, self.starts, self.longest_visit = dict(fleet), 1, 0.0

    def connect(self, name):
        self.starts += 1
        before, table = self.agents.get(name), self.tables[name]
        if before is None:
            self.agents[name] = local_agent(name, table, self.job, self.starts)
        elif not self.job.epsilon:  # A private agent's ledger is only in its memory here.
            stored = {"saved": as_stored(before.holder.snapshot()), "model": before.model}
            self.agents[name] = ordinary_agent(name, table, self.starts, **stored)
        self.unread[name] = deque()
        self.say(name, [self.agents[name].hello()])

    def visit(self, name):
        """Returns the fleet's situation, as the device was told it."""
        self.connect(name)
        agent, began = self.agents[name], self.now
        self.say(name, agent.begin_visit())
        self.run(lambda: agent.visit is None)
        assert agent.visit is None and not self.goodbyes, f"{name} was never told that it may leave"
        self.longest_visit = max(self.longest_visit, self.now - began)
        self.leave(name)
        return agent.last_visit.situation

    def leave(self, name):
        self.unread[name].clear()
        self.post(self.coordinator.disconnected(name, self.now))

    def wait(self, seconds):
        end = self.now + seconds
        while self.coordinator.wake_at <= end:
            self.now = max(self.now, self.coordinator.wake_at)
            self.post(list(pairs(self.coordinator.tick(self.now))))
            self.deliver()
        self.now = end

    def days(self, count, names=None, until=lambda: False, before_each=lambda name: None):
        """Returns how many it took until the condition held, or else all of them."""
        names = list(names or self.tables)
        for day in range(1, count + 1):
            for name in names:
                self.wait(DAY / len(names))
                before_each(name)
                self.visit(name)
            if until():
                return day
        return count

    def finish(self, most_days, names=None, **options):
        """And then let every device take its last model."""
        self.days(most_days, names, lambda: self.coordinator.phase == "finished", **options)
        assert self.coordinator.converged, f"it has not converged in {most_days} days"
        self.days(1, names)
        return self.coordinator

    def restart_coordinator(self):
        """Its clock starts again, as a monotonic one may."""
        saved, self.starts = as_stored(self.coordinator.snapshot()), self.starts + 1
        self.timing, self.now = replace(self.timing, calendar=self.timing.calendar + self.now), 0.0
        arguments = METHODS, self.job, len(self.tables), self.timing, self.starts, saved
        self.coordinator = Coordinator(*arguments, continual=self.continual)

    def results(self):
        """How many each device has sent."""
        return Counter(name for name, message in self.said if isinstance(message, FitResult))
