"""The whole of `fedmocha simulate`, reading and writing included, on ever larger fleets."""

import tempfile
from pathlib import Path

import numpy as np
from distributed import LocalCluster

from benchmarks.data import MADE_UP_LAM, made_up
from benchmarks.release import RELEASE, command
from benchmarks.table import header, row


def report(fleets=(1_000, 10_000, 100_000)):
    command("simulate", "demo", "--lam=1")
    header("Devices", "By", "Rounds", "Seconds", "CPU seconds", "Peak memory, MB")
    place = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": None}
    for devices in fleets:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.npz")
            np.savez(path, **dict(zip(("X", "y", "task"), made_up(devices), strict=True)))

            def measure(name, *more, path=path, devices=devices, **options):
                *spent, result = command("simulate", path, "--lam", MADE_UP_LAM, *more, **options)
                row(devices, name, result["rounds"], *spent)

            measure("fedmocha")
            measure(RELEASE, release=True)
            with LocalCluster(n_workers=2, threads_per_worker=1, **place) as cluster:
                measure("two Dask workers, not counted", "--dask", cluster.scheduler_address)
