"""Devices with a TLS connection each train `covariance`, and the coordinator is killed midway."""

import json
import time
from functools import partial

from benchmarks import transport
from benchmarks.data import MADE_UP_LAM, made_up
from benchmarks.processes import Processes, module, peak_megabytes
from benchmarks.table import header, row
from fedmocha.core.job import Job
from fedmocha.protos.client import Client
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.tables.fleet import from_arrays

_WORKERS = 2
_KILLED_IN_ROUND = 4


def _result(processes):
    path = processes.state / "result.json"
    return json.loads(path.read_text()) if path.exists() else {"phase": "waiting"}


def check(result, devices):
    """The fleet's bounds must overlap those of an undisturbed simulation."""
    calm = simulate(from_arrays(*made_up(devices)), Job(lam=MADE_UP_LAM), World.instant())
    agree = max(result["dual"], calm.dual) <= min(result["primal"], calm.primal)
    if not (result["converged"] and agree) or result["missing"]:
        raise RuntimeError(f"{devices} devices ended at {result['primal']}, not {calm.primal}")


def measure(devices):
    with Processes() as processes:
        serve = partial(processes.coordinator, devices, "--lam", MADE_UP_LAM)
        first, start = serve(), time.perf_counter()
        words = (*module("devices"), "learn", processes.invite(devices), devices)
        for hand in range(_WORKERS):
            processes.start(*words, hand, _WORKERS)
        with Client.from_state(processes.state) as client:
            processes.wait_for(lambda: client.status(0).phase != "waiting", every=0.1)
            joined = time.perf_counter()
            next(each for each in client.rounds(after=0) if each.round >= _KILLED_IN_ROUND - 1)
        processes.kill(first)
        if _result(processes)["phase"] == "finished":
            raise RuntimeError("training ended before the coordinator could be killed")
        killed, second = time.perf_counter(), serve()
        processes.wait_for(lambda: _result(processes)["phase"] == "finished", every=0.2)
        seconds, megabytes, result = (
            time.perf_counter() - killed,
            peak_megabytes(second),
            _result(processes),
        )
    check(result, devices)
    return joined - start, seconds, result["rounds"], f"{result['gap']:.1e}", megabytes


def report(fleets=(500, 2_000, 5_000)):
    header("Devices", "Joining, s", "Kill to convergence, s", "Rounds", "Gap", "Coordinator, MB")
    for devices in fleets:
        row(devices, *measure(devices))
    header("Devices", "Regularizer", "An idle round, ms", "Server CPU a device and round, µs")
    for regularizer in ("mean", "covariance"):
        system = partial(transport.fedmocha, regularizer)
        row(fleets[1], regularizer, *transport.measure(system, fleets[1], 1))
