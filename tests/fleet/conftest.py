"""Set-up for the tests marked `containers`. docs/containers.md lists their variables."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from docker.utils.build import exclude_paths

from fedmocha.fleet import plan
from fedmocha.fleet.engine import build_image, connect
from support.containers import own_fleet, run

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def engine():
    with connect() as client:
        yield client


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A copy of what a build sees, with wheels in it if FEDMOCHA_WHEELS names a folder for them."""
    copy = tmp_path_factory.mktemp("checkout")
    ignored = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    for name in {*exclude_paths(str(ROOT), ignored), ".dockerignore", "docker-compose.yml"}:
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    if wheels := os.environ.get("FEDMOCHA_WHEELS"):
        needs = run(sys.executable, ROOT / "deploy/requirements.py").stdout.splitlines()
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--wheel-dir", wheels, *needs)
        shutil.copytree(wheels, copy / "wheels", dirs_exist_ok=True)
    return copy


@pytest.fixture(scope="session")
def image(engine, checkout):
    build_image(engine, checkout)
    return plan.IMAGE


@pytest.fixture
def fleet(engine):
    with own_fleet() as command:
        yield command
