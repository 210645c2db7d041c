"""The whole of `fedmocha simulate`, reading and writing included, on ever larger fleets."""

import json
import os
import time

import numpy as np

from benchmarks.data import MADE_UP_LAM, made_up
from benchmarks.processes import FEDMOCHA, Processes, peak_megabytes
from benchmarks.table import header, row
from fedmocha.device_agent.solver import warm_up


def measure(devices):
    with Processes() as processes:
        folder, peaks = processes.folder, []
        np.savez(
            folder / "rows.npz", **dict(zip(("X", "y", "task"), made_up(devices), strict=True))
        )
        start, cpu_before = time.perf_counter(), os.times()
        words = ("simulate", folder / "rows.npz", "--lam", MADE_UP_LAM, "--out", folder)
        process = processes.start(FEDMOCHA, *words)

        def converged():
            if process.poll() is None:
                peaks.append(peak_megabytes(process))
            return process.returncode == 0

        processes.wait_for(converged, seconds=900)
        seconds, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - sum(cpu_before[2:4])
        rounds = json.loads((folder / "result.json").read_text())["rounds"]
    return rounds, seconds, cpu, 1e6 * cpu / rounds / devices, max(peaks)


def report(fleets=(1_000, 10_000, 100_000)):
    warm_up()
    header(
        "Devices", "Rounds", "Seconds", "CPU seconds", "A device and round, µs", "Peak memory, MB"
    )
    for devices in fleets:
        row(devices, *measure(devices))
