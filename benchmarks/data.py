"""The public data sets and solved problems beside the checkout, and a made-up fleet of any size."""

import json
import os
from functools import cache
from pathlib import Path

import numpy as np

from fedmocha.core.job import Job
from fedmocha.tables.fleet import read_fleet

ROOT = Path(__file__).parents[1]
HAR_SITTING = 4
"""Of each made-up device."""
MADE_UP_LAM = 1e-2


class MissingData(Exception):
    pass


def shared():
    folder = Path(os.environ.get("FEDMOCHA_SHARED", ROOT.parent / "shared"))
    if not (folder / "data").is_dir():
        raise MissingData(f"needs the public data sets in {folder / 'data'} (set FEDMOCHA_SHARED)")
    return folder


def problems():
    return json.loads((shared() / "reference" / "problems.json").read_text())


def problem_job(problem, **options):
    positive = str(HAR_SITTING) if problem["data"] == "har" else None
    posed = {"loss": problem["loss"], "regularizer": problem["regularizer"], "scale": "none"}
    return Job(positive=positive, **posed, **problem["parameters"], **options)


@cache
def fleet(name):
    (path,) = (shared() / "data").glob(f"{name}.*")
    return read_fleet(path, label=None, ignore=(), device_column=None)


def arrays(name):
    """X, y and each row's device."""
    with np.load(shared() / "data" / f"{name}.npz") as data:
        return data["X"], data["y"], data["task"]


def made_up(devices, rows=20, features=20):
    """The same three, for noisy classes whose models differ between devices in three directions."""
    random = np.random.default_rng(0)
    models = random.normal(size=(devices, 3)) @ random.normal(size=(3, features))
    models += random.normal(size=features)
    models /= np.linalg.norm(models, axis=1, keepdims=True)
    x = random.normal(size=(devices, rows, features))
    y = np.sign(np.einsum("mnd,md->mn", x, models) + random.normal(0, 0.3, (devices, rows)))
    return x.reshape(-1, features), y.ravel(), np.repeat(np.arange(devices), rows)
