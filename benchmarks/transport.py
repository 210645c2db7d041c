"""A round in which the devices do no work: 562 float32 weights there and back.

Each system has one server process, and a connection a device. Its devices are packed into one
process and into two, and the quicker counts.
"""

import os
import time
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import psutil

from benchmarks import flower
from benchmarks.processes import Processes, free_port, module
from benchmarks.table import header, row

_WARM_ROUNDS = 5
_LEAST_ROUNDS, _LEAST_SECONDS = 10, 4.0  # Long enough for two checkpoints.


class Cost(NamedTuple):
    round_ms: float
    server_us: float
    """Of CPU, for one device and round."""


def fedmocha(regularizer, processes, devices, hands):
    server = processes.coordinator(devices, "--regularizer", regularizer, "--lam", 1)
    words = (*module("devices"), "idle", processes.invite(devices), devices)
    return server, [processes.start(*words, hand, hands) for hand in range(hands)]


def flower_with(threads, policy, processes, devices, hands):
    with _passing_on(policy):
        server, port = flower.server(processes, devices, 10**9, threads)
        words = ("flower_client", "idle", port, devices // hands)
        return server, [flower.start(processes, *words) for _ in range(hands)]


@contextmanager
def _passing_on(policy):
    """The processes that are started meanwhile inherit this scheduling policy."""
    os.sched_setscheduler(0, policy, os.sched_param(0))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def echo(processes, devices, hands):
    words, port = module("peer.echo"), free_port()
    server = processes.start(*words, "serve", port, devices)
    return server, [processes.start(*words, "answer", port, devices // hands) for _ in range(hands)]


def measure(system, devices, hands):
    with Processes() as processes:
        server, workers = system(processes, devices, hands)

        def rounds():
            for worker in workers:
                print(file=worker.stdin, flush=True)
            return sum(int(worker.stdout.readline() or 0) for worker in workers) / devices

        def reading():
            return rounds(), time.perf_counter(), sum(psutil.Process(server.pid).cpu_times()[:2])

        processes.wait_for(lambda: rounds() >= _WARM_ROUNDS, every=0.2)
        before = reading()
        time.sleep(_LEAST_SECONDS)
        processes.wait_for(lambda: rounds() >= before[0] + _LEAST_ROUNDS, every=0.2)
        count, seconds, cpu = (b - a for a, b in zip(before, reading(), strict=True))
    return Cost(1e3 * seconds / count, 1e6 * cpu / count / devices)


def best(systems, devices):
    return min(measure(system, devices, hands) for system in systems for hands in (1, 2))


def report(fleets=(30, 200)):
    header("Devices", "System", "A round, ms", "Server CPU a device and round, µs")
    for devices in fleets:
        for name, systems in {
            "fedmocha, `mean`": [partial(fedmocha, "mean")],
            "fedmocha, `covariance`": [partial(fedmocha, "covariance")],
            "Flower": [partial(flower_with, each, os.SCHED_OTHER) for each in (6, devices)],
            "Flower, under the batch policy that fedmocha sets": [
                partial(flower_with, each, os.SCHED_BATCH) for each in (6, devices)
            ],
            "Bare gRPC echo": [echo],
        }.items():
            row(devices, name, *best(systems, devices))
