"""How the kernels are compiled once, and what becomes of a cache that cannot be used."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from fedmocha.core.errors import FedmochaError
from fedmocha.device_agent import solver
from fedmocha.device_agent.solver.kernels import jit

SCRIPT = """
import sys
import numpy as np
from fedmocha.preprocessing.rows import Rows
from fedmocha.device_agent.solver import Solver
def notice(event, arguments):
    if event == "subprocess.Popen" and "kernels.jit" in str(arguments[1]):
        print("child")
sys.addaudithook(notice)
print(Solver(Rows(np.ones((1, 3)))).scores(np.ones((1, 3))).item())
"""


def start(script=SCRIPT, **environment):
    command, environment = [sys.executable, "-c", script], os.environ | environment
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


def output(script=SCRIPT, **environment):
    return start(script, **environment).communicate()[0]


def test_a_later_start_compiles_nothing():
    solver.warm_up()
    log = output(NUMBA_DEBUG_CACHE="1")
    assert "loaded" in log and "saved" not in log and "child" not in log
    assert log.endswith("3.0\n")


def test_a_cache_that_cannot_be_written_is_one_clear_error(monkeypatch):
    def full(*_, **__):
        raise OSError("No space left on device")

    solver.warm_up()
    monkeypatch.setattr(numba, "njit", full)
    monkeypatch.setattr(jit, "_entries", [(full, [])])
    with pytest.raises(FedmochaError, match=r"No space left.*NUMBA_CACHE_DIR"):
        jit.warm_up.__wrapped__()


@pytest.mark.slow
def test_processes_that_start_together_leave_compiling_to_one_child(tmp_path):
    processes = [start(NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(3)]
    outputs = sorted(process.communicate()[0] for process in processes)
    assert outputs == ["3.0\n", "3.0\n", "child\n3.0\n"]


@pytest.mark.slow
def test_a_half_written_cache_is_replaced(tmp_path):
    assert output(NUMBA_CACHE_DIR=str(tmp_path)) == "child\n3.0\n"
    next(tmp_path.rglob("*score*.nbi")).write_bytes(b"")
    next(tmp_path.rglob("*total*.nbc")).write_bytes(bytes(100))
    assert output(NUMBA_CACHE_DIR=str(tmp_path)) == "3.0\n"
    assert "saved" not in output(NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1")


@pytest.mark.slow
def test_the_cache_of_another_version_is_never_read(tmp_path):
    copy, cache = tmp_path / "fedmocha" / "device_agent", tmp_path / "cache"
    shutil.copytree(Path(solver.__file__).parents[1], copy)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert output(NUMBA_CACHE_DIR=str(cache), PYTHONPATH=path) == "child\n3.0\n"
    source = copy / "solver" / "kernels" / "access.py"
    source.write_text(source.read_text().replace("at_d = 0.0", "at_d = 1.0"))
    log = output(NUMBA_CACHE_DIR=str(cache), PYTHONPATH=path)
    assert log == "child\n4.0\n"
