"""One device's problem, solved from nothing to the same objective by fedmocha and by LIBLINEAR.

The problem is ½‖w‖² + C·Σ hinge, with the constant 1 as a last column. Both solvers are timed to
within `TOLERANCE` of the proven optimum, set-up included. LIBLINEAR gets the loosest tolerance
that reaches it, found beforehand and not timed.
"""

import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from benchmarks.data import shared
from benchmarks.table import header, row
from fedmocha.core.arrays import Array
from fedmocha.core.losses import make_loss
from fedmocha.device_agent.meter import ClockMeter
from fedmocha.device_agent.solver import Solver
from fedmocha.preprocessing.rows import Rows

TOLERANCE = 1e-3
# Each data set's positive label, and the ridge of its problem λ‖w‖² + mean hinge.
PROBLEMS = {"har": (4, 5e-4), "vehicle": (1, 5e-5)}
_LIBLINEAR_TOLERANCES = (1, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6)


class Comparison(NamedTuple):
    """Means over the devices of one data set, in seconds of one core."""

    data: str
    devices: int
    fedmocha: float
    liblinear: float

    @property
    def speedup(self) -> float:
        return self.liblinear / self.fedmocha


def _fedmocha(x: Array, y: Array, c: float, theta: float) -> Array:
    solver = Solver(Rows(x))
    solver.pose(make_loss("hinge", 0), y[None], np.full((1, len(y)), c))
    meter = ClockMeter()
    meter.limit(math.inf)
    # From zero the gain is the dual's value, so theta bounds the relative error of the primal.
    progress = solver.improve(
        np.zeros((1, len(y))),
        (0,),
        np.zeros((1, x.shape[1])),
        np.ones(1),
        theta=theta,
        gap_tolerance=np.zeros(1),
        max_passes=math.inf,
        meter=meter,
        seed=0,
    )
    return progress.v[0]


def _liblinear(x: Array, y: Array, c: float, tol: float) -> Array:
    svc = LinearSVC(C=c, loss="hinge", fit_intercept=False, tol=tol, max_iter=10**6, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return svc.fit(x, y).coef_[0]


def _seconds(solve: Callable[[], Array], repeats: int) -> float:
    def once() -> float:
        start = time.process_time()
        solve()
        return time.process_time() - start

    return min(once() for _ in range(repeats))


def _time_device(x: Array, y: Array, ridge: float, repeats: int) -> tuple[float, float]:
    c = 1 / (2 * ridge * len(y))

    def objective(w: Array) -> float:
        return w @ w / 2 + c * np.maximum(1 - y * (x @ w), 0).sum()

    goal = (1 + TOLERANCE) * objective(_fedmocha(x, y, c, 1e-9))
    ours = partial(_fedmocha, x, y, c, TOLERANCE / (1 + TOLERANCE))
    settings = (partial(_liblinear, x, y, c, tol) for tol in _LIBLINEAR_TOLERANCES)
    theirs = next((solve for solve in settings if objective(solve()) <= goal), None)
    if theirs is None or objective(ours()) > goal:
        raise RuntimeError("a solver did not reach the objective")
    return _seconds(ours, repeats), _seconds(theirs, repeats)


def measure(folder: Path, devices: int | None = None, repeats: int = 3) -> list[Comparison]:
    """Compare the solvers on the first `devices` (default: all) of har.npz and vehicle.npz."""
    comparisons = []
    for name, (positive, ridge) in PROBLEMS.items():
        with np.load(folder / f"{name}.npz") as data:
            x = np.column_stack([data["X"], np.ones(len(data["y"]))])
            y, owner = np.where(data["y"] == positive, 1.0, -1.0), data["task"]
        with threadpool_limits(1):
            times = [
                _time_device(x[owner == device], y[owner == device], ridge, repeats)
                for device in np.unique(owner)[:devices]
            ]
        comparisons.append(Comparison(name, len(times), *np.mean(times, axis=0).tolist()))
    return comparisons


def report() -> None:
    comparisons = measure(shared() / "data")
    header("Data", "Devices", "fedmocha, ms a device", "LIBLINEAR, ms", "Times faster")
    for each in comparisons:
        row(each.data, each.devices, each.fedmocha * 1e3, each.liblinear * 1e3, each.speedup)
