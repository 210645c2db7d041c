"""What a fleet of `write_devices` files should end with, and what it has ended with."""

import json

import numpy as np
import pytest

from fedmocha.core.job import Job
from support.objectives import optimum
from support.processes import wait_until

TOL = 1e-4
PROBLEM = ("--loss", "hinge", "--regularizer", "mean", "--scale", "none", "--tol", TOL)
JOB = (*PROBLEM, "--lam", 0.05, "--ridge", 0.01)
# The same problem, in many more rounds.
LONG_JOB = (*JOB, "--max-passes", 0.2)
ENDLESS = (
    "--loss",
    "hinge",
    "--lam",
    1e-6,
    "--method",
    "mocha",
    "--max-passes",
    0.001,
    "--tol",
    1e-15,
)


class Rows:
    """A device's file, read without the code under test."""

    def __init__(self, file):
        cells = np.genfromtxt(file, delimiter=",", names=True)
        features = sorted(set(cells.dtype.names) - {"label"})
        self.numbers = np.column_stack([cells[name] for name in features])
        self.target = 2 * cells["label"] - 1

    def __len__(self):
        return len(self.target)


def result_in(folder):
    """Empty until one is written."""
    path = folder / "result.json"
    return json.loads(path.read_text()) if path.exists() else {}


def models_in(folder):
    """Each device's weights and then its intercept, by name. Empty until they are written."""
    if not (folder / "model.npz").exists():
        return {}
    with np.load(folder / "model.npz") as model:
        weights = np.c_[model["coef"], model["intercept"]]
        return dict(zip(model["devices"].tolist(), weights, strict=True))


def assert_optimal(folder, files, absent=()):
    """The folder holds the best models for exactly these devices, and bounds that are true. The
    `absent` have kept theirs."""
    result, models = result_in(folder), models_in(folder)
    assert result["converged"] and set(models) == {*(file.stem for file in files), *absent}
    fleet, job = {file.stem: Rows(file) for file in files}, Job.from_json(result["job"])
    least = optimum(fleet, job)
    reached = optimum(fleet, job, np.array([models[name] for name in fleet]))
    assert reached == pytest.approx(result["primal"], rel=1e-5)
    assert result["dual"] <= least * (1 + 1e-6)
    assert reached <= least * (1 + 1.1 * TOL)
    return reached / least - 1


def settle(fleet, files, after=0, absent=()):
    """Wait until a round later than `after` has ended training, and check the outcome."""
    names = sorted(file.stem for file in files)

    def written():
        result = result_in(fleet.state)
        enrolled = [d["name"] for d in result.get("devices", ()) if d["standing"] == "enrolled"]
        done = result.get("phase") == "finished" and result["rounds"] > after
        return done and sorted(enrolled) == names and result

    result = wait_until(written, "training to end")
    assert_optimal(fleet.state, files, absent)
    return result


def wait_for_own_model(fleet, name):
    """Until the device's own folder holds the model that the coordinator has for it."""
    wanted = models_in(fleet.state)[name]

    def has_it():
        own = models_in(fleet.folder / name).get(name)
        return own is not None and np.allclose(own, wanted, rtol=1e-5, atol=1e-7)

    wait_until(has_it, f"{name} to have its model")


def assert_refused(done, status, *words):
    """The command ended with that status, and its last line holds all of the words."""
    line = done.stderr.splitlines()[-1]
    assert done.returncode == status and all(word in line for word in words), done.stderr
