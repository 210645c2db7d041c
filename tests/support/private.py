"""Declared tables, and a coordinator that asks a private device whatever a test likes."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np

from fedmocha.api.device import Device
from fedmocha.device_agent.machine import Agent
from fedmocha.methods.private.budget import FIRST_GRADIENT, STEPS, Budget
from fedmocha.methods.private.frames import first_frame
from fedmocha.methods.private.holder import PrivateHolder
from fedmocha.methods.private.messages import Query
from fedmocha.preprocessing.schema import agree, outputs
from fedmocha.protocol.messages import FitRequest, Setup
from fedmocha.protocol.outline import Features, Welcome
from fedmocha.tables.arrays import table_of
from fedmocha.tables.declarations import private_columns

TARGETS = {
    "two": {"values": [0, 1]},
    "three": {"values": [0, 1, 2]},
    "quantity": {"range": [-3, 3]},
}
SETUP = Setup(
    1, "private", Features("standard"), "huber", 1.0, "device", False, 2, (-1,), (-1,), False, None
)


def request_for(query, id=1, stage=1):
    return FitRequest(id, stage, 1.0, 0.0, query)


def columns_for(kind):
    return {"*": {"range": [-4, 4]}, "label": TARGETS[kind]}


def draw(kind, count, seed=0, width=3):
    x = (numbers := np.random.default_rng(seed)).normal(size=(count, width))
    score = x[:, 0] - x[:, 1] / 2 + numbers.normal(size=count) / 5
    return x, {"two": score > 0, "three": np.digitize(score, [-0.5, 0.5]), "quantity": score}[
        kind
    ] * 1.0


def declared(kind, x, y):
    return table_of(x, y, columns=private_columns(columns_for(kind)))


def welcome(**changes):
    plain = Welcome(0, 0.0, None, "auto", True, True, epsilon=100.0, delta=0.1)
    return replace(plain, **changes)


class Interrogation:
    """It keeps the device's disk, and can restart it. Without a `seed`, the noise is as in use."""

    requests = 0

    def __init__(self, table, epsilon=20.0, seed=0, window=""):
        self.table, self.budget, self.window = table, Budget(epsilon, 1e-7), window
        self.disk, self.sent = None, []
        self._options = {} if seed is None else {"entropy": random.Random(seed).randbytes}
        self.restart()

    def store(self, ledger):
        self.disk = type(ledger).restore(ledger.snapshot())

    def restart(self):
        options = {"ledger": self.disk, "record": self.store}
        options |= self._options | ({"window": self.window} if self.window else {})
        self.agent = Agent(
            PrivateHolder("d", self.table, self.budget, **options), 1, self.sent.append
        )
        self.begin()

    def begin(self, **changes):
        self.agent.hello()
        (self.summary,) = self.say(welcome(**{"window": self.window} | changes))
        self.schema = agree({"d": self.summary}, "auto").schema
        self.say(self.schema)
        self.say(SETUP)

    def say(self, message):
        if isinstance(message, FitRequest):
            self.requests += 1
            message = replace(message, id=self.requests)
        return self.agent.receive(message, None)

    def ask(self, step, batch=0, frame=None, w=0.0):
        inputs = len(self.schema.means) + sum(len(each.values) for each in self.schema.text)
        size = outputs(self.schema) * (inputs + 1) * (step >= FIRST_GRADIENT)
        w = np.resize(np.float32(w), size)
        to_score = w if step == STEPS - 1 else w[:0]
        query = Query(batch, step, frame or first_frame(inputs, 1.0), w, to_score=to_score)
        return self.say(request_for(query))[0].payload

    def count(self, batch):
        """The rows of the batch, where the noise is switched off."""
        return self.ask(0, batch).values[0]


class OnDisk(Interrogation):
    """The same, of a real `Device` on its state folder. It never dials."""

    def __init__(self, folder, columns, *, epsilon=20.0, window="", **keywords):
        self.folder, self.window, self.device = folder, window, None
        self.keywords = {"columns": columns, "epsilon": epsilon} | keywords
        self.keywords |= {"window": window} if window else {}
        self.restart(begin=False)

    def restart(self, begin=True):
        self.close()
        with mock.patch.object(Device, "_start"):
            self.device = Device(
                self.folder, name="d", insecure=True, coordinator="127.0.0.1:7447", **self.keywords
            )
        self.agent = self.device._daemon._agent
        if begin:
            self.look()
            self.begin()

    def add(self, rows, labels):
        with mock.patch.object(Device, "_start"):
            self.device.add(rows, labels)
        self.look()

    def look(self):
        self.device._daemon._look()

    def close(self):
        if self.device:
            self.device.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
