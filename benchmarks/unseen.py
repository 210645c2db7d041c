"""Recall of an activity that six people of `pockets` never labelled, on their test rows."""

import numpy as np

from benchmarks.data import shared
from benchmarks.table import header, row
from fedmocha.core.job import Job
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.tables.fleet import read_fleet

PEOPLE = 6


def _rows(table, label, wanted):
    return table.take(np.flatnonzero((np.asarray(table.target) == label) == wanted))


def _recall(model, tables, label, own):
    found = (model.labels(model.scores(t, name if own else None)) for name, t in tables.items())
    return 100 * np.mean(np.concatenate(list(found)) == label)


def report():
    train, test = (read_fleet(shared() / "league" / "pockets" / each) for each in ("train", "test"))
    header("Activity", "Own models, %", "The fleet's mean model, %")
    for label in np.unique(np.concatenate([np.asarray(t.target) for t in test.values()])):
        has = (n for n, t in test.items() if 0 < len(_rows(t, label, True)) < len(t))
        asked = {name: _rows(test[name], label, True) for name in list(has)[:PEOPLE]}
        kept = train | {name: _rows(train[name], label, False) for name in asked}
        model = simulate(kept, Job(), World.instant()).model()
        row(label, *(_recall(model, asked, label, own) for own in (True, False)))
