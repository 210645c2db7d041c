"""The agent must install and run on a Raspberry Pi, a Mac and Windows."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.containers import run
from support.processes import Fleet, write_devices

ROOT = Path(__file__).parents[2]
UNWANTED = {"aiohttp", "docker", "matplotlib", "pandas", "plotly", "sklearn"}

# Windows's event loop has these methods, so a type check accepts them, but they only raise.
UNIX_LOOP_METHODS = ("add_signal_handler", "add_reader", "add_writer", "create_unix_")

LIST_MODULES_AT_EXIT = """
import atexit, json, sys
from pathlib import Path
from fedmocha.cli.main import main

def write():
    files = {name: getattr(each, "__file__", None) for name, each in sys.modules.items()}
    Path(sys.argv[1]).write_text(json.dumps(files))

atexit.register(write)
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture(scope="module")
def agent_modules(tmp_path_factory):
    """The file of each module that a real agent imports, from enrolment to its last model."""
    folder = tmp_path_factory.mktemp("portability")
    mine, other = write_devices(folder / "data", 2, rows=200, features=100)
    listing = folder / "modules.json"
    with Fleet(folder) as fleet:
        fleet.coordinator("--devices", 2, "--lam", 0.1, "--exit-when-done")
        fleet.agent(other)
        words = ["agent", mine, "--state", folder / "mine", "--join", fleet.invite().format()]
        script = [sys.executable, "-c", LIST_MODULES_AT_EXIT, listing]
        subprocess.run([*script, *words], check=True, timeout=240)
    assert (folder / "mine/model.npz").exists()
    return json.loads(listing.read_text())


@pytest.fixture
def agent_files(agent_modules):
    ours = (file for name, file in agent_modules.items() if name.startswith("fedmocha."))
    return [Path(file) for file in ours if file and "_pb2" not in file]


def test_the_agent_imports_no_plotting_docker_or_learning_package(agent_modules):
    assert "fedmocha.device_agent.solver" in agent_modules
    assert not UNWANTED & agent_modules.keys()


def test_the_agent_loads_nothing_large_that_its_job_does_not_need(agent_modules):
    others = {"scipy", "arro3", "cryptography", "rich", "chardet", "cython", "Cython"}
    others |= {"fedmocha.methods.private.holder", "fedmocha.methods.trees.booster"}
    assert not others & agent_modules.keys()


def test_the_agent_uses_nothing_that_windows_lacks(agent_files, tmp_path):
    """The standard library's stubs say what each system has, and mypy follows platform tests."""
    options = ["--platform=win32", "--follow-imports=skip", "--no-site-packages"]
    options += ["--ignore-missing-imports", f"--cache-dir={ROOT / '.mypy_cache/win32'}"]
    planted = tmp_path / "planted.py"
    planted.write_text("import os\nos.nice(1)\n")
    command = [sys.executable, "-m", "mypy", *options, planted, *agent_files]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    lacking = [line for line in report.splitlines() if "Module " in line and "attr-defined" in line]
    assert [("planted.py" in line, '"nice"' in line) for line in lacking] == [(True, True)], report
    for file in agent_files:
        source = file.read_text()
        assert not [method for method in UNIX_LOOP_METHODS if f".{method}" in source], file


@pytest.mark.slow
@pytest.mark.parametrize("python", ["3.11", "3.15"])
@pytest.mark.parametrize(
    "platform",
    [
        "x86_64-manylinux_2_28",
        "aarch64-manylinux_2_28",
        "aarch64-apple-darwin",
        "x86_64-apple-darwin",
        "x86_64-pc-windows-msvc",
        "x86_64-unknown-linux-musl",
        "aarch64-unknown-linux-musl",
    ],
)
def test_the_agents_wheels_resolve(platform, python):
    """Asks the package index. These are the systems that docs/devices.md promises."""
    target = ["--python-platform", platform, "--python-version", python, "--only-binary", ":all:"]
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "-", "-q", *target]
    for_the_build = run(sys.executable, ROOT / "deploy/requirements.py", "build").stdout
    done = run(*command, "--no-annotate", cwd=ROOT, input=for_the_build)
    packages = {line.partition("==")[0] for line in done.stdout.splitlines()}
    assert {"scipy", "grpcio", "cryptography", "ziglang"} <= packages
    assert not packages & {*UNWANTED, "scikit-learn", "pyyaml"}
