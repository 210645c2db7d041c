"""Reading raw streams and cutting them into windows, beside pandas and NumPy."""

import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks import table
from benchmarks.data import MissingData, shared
from fedmocha.preprocessing.windows import training_windows
from fedmocha.tables.device import read_table

SIZE = 128
DAY = 50 * 86_400  # Rows.
_AGENT = """
import sys, time
from pathlib import Path
from fedmocha.protocol.messages import PROTOCOL_VERSION
from fedmocha.protocol.outline import Welcome
from fedmocha.methods.agents import ordinary_agent
from fedmocha.device_agent.meter import ClockMeter
from fedmocha.tables.pieces import read_lazily
start = time.process_time()
agent = ordinary_agent("phone", read_lazily(Path(sys.argv[1])), 0)
welcome = Welcome(0, 0.0, None, "auto", True, True, window="128")
print(agent.receive(welcome, ClockMeter())[0].rows, time.process_time() - start)
"""


def _pandas_windows(frame):
    """The league's 129 features, of windows within one label."""
    signals, found = frame.drop(columns=["time", "label"]).to_numpy(), []
    labels = pd.factorize(frame.label)[0]
    edges = np.flatnonzero(np.r_[True, np.diff(labels) != 0, True])
    for start, end in pairwise(edges):
        if labels[start] >= 0 and end - start >= SIZE:
            found.append(sliding_window_view(signals[start:end], SIZE, axis=0)[:: SIZE // 2])
    x = np.concatenate(found)
    centred = x - x.mean(axis=2, keepdims=True)
    z = centred / (x.std(axis=2, keepdims=True) + 1e-6)
    power = abs(np.fft.rfft(centred)) ** 2
    bands = np.add.reduceat(power, [1, 2, 3, 4, 6, 8, 12, 16, 24, 32], axis=2)
    parts = [x.mean(2), *np.quantile(x, [0.05, 0.25, 0.5, 0.75, 0.95], axis=2), (z * z * z).mean(2)]
    parts += [np.log(x.std(2)), np.log(np.diff(x).std(2)), np.log(bands).reshape(len(x), -1)]
    return np.hstack([*parts, (z @ z.mT / SIZE)[:, *np.triu_indices(x.shape[1], 1)]])


def _seconds(work, items):
    """The least CPU time of five runs, and the results."""
    times = []
    for _ in range(5):
        start = time.process_time()
        done = list(map(work, items))
        times.append(time.process_time() - start)
    return min(times), done


def write_stream(path, rows):
    random = np.random.default_rng(0)
    with path.open("w") as file:
        for start in range(0, rows, 432_000):
            at = np.arange(start, min(start + 432_000, rows))
            moving = at // 3000 % 2
            signals = random.normal(size=(len(at), 6)) * (1 + moving[:, None])
            frame = pd.DataFrame(signals.round(3), columns=list("abcdef"))
            frame = frame.assign(time=at / 50, label=np.array(["sit", "walk"])[moving])
            frame.to_csv(file, header=not start, index=False)


def report():
    table.header("Rows at 50 Hz", "Windows", "An agent's CPU seconds")
    with tempfile.TemporaryDirectory() as folder:
        for rows in (DAY // 10, DAY):
            write_stream(path := Path(folder, "phone.csv"), rows)
            printed = subprocess.check_output([sys.executable, "-c", _AGENT, path]).split()
            table.row(rows, int(printed[0]), float(printed[1]))
    if not (files := sorted((shared() / "league/phones/train").glob("*.gz"))):
        raise MissingData("needs league/phones in the shared folder")
    table.header("CPU seconds for phones/train", "Reading", "Windowing", "Both", "With imports")
    for name, module, read, cut in (
        (
            "fedmocha",
            "fedmocha.tables.device, chardet, arro3.io",
            read_table,
            lambda rows: training_windows(rows, str(SIZE), "auto"),
        ),
        ("pandas and NumPy", "pandas", pd.read_csv, _pandas_windows),
    ):
        reading, tables = _seconds(read, files)
        cutting, _ = _seconds(cut, tables)
        script = f"import time, {module}; print(time.process_time())"
        importing = min(
            float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3)
        )
        table.row(name, reading, cutting, reading + cutting, reading + cutting + importing)
