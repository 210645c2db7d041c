"""Devices visit one coordinator over TLS, at most 500 at a time, and it is killed midway."""

import json
import sys
import time
from functools import partial

from benchmarks.data import MADE_UP_LAM
from benchmarks.processes import Processes, module, peak_megabytes
from benchmarks.real_scale import check
from benchmarks.table import header, row
from fedmocha.protos.client import Client

_PATIENCE = 3_600


def measure(devices):
    with Processes() as processes:
        serve = partial(processes.coordinator, devices, "--lam", MADE_UP_LAM)
        first, start = serve(), time.perf_counter()
        words = (*module("devices"), "visit", processes.invite(devices), devices)
        visitors = processes.start(*words, 0, 1)
        wait_for = partial(processes.wait_for, seconds=_PATIENCE, every=2.0)
        with Client.from_state(processes.state) as client:
            wait_for(lambda: client.status(0).laps >= 2)
        megabytes = peak_megabytes(first)
        processes.kill(first)
        second = serve()
        wait_for(lambda: visitors.poll() == 0)
        seconds, megabytes = time.perf_counter() - start, max(megabytes, peak_megabytes(second))
        result = json.loads((processes.state / "result.json").read_text())
        wakes = len(visitors.stdout.readlines())
    check(result, devices)
    return wakes, seconds, 1e3 * seconds / wakes / devices, f"{result['gap']:.1e}", megabytes


def report(fleets=(2_000, 10_000)):
    header("Devices", "Wakes of each", "Seconds", "A wake, ms", "Gap", "Coordinator, MB")
    for devices in fleets:
        row(devices, *measure(devices))


if __name__ == "__main__":
    report(list(map(int, sys.argv[1:])))
