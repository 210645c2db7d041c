"""Seconds for every kind of model, with default settings, through each way of calling it."""

import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.release import command
from benchmarks.table import header, row
from fedmocha.estimators import MultiTaskClassifier
from fedmocha.tables.fleet import from_arrays
from fedmocha.tables.writers import write_fleet

SIZES = {"small": (6, 100, 8, 2), "large": (24, 1_500, 40, 4)}
"""Devices, the rows of each, columns and classes."""
KINDS = {
    "linear": {},
    "rbf": {"kernel": "rbf"},
    "trees": {"model": "trees"},
    "auto": {"model": "auto"},
    "private": {"epsilon": 2.0},
}
_MOST_SECONDS = 60


def made_up_classes(devices, rows, columns, classes):
    """Classes follow a product of two columns as well as a plane that differs by device."""
    random, owner = np.random.default_rng(7), np.arange(devices).repeat(rows)
    x = random.uniform(-1, 1, (len(owner), columns))
    planes = random.normal(size=(columns, classes)) + random.normal(size=(devices, columns, 1)) / 3
    scores = np.einsum("nd,ndc->nc", x, planes[owner]) + random.gumbel(size=(len(x), classes))
    scores[:, 0] += 4 * x[:, 0] * x[:, 1]
    return x.round(4), scores.argmax(axis=1), owner


def report(sizes=tuple(SIZES), kinds=tuple(KINDS)):
    header("Fleet", "Model", "Rounds", "`simulate`, s", "`run`, over gRPC, s", "`fit`, s")
    MultiTaskClassifier(lam=1.0).fit(*made_up_classes(*SIZES["small"]))
    for size in sizes:
        x, y, owner = made_up_classes(*SIZES[size])
        with tempfile.TemporaryDirectory() as folder:
            write_fleet(Path(folder, "rows"), from_arrays(x, y, owner))
            declared = Path(folder, "columns.toml")
            declared.write_text(
                f'["*"]\nrange = [-1, 1]\n[label]\nvalues = {np.unique(y).tolist()}'
            )
            for kind in kinds:
                options = KINDS[kind] | ({"columns": declared} if kind == "private" else {})
                words = [Path(folder, "rows"), *(f"--{k}={v}" for k, v in options.items())]
                simulated = command("simulate", *words, most_seconds=_MOST_SECONDS)
                if simulated.result is None:
                    row(size, kind, "", f"over {_MOST_SECONDS}", "", "")
                    continue
                live, start = command("run", *words), time.perf_counter()
                rounds = MultiTaskClassifier(**options).fit(x, y, owner).n_iter_
                row(
                    size, kind, rounds, simulated.seconds, live.seconds, time.perf_counter() - start
                )
