"""Which library is loaded, and what it refuses."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedmocha import kernels
from fedmocha.kernels import compiled
from support.containers import run
from support.processes import fedmocha, write_devices

ROOT = Path(__file__).parents[2]
WHICH = "from fedmocha.kernels import compiled; print(compiled.__file__)"


def test_a_library_of_an_earlier_source_is_never_run(tmp_path):
    copy = shutil.copytree(Path(kernels.__file__).parent, tmp_path / "fedmocha/kernels")
    command, environment = [sys.executable, "-c", WHICH], os.environ | {"PYTHONPATH": str(tmp_path)}
    assert run(*command, env=environment).stdout.startswith(str(copy))
    with (copy / "source/terms.py").open("a") as source:
        source.write("# Edited.\n")
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "run `make kernels`" in done.stderr.splitlines()[-1]

    (file,) = write_devices(tmp_path / "data", 1)
    nowhere = ("--insecure", "--coordinator=127.0.0.1:1", "--give-up-after=1")
    agent = fedmocha("agent", file, "--state", tmp_path / "state", *nowhere, env=environment)
    assert agent.returncode == 1 and "run `make kernels`" in agent.stderr


@pytest.fixture
def without_avx2():
    if platform.machine() != "x86_64" or "avx2" not in Path(compiled.__file__).name:
        pytest.skip("every other test has run the portable library")
    found = np.show_config(mode="dicts")["SIMD Extensions"]["found"]
    return os.environ | {"NPY_DISABLE_CPU_FEATURES": " ".join(found)}


def test_a_processor_without_avx2_gets_the_portable_library(without_avx2):
    assert "portable-" in run(sys.executable, "-c", WHICH, env=without_avx2).stdout


@pytest.mark.slow
def test_the_portable_library_passes_the_tests_of_the_solver_and_the_trees(without_avx2):
    tests = "tests/device_agent/solver", "tests/methods/trees/test_boosting.py"
    run(sys.executable, "-m", "pytest", "-q", *tests, cwd=ROOT, env=without_avx2)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="asks Linux about the processor")
def test_avx2_is_used_where_the_processor_has_it():
    has_it = {"avx2", "fma"} <= set(Path("/proc/cpuinfo").read_text().split())
    assert Path(compiled.__file__).name.startswith("avx2" if has_it else "portable")


@pytest.mark.parametrize(
    "models",
    [np.ones((2, 3), int), np.ones((2, 3), "f4"), np.ones((2, 3), ">f8"), np.ones((3, 2)).T],
    ids=["whole numbers", "singles", "big-endian", "by column"],
)
def test_an_array_of_another_type_or_order_is_refused(models):
    with pytest.raises((TypeError, ValueError), match=r"cannot take|contiguous"):
        compiled.score(np.ones((4, 3)), models, np.empty((2, 4)))


def test_an_array_that_is_read_only_is_not_written():
    scores = np.frombuffer(bytes(64)).reshape(2, 4)
    with pytest.raises(ValueError, match="read-only"):
        compiled.score(np.ones((4, 3)), np.ones((2, 3)), scores)
