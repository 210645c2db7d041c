"""Fleets whose devices are each awake for two minutes a day, beside the same always on."""

import logging
from dataclasses import replace

import numpy as np

from benchmarks.data import fleet, shared
from benchmarks.league import truth
from benchmarks.table import header, row
from fedmocha.core.job import Job
from fedmocha.core.metrics import choices
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import Sleep, World
from fedmocha.studies.accuracy import split
from fedmocha.tables.fleet import read_fleet

DAY, SEEDS, MOST_WAKES = 86_400, 3, 40
CASES = (("stores", {}), ("pockets", {}), ("reviews", {}), ("school", {}))
CASES += (("pockets", {"model": "trees"}),)


def _rows(name, seed):
    if name == "school":
        return split(fleet(name), (0, seed), False)
    return [read_fleet(shared() / "league" / name / part) for part in ("train", "test")]


def _error(model, test):
    """The mean over devices of the mistakes in %, or of the RMSE."""
    errors = []
    for name, table in test.items():
        scores = model.scores(table, name)
        if model.schema.classes:
            errors.append(100 * np.mean(choices(scores) != truth(model.transform, table)))
        else:
            errors.append(np.sqrt(np.mean((scores[0] - table.target.astype(float)) ** 2)))
    return np.mean(errors)


def _measure(name, job):
    train, test = _rows(name, job.seed)
    sleep = Sleep(120, DAY, MOST_WAKES)
    worlds = [World(sleep=replace(sleep, periods=wakes)) for wakes in (5, 10, MOST_WAKES)]
    always_on, *_, whole = runs = [simulate(train, job, world) for world in (World(), *worlds)]
    # Its seconds count from the last device's first wake.
    wakes = np.ceil(1 + whole.seconds / DAY) if whole.converged else np.inf
    on, asleep = (each.traffic.up + each.traffic.down for each in (always_on, whole))
    return *(_error(each.model(), test) for each in runs[:3]), wakes, asleep / on


def report():
    logging.disable(logging.WARNING)
    titles = (
        "Always on",
        "After 5 wakes",
        "After 10",
        "Worst seed, %",
        "Wakes to finish",
        "Bytes, ×",
    )
    header("Fleet", *titles)
    for name, options in CASES:
        found = np.array([_measure(name, Job(seed=seed, **options)) for seed in range(SEEDS)])
        worst = 100 * (found[:, 2] / found[:, 0] - 1).max()
        wakes = ", ".join(f"{each:.0f}" for each in found[:, 3])
        errors = (f"{each:,.0f}" if each > 100 else f"{each:.2f}" for each in found[:, :3].mean(0))
        row(" ".join((name, *options.values())), *errors, f"{worst:+.1f}", wakes, found[:, 4].max())
