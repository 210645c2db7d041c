"""Rounds and CPU time of every loss and regularizer, on fleets of very different shapes.

Each loss is run with `mixed`, which tuning uses, and each other regularizer with the hinge.

    python -m benchmarks.breadth [SHAPE ...]
"""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks.table import header, row
from fedmocha.core.job import CLASSIFICATION_LOSSES, REGRESSION_LOSSES, REGULARIZERS, Graph, Job
from fedmocha.data.table import Table
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.tables.fleet import from_arrays

LAM = 1e-3
MOST_ROUNDS, MOST_SECONDS = 500, 10.0


class Shape(NamedTuple):
    rows: Sequence[int]
    """Of each device."""
    columns: int
    classes: int = 2
    filled: int = 0
    """Cells in a row of a sparse fleet."""
    badly_scaled: bool = False
    """Columns range from 1e-3 to 1e6, and are left so."""


SHAPES = {
    "plain": Shape([200] * 20, 30),
    "tall": Shape([30_000] * 3, 40),
    "wide": Shape([60] * 10, 3_000),
    "sparse": Shape([200] * 10, 200_000, filled=30),
    "many classes": Shape([300] * 8, 30, classes=20),
    "badly scaled": Shape([200] * 20, 30, badly_scaled=True),
    "uneven": Shape([int(rows) for rows in np.geomspace(2, 20_000, 16)], 30),
    "one device": Shape([2_000], 100),
}


class Timing(NamedTuple):
    shape: str
    loss: str
    regularizer: str
    rounds: int
    seconds: float
    """Of one core."""
    gap: float | None
    converged: bool


def make_fleet(shape: Shape, regression: bool) -> dict[str, Table]:
    """Noisy linear targets, from models that differ between devices in two directions."""
    random = np.random.default_rng(0)
    owner = np.repeat(np.arange(len(shape.rows)), shape.rows)
    count, outputs = len(owner), 1 if regression or shape.classes == 2 else shape.classes
    x: Any
    if shape.filled:
        # As with words, a few columns are common and most are rare.
        columns = (shape.columns ** random.random(count * shape.filled)).astype(int)
        cells = (np.repeat(np.arange(count), shape.filled), columns)
        x = sparse.csr_array((np.ones(len(columns)), cells), (count, shape.columns))
    else:
        x = random.normal(size=(count, shape.columns)) + random.normal(size=(count, 1))
    blends = np.column_stack(
        [np.full(len(shape.rows), 2), random.normal(size=(len(shape.rows), 2))]
    )
    scores = sum(
        blend[owner, None] * (x @ random.normal(size=(shape.columns, outputs)))
        for blend in blends.T
    )
    scores = (scores - scores.mean(axis=0)) / scores.std() + random.normal(0, 0.3, scores.shape)
    y = scores[:, 0] if regression else scores[:, 0] > 0 if outputs == 1 else scores.argmax(axis=1)
    if shape.badly_scaled:
        x *= np.geomspace(1e-3, 1e6, shape.columns)
    return from_arrays(x, y, owner)


def _time(name: str, fleet: dict[str, Table], loss: str, regularizer: str) -> Timing:
    chain = tuple((i, i + 1, 1.0) for i in range(len(fleet) - 1))
    job = Job(
        loss=loss,
        regularizer=regularizer,
        lam=LAM,
        graph=Graph(tuple(fleet), chain, laplacian=True) if regularizer == "graph" else None,
        scale="none" if SHAPES[name].badly_scaled else None,
        max_rounds=MOST_ROUNDS,
    )
    start = time.process_time()
    with threadpool_limits(1):
        end = simulate(
            fleet, job, World.instant(), lambda _: time.process_time() - start > MOST_SECONDS
        )
    seconds = time.process_time() - start
    return Timing(name, loss, regularizer, end.round, seconds, end.gap, end.converged)


def timings(shapes: Sequence[str]) -> Iterator[Timing]:
    for name in shapes:
        classes, numbers = (make_fleet(SHAPES[name], regression) for regression in (False, True))
        for loss in CLASSIFICATION_LOSSES + REGRESSION_LOSSES:
            yield _time(name, numbers if loss in REGRESSION_LOSSES else classes, loss, "mixed")
        for regularizer in REGULARIZERS[1:]:
            yield _time(name, classes, "hinge", regularizer)


def measure() -> list[Timing]:
    return list(timings(list(SHAPES)))


def report(shapes: Sequence[str] = tuple(SHAPES)) -> None:
    header("Fleet", "Loss", "Regularizer", "Rounds", "CPU, s", "Gap")
    for *cells, gap, converged in timings(shapes):
        row(*cells, f"{gap or 0:.0e}" if converged else f"{gap or np.inf:.0e}, cut short")


if __name__ == "__main__":
    report(sys.argv[1:] or tuple(SHAPES))
