"""The whole of `fedmocha simulate`, reading and writing included, on ever larger fleets."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from distributed import LocalCluster

from benchmarks.data import MADE_UP_LAM, made_up
from benchmarks.release import command
from benchmarks.table import header, row

_RELEASE = "0.2.0"
_CLUSTER = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": None}


@contextmanager
def _fleet(devices, **shape):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.npz")
        np.savez(path, **dict(zip(("X", "y", "task"), made_up(devices, **shape), strict=True)))
        yield path


def _measure(fleet, by, path, *words, release=None):
    *spent, result = command("simulate", path, "--lam", MADE_UP_LAM, *words, release=release)
    row(fleet, by, result["rounds"], *spent)


def report(fleets=(1_000, 10_000, 100_000)):
    command("simulate", "demo", "--lam=1")
    header("Devices", "By", "Rounds", "Seconds", "CPU seconds", "Peak memory, MB")
    with _fleet(40_000, rows=30, features=12) as path:
        for loss, words in (("logistic", ()), ("hinge", ("--loss", "hinge"))):
            name = f"40,000 of 30 x 12, {loss}"
            _measure(name, "fedmocha", path, *words)
            _measure(name, _RELEASE, path, *words, release=_RELEASE)
    for devices in fleets:
        with _fleet(devices) as path:
            _measure(devices, "fedmocha", path)
            _measure(devices, _RELEASE, path, release=_RELEASE)
            with LocalCluster(n_workers=2, threads_per_worker=1, **_CLUSTER) as cluster:
                address = cluster.scheduler_address
                _measure(devices, "two Dask workers, not counted", path, "--dask", address)
