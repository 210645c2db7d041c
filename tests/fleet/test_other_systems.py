"""An agent on ARM Linux and one on Windows, each from its wheel, in a fleet with a native one."""

import json
import os

import numpy as np
import pytest

from fedmocha.api import load_model
from support.containers import run
from support.foreign import Arm, Windows
from support.processes import Fleet, fedmocha, write_devices

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ITS_OWN = "import sys, platform; print(sys.platform, platform.machine())"


@pytest.fixture(scope="module")
def systems(pytestconfig):
    arm = Arm(pytestconfig.cache.mkdir("arm"))
    windows = Windows(pytestconfig.cache.mkdir("windows"))
    yield arm, windows
    windows.close()


def test_they_are_other_systems(systems):
    said = [run(*each.python, "-c", ITS_OWN, env=os.environ | each.environment) for each in systems]
    assert [each.stdout.split() for each in said] == [["linux", "aarch64"], ["win32", "AMD64"]]


def train(tmp_path, systems, *job):
    """The files, each agent's own model, and the result."""
    files = write_devices(tmp_path / "data", 3, rows=300, features=70)
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 3, "--exit-when-done", *job)
        agents = [fleet.agent(files[2])]
        for file, system in zip(files, systems, strict=False):
            command = (*system.python, "-m", "fedmocha.cli")
            agents.append(fleet.agent(file, command=command, env=system.environment))
        assert [each.wait() for each in (coordinator, *agents)] == [0] * 4
    result = json.loads((fleet.state / "result.json").read_text())
    return files, [load_model(tmp_path / file.stem) for file in files], result


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_linear_models_reach_the_objective_that_one_machine_does(systems, tmp_path, loss):
    job = ("--loss", loss, "--regularizer", "mean", "--lam", 0.1, "--tol", 1e-6)
    _, _, result = train(tmp_path, systems, *job)
    assert fedmocha("simulate", tmp_path / "data", *job, "--out", tmp_path / "out").returncode == 0
    expected = json.loads((tmp_path / "out/result.json").read_text())
    assert result["primal"] == pytest.approx(expected["primal"], rel=1e-5)


def test_trees_fit_each_devices_rows(systems, tmp_path):
    files, models, _ = train(tmp_path, systems, "--model", "trees")
    fleets = load_model(tmp_path / "coordinator")
    for file, model in zip(files, models, strict=True):
        rows = np.loadtxt(file, delimiter=",", skiprows=1)
        predicted = model.predict(rows[:, :-1])
        assert np.mean(predicted.astype(float) == rows[:, -1]) > 0.75
        np.testing.assert_array_equal(predicted, fleets.predict(rows[:, :-1], device=file.stem))
