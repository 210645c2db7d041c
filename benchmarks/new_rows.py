"""CPU time of taking in five new rows, from the file to the moment the device is ready to fit."""

import statistics
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np

from benchmarks.table import header, row
from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.scheduler import pairs
from fedmocha.coordinator.timing import Timing
from fedmocha.core.job import Job
from fedmocha.device_agent.files.followed import FollowedRows
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.methods.agents import ordinary_agent
from fedmocha.methods.registry import METHODS
from fedmocha.protocol.messages import FitRequest

COLUMNS, NEW_ROWS, APPENDS = 12, 5, 10
JOBS = {
    "linear": Job(lam=0.01),
    "linear, a fifth for testing": Job(lam=0.01, test_fraction=0.2),
}


def append_rows(path, count, random):
    X = random.normal(size=(count, COLUMNS))
    labels = np.where(X.sum(axis=1) + random.normal(size=count) > 0, "walk", "sit")
    with path.open("a") as file:
        for cells, label in zip(X.tolist(), labels, strict=True):
            print(*(f"{cell:.4f}" for cell in cells), label, sep=",", file=file)


class Pair:
    """A coordinator and one device, whose messages are handed over in memory."""

    def __init__(self, job, table):
        self.coordinator = Coordinator(METHODS, job, 1, Timing(), 1, continual=True)
        self.agent, self.now = ordinary_agent("d", table, 1, min_rows=10), 0.0
        self.unread, self.messages = deque(), 0
        self.say([self.agent.hello()])

    def say(self, messages):
        for message in messages:
            self.messages += 1
            self.unread.extend(pairs(self.coordinator.receive("d", message, self.now)))

    def run(self, until=()):
        """To the end, or until the device's next message is of this type."""
        while self.unread or self.coordinator.wake_at < self.now + 3600:
            if not self.unread:
                self.now = max(self.now, self.coordinator.wake_at)
                self.unread.extend(pairs(self.coordinator.tick(self.now)))
            elif isinstance(self.unread[0][1], until):
                return
            else:
                self.messages += 1
                self.say(self.agent.receive(self.unread.popleft()[1], FlopMeter(1e12)))


def measure(path, rows, job):
    """The seconds that each append took, and the messages that the last one did."""
    random, seconds = np.random.default_rng(0), []
    path.write_text(",".join([*(f"x{i}" for i in range(COLUMNS)), "label\n"]))
    append_rows(path, rows, random)
    source = FollowedRows(path)
    pair = Pair(job, source.read())
    for _ in range(APPENDS):
        pair.run()
        append_rows(path, NEW_ROWS, random)
        pair.messages, start = 0, time.process_time()
        pair.say(pair.agent.replace_table(source.poll()))
        pair.run(until=FitRequest)
        seconds.append(time.process_time() - start)
    return seconds, pair.messages


def report():
    header("Job", "Rows", "First append, ms", "Median of the others, ms", "Messages")
    with tempfile.TemporaryDirectory() as folder:
        for name, job in JOBS.items():
            for rows in (2_000, 200_000):
                (first, *others), messages = measure(Path(folder) / "d.csv", rows, job)
                row(name, rows, 1e3 * first, 1e3 * statistics.median(others), messages)
