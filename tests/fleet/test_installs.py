"""A real fleet from a fresh install, at each end of the versions that pyproject.toml allows."""

import json
import re
import shutil
import signal
import sys
import tomllib
from pathlib import Path
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pandas as pd
import pytest
from arro3.core import Array, Table
from arro3.io import write_parquet
from packaging.requirements import Requirement
from packaging.version import Version

from support import processes
from support.containers import run, unusual_port
from support.outcomes import JOB, settle, wait_for_own_model
from support.processes import Fleet, fedmocha, write_devices

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = ("dashboard", "estimators", "fleet", "studies")
UV = (sys.executable, "-m", "uv")
ESTIMATOR = """
import numpy as np
from fedmocha.estimators import MultiTaskClassifier
import fedmocha.fleet.engine, fedmocha.fleet.compose, fedmocha.studies.plots
x = np.random.default_rng(0).normal(size=(80, 3))
devices = np.arange(80) % 2
model = MultiTaskClassifier(lam=0.1).fit(x, x[:, 0] > 0, devices=devices)
print(model.score(x, x[:, 0] > 0, devices=devices))
"""


def python_for(end, folder):
    """conda-forge's oldest or newest that is allowed; with no micromamba, this machine's."""
    allowed = PROJECT["requires-python"]
    if shutil.which("micromamba"):
        wanted = "python" + (allowed.replace(">=", "=") if end == "lowest" else allowed)
        run("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", wanted)
        return folder / "bin/python"
    found = run(*UV, "python", "list", allowed, "--only-installed", "--output-format=json").stdout
    choose = min if end == "lowest" else max
    return choose(json.loads(found), key=lambda each: Version(each["version"]))["path"]


@pytest.fixture(params=["lowest", "newest"])
def installed(request, tmp_path, monkeypatch):
    """From here on, the commands of `support.processes` are the install's."""
    python = tmp_path / "venv/bin/python"
    run(*UV, "venv", "--python", python_for(request.param, tmp_path / "python"), tmp_path / "venv")
    resolution = "lowest-direct" if request.param == "lowest" else "highest"
    lines = PROJECT["dependencies"] + [
        line for extra in EXTRAS for line in PROJECT["optional-dependencies"][extra]
    ]
    install = (*UV, "pip", "install", "--python", python)
    run(*install, "--resolution", resolution, "--only-binary=:all:", *lines)
    run(*install, "--no-deps", "--reinstall-package=fedmocha", ROOT)
    listed = json.loads(run(*UV, "pip", "list", "--python", python, "--format=json").stdout)
    versions = {each["name"]: Version(each["version"]) for each in listed}
    print(run(python, "--version").stdout, *(f"{name}=={v}" for name, v in versions.items()))
    if request.param == "lowest":
        for need in map(Requirement, lines):
            if need.marker and not need.marker.evaluate():
                continue
            (bound,) = (Version(each.version) for each in need.specifier if each.operator == ">=")
            assert versions[need.name].release[:2] == (*bound.release, 0)[:2], f"{need} is not met"
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(processes, "COMMAND", (python, "-m", "fedmocha.cli"))
    yield python
    shutil.rmtree(tmp_path / "venv")


def test_a_fleet_trains_restarts_and_is_used(installed, tmp_path):
    files = write_devices(tmp_path / "data", 3)
    pd.read_csv(files[1]).to_excel(tmp_path / "d1.xlsx", index=False)
    columns = {
        name: Array.from_numpy(c.to_numpy().copy()) for name, c in pd.read_csv(files[2]).items()
    }
    write_parquet(Table.from_pydict(columns), tmp_path / "d2.parquet")
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator(
            "--devices", 2, *JOB, "--page", f"127.0.0.1:{unusual_port()}"
        )
        agents = [fleet.agent(file) for file in (files[0], tmp_path / "d1.xlsx")]
        rounds = settle(fleet, files[:2])["rounds"]
        for process in (*agents, coordinator):
            process.signal(signal.SIGTERM)
            assert process.wait() == 0
        for process in (coordinator, *agents):
            process.start()
        for agent in agents:
            agent.says("connected to", times=2)
        fleet.agent(tmp_path / "d2.parquet")
        settle(fleet, files, after=rounds)
        wait_for_own_model(fleet, "d0")
        link = re.findall(r"Live page: (\S+)", coordinator.log)[-1]
        assert b"<title>" in build_opener(ProxyHandler({}), HTTPCookieProcessor).open(link).read()
        assert "d2" in fedmocha("status", "--state", fleet.state).stdout
    assert fedmocha("predict", fleet.state, files[0], "--device", "d0").stdout.count("\n") == 41
    assert fedmocha("report", fleet.state).returncode == 0
    assert float(run(installed, "-c", ESTIMATOR).stdout) > 0.9
