"""A device in the field: a real `Device` on real files, with the logger or program that feeds it.

It never dials. The fault simulation carries its messages, and tells it when to look at its rows.
"""

import itertools
import os
from unittest.mock import patch

import numpy as np

from fedmocha.api.device import Device
from fedmocha.data.table import Table
from fedmocha.device_agent.link.state import MODEL_FILE, save_state
from fedmocha.storage.model_file import write_model
from support.chaos import Host
from support.loggers import shift

COLUMNS = ("fa", "fb", "fc")
ADDED_COLUMN = "fd"
TARGETS = {
    "two": {"values": [0, 1]},
    "three": {"values": [0, 1, 2]},
    "quantity": {"range": [-9, 9]},
}


class Truth:
    """The distribution of a device's rows."""

    def __init__(self, kind, direction, numbers):
        self.kind, self.numbers = kind, numbers
        self.direction = direction * (1 + numbers.normal(size=len(direction)) / 5)
        self.draw_fresh()

    def draw(self, count):
        """The last column is the label, and the one before is logged only once it is added."""
        x = self.numbers.normal(size=(count, len(self.direction))).round(5)
        score = x @ self.direction + self.numbers.normal(size=count) / 5
        labels = {"two": score > 0, "three": np.digitize(score, [-0.7, 0.7]), "quantity": score}
        return np.column_stack([x, labels[self.kind].astype(float).round(5)])

    def draw_fresh(self):
        rows = self.draw(1000)
        self.fresh = Table(rows[:, :-1], (*COLUMNS, ADDED_COLUMN), rows[:, -1])

    def change_meaning(self):
        self.direction = -self.direction
        self.draw_fresh()


class FieldHost(Host):
    """`feed` is a `file`, a `folder` with a file a day, or a `program` that calls `add`."""

    def __init__(self, name, folder, truth, feed, speed, options):
        super().__init__(name, None, speed)
        self.folder, self.truth, self.feed, self.options = folder, truth, feed, options
        self.state, self.logs = folder / "state", folder / "logs"
        self.logs.mkdir(parents=True)
        self.file, self.days = self.logs / "rows.csv", itertools.count(1)
        self.rows = truth.draw(0)
        """All that it has been given, and is to have."""
        self.in_file, self.has_header, self.columns = 0, False, COLUMNS
        self.device, self.clock = None, itertools.count(10**18, 10**9)
        self.unlabelled = truth.draw(1)
        """A program's first row."""
        self.barred = False
        """It speaks another version of the protocol."""
        self.occupied = False
        """Some mishap has its file for now."""

    # The agent

    def start(self):
        where = {"file": self.file, "folder": self.logs, "program": None}[self.feed]
        with patch.object(Device, "_start"):
            self.device = Device(
                self.state,
                name=self.name,
                file=where,
                insecure=True,
                coordinator="127.0.0.1:7447",
                **self.options,
            )
        self.agent = self.device._daemon._agent
        self.back_up()

    def back_up(self):
        if self.device:
            save_state(self.state, self.agent.holder.snapshot())

    def stop(self):
        """Its model is on the disk at once, and the rest of its state only now and then."""
        if self.agent.model:
            write_model(self.state / MODEL_FILE, self.agent.model)
        self.device.close()
        self.device = None

    def look(self):
        return self.device._daemon._look() if self.device else []

    # Its logger

    def text(self, rows, header):
        rows = rows[:, [*range(len(self.columns)), -1]].tolist()
        lines = [",".join([*self.columns, "label"])] * header + [
            ",".join(map(repr, r)) for r in rows
        ]
        return "".join(f"{line}\n" for line in lines)

    def write(self, text, mode="a"):
        with self.file.open(mode) as file:
            file.write(text)
        now = next(self.clock)
        os.utime(self.file, ns=(now, now))

    def live_text(self):
        return self.text(self.rows[len(self.rows) - self.in_file :], self.has_header)

    def log(self, count, spelling=str):
        rows = self.truth.draw(count)
        self.rows = np.concatenate([self.rows, rows])
        if self.feed == "program":
            self.add(rows, spelling)
            return
        if self.feed == "folder":
            self.file, self.in_file = self.logs / f"day-{next(self.days):02}.csv", 0
        if is_new := not self.file.exists():
            self.has_header = True
        self.in_file += count
        self.write(self.text(rows, is_new))

    def add(self, rows, spelling=str, labels=None):
        dicts = [dict(zip(map(spelling, self.columns), row, strict=False)) for row in rows.tolist()]
        with patch.object(Device, "_start"):
            self.device.add(dicts, rows[:, -1].tolist() if labels is None else labels)

    def rotate(self, *, copy, packed):
        """After `copytruncate` the logger goes on without a header."""
        shift(self.file, copy=copy, packed=packed)
        self.in_file, self.has_header = 0, False
        for path in [self.file, *self.logs.glob("rows.csv.1*")] if copy or packed else ():
            if path.exists():
                os.utime(path, ns=(now := next(self.clock), now))
