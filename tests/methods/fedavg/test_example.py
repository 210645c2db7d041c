"""A new method needs only its folder, its entry in the registry and its payloads in the proto."""

import json

import numpy as np
import pytest

from fedmocha.core.job import Job
from fedmocha.data.table import Table
from fedmocha.storage.model_file import read_model
from support.fedavg import EXAMPLE, add_fedavg, fixed_point, python_in


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    add_fedavg(folder)
    return folder


def test_the_example_is_short():
    files = (EXAMPLE / "example").glob("*.py")
    assert sum(len(each.read_text("utf-8").splitlines()) for each in files) < 150


@pytest.mark.parametrize("command", ["simulate", pytest.param("run", marks=pytest.mark.slow)])
def test_it_reaches_the_fixed_point(copy, tmp_path, command):
    random, tables = np.random.default_rng(0), []
    (tmp_path / "data").mkdir()
    for device in range(3):
        x = random.normal(size=(30, 2)) * (1 + device / 4)
        y = x @ [1.0, device] + 3 + random.normal(size=30)
        tables.append(Table(x, None, y))
        file = tmp_path / f"data/d{device}.csv"
        np.savetxt(file, np.c_[x, y], delimiter=",", header="a,b,label", comments="")
    options = ("--method", "fedavg", "--lam", 0.1, "--scale", "none", "--tol", 1e-5)
    words = (command, tmp_path / "data", *options, "--step-size", 0.5, "--out", tmp_path / "out")

    assert python_in(copy, "-m", "fedmocha.cli", *words).startswith("Finished after")

    assert json.loads((tmp_path / "out/result.json").read_text())["job"]["method"] == "fedavg"
    model, wanted = (
        read_model(tmp_path / "out/model.npz"),
        fixed_point(tables, Job(lam=0.1, step_size=0.5)),
    )
    for name in ("d0", "d1", "d2"):
        assert model.weights_of(name)[0] == pytest.approx(wanted, abs=1e-3)


def test_it_survives_the_fault_simulation(copy):
    assert python_in(copy, "-m", "support.fedavg", 0, 9) == "10 seeds passed\n"
