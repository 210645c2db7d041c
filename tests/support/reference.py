"""The solved problems that lie beside the public data sets, and their objectives from a model."""

import json
from functools import cache

import numpy as np

from fedmocha.core.job import Job
from fedmocha.tables.fleet import read_fleet

DATA = ("har", "school", "small", "vehicle")
PROBLEMS = [f"{data}-{regularizer}" for data in DATA for regularizer in ("covariance", "mean")]
CLUSTERED = ["har-clustered", "small-clustered"]


def path_of(shared, data):
    return shared / "data" / (f"{data}.mat" if data == "small" else f"{data}.npz")


@cache
def fleet_named(shared, data):
    return read_fleet(path_of(shared, data), label=None, ignore=(), device_column=None)


def problem(shared, name, **options):
    """Its fleet, its job and its optimum."""
    entry = json.loads((shared / "reference/problems.json").read_text())[name]
    job = Job(
        loss=entry["loss"],
        regularizer=entry["regularizer"],
        positive="4" if entry["data"] == "har" else None,
        scale="none",
        **entry["parameters"],
        **options,
    )
    return fleet_named(shared, entry["data"]), job, entry["optimum"]


def objective_of(model, fleet, job):
    """From the arrays of a `model.npz`, with NumPy alone."""
    loss = 0.0
    for name, coef, intercept in zip(
        model["devices"], model["coef"], model["intercept"], strict=True
    ):
        table = fleet[name]
        scores, y = table.numbers @ coef + intercept, table.target
        if job.positive:
            y = np.where(y == float(job.positive), 1, -1)
        hinge = job.loss == "hinge"
        loss += (np.maximum(1 - y * scores, 0) if hinge else (scores - y) ** 2 / 2).mean()
    w = np.column_stack([model["coef"], model["intercept"]])
    tie = (
        np.linalg.norm(w, "nuc") ** 2
        if job.regularizer == "covariance"
        else len(w) * w.var(0).sum()
    )
    return loss + job.lam * tie + job.ridge * (w**2).sum()
