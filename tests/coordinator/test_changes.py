"""A service whose fleet changes: joins, new rows, odd rows, and devices that leave."""

import os
import time

import numpy as np
import psutil
import pytest

from fedmocha.core.job import Job
from fedmocha.protos.invite import OPERATOR_FILE
from fedmocha.simulation.fleet import simulate
from fedmocha.tables.device import read_table
from support.outcomes import (
    JOB,
    LONG_JOB,
    assert_optimal,
    models_in,
    result_in,
    settle,
    wait_for_own_model,
)
from support.processes import Fleet, fedmocha, wait_until, write_devices
from support.wires import Forwarder


def rewrite(file, change, header=None):
    header = header or file.read_text().splitlines()[0]
    cells = change(np.loadtxt(file, delimiter=",", skiprows=1))
    np.savetxt(file, cells, "%.6g", ",", header=header, comments="")


def stamps(*folders):
    return {path: path.stat().st_mtime_ns for folder in folders for path in folder.iterdir()}


def numbers_in(folder):
    """Every number of every archive there, in single precision, which is how they travel."""
    arrays = []
    for path in folder.glob("*.npz"):
        with np.load(path) as archive:
            arrays += [array.ravel() for array in archive.values() if array.dtype.kind == "f"]
    return set(np.concatenate(arrays).astype(np.float32).tolist())


def test_the_service_idles_and_resumes_for_a_join_new_rows_and_a_leave_out(tmp_path):
    files = write_devices(tmp_path / "data", 3)
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 2, *JOB)
        agents = [fleet.agent(file) for file in files[:2]]
        result = settle(fleet, files[:2])
        wait_for_own_model(fleet, "d0")
        os.utime(files[0])
        before = stamps(fleet.state)
        time.sleep(3)
        assert fleet.status()["round"] == result["rounds"] and stamps(fleet.state) == before

        rewrite(files[2], lambda cells: cells[:, ::-1], header="label,f3,f2,f1,f0")
        fleet.agent(files[2])
        result = settle(fleet, files, after=result["rounds"])

        original = np.loadtxt(files[0], delimiter=",", skiprows=1)
        for change in (lambda cells: cells[:25], lambda cells: cells * [-1, 1, 1, 1, 1]):
            rewrite(files[0], change)
            result = settle(fleet, files, after=result["rounds"])
        rewrite(files[0], lambda _: original)
        result = settle(fleet, files, after=result["rounds"])
        wait_for_own_model(fleet, "d0")

        with np.load(fleet.state / "state.npz") as state:
            own = [state[f"fit.0.{name}"][1] for name in ("v", "u", "best", "step.s", "step.z")]
        own = set(np.concatenate(own).astype(np.float32).tolist()) - {0.0}
        assert len(own) >= 15 and own <= numbers_in(fleet.state)
        assert fedmocha("leave-out", "d1", "--state", fleet.state).returncode == 0
        coordinator.kill()
        assert not own & numbers_in(fleet.state)
        coordinator.start()
        settle(fleet, files[::2], after=result["rounds"])
        assert all(agent.running for agent in agents)


def test_a_newcomer_has_a_model_without_having_replied(tmp_path):
    files = write_devices(tmp_path / "data", 2)
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 1, *LONG_JOB)
        fleet.agent(files[0])
        fleet.wait_for(lambda status: status["phase"] == "finished")
        # Held back, it can get no other model than the fleet's.
        fleet.agent(files[1], "--min-rows", 1000)
        model = wait_until(lambda: models_in(tmp_path / "d1"))["d1"]
        assert not fleet.status()["devices"]["d1"]["last_round"]
    cells = np.loadtxt(files[1], delimiter=",", skiprows=1)
    assert np.mean((cells[:, :-1] @ model[:-1] + model[-1] > 0) == cells[:, -1]) > 0.7


def test_a_device_that_never_returns_is_named_then_forgotten_and_may_come_back(tmp_path):
    files = write_devices(tmp_path / "data", 2)
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 2, *LONG_JOB)
        with Forwarder(fleet, delay=0.2) as link:
            fleet.agent(files[0])
            lost = fleet.agent(files[1], *link.words)
            wait_until(lambda: "d1" in models_in(fleet.state), "d1 to have a stored model")
            lost.kill()
            wait_until(lambda: result_in(fleet.state).get("missing") == ["d1"])
            wait_until(lambda: models_in(tmp_path / "d0"), "d0 to get a model meanwhile")
            assert not result_in(fleet.state)["converged"]

            coordinator.kill()
            fleet.coordinator("--devices", 2, *LONG_JOB, "--forget-after", 2)
            result = settle(fleet, files[:1], absent=["d1"])
            assert result["missing"] == ["d1"]
            assert fleet.status()["devices"]["d1"]["state"] == "forgotten"

            link.delay = 0
            lost.start()
            assert settle(fleet, files, after=result["rounds"])["missing"] == []


@pytest.mark.slow
def test_run_certifies_the_rest_and_exits_3_when_a_worker_dies(tmp_path):
    files = write_devices(tmp_path / "data", 2, rows=4000)
    with Fleet(tmp_path) as fleet:
        slowly = (*JOB, "--method", "mocha", "--max-passes", 0.002, "--max-rounds", 10**6)
        words = ("--out", fleet.state, "--processes", 2, "--forget-after", 2, *slowly)
        run = fleet.start("run", tmp_path / "data", *words)
        wait_until((fleet.state / OPERATOR_FILE).exists)
        fleet.wait_for(lambda status: status["round"] > 2)
        children = psutil.Process(run.pid).children()
        next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
        assert run.wait() == 3
    (missing,) = result_in(fleet.state)["missing"]
    assert_optimal(fleet.state, [file for file in files if file.stem != missing], [missing])


def test_odd_rows_train_to_the_optimum(tmp_path):
    files = write_devices(tmp_path / "data", 5)
    rewrite(files[0], lambda cells: cells[cells[:, -1] == 1])
    rewrite(files[1], lambda cells: cells * [0, 1, 1, 1, 1] + [7, 0, 0, 0, 0])
    rewrite(files[2], lambda cells: cells[[0, 1] * 20])
    rewrite(files[3], lambda cells: cells * [0, 0, 0, 0, 1])
    assert fedmocha("simulate", tmp_path / "data", "--out", tmp_path, *JOB).returncode == 0
    assert_optimal(tmp_path, files)

    tables = {file.stem: read_table(file, label=None, ignore=()) for file in files}
    tuned = simulate(tables, Job())
    assert tuned.converged and np.isfinite(tuned.model().weights).all()
