"""`simulate --dask`, on a cluster of real processes."""

import json
import os
import signal
import time

import numpy as np
import pytest
from distributed import Client, LocalCluster

from fedmocha.cli.main import main
from fedmocha.core.job import Job
from fedmocha.simulation import cluster
from fedmocha.simulation.fleet import simulate, simulate_devices
from fedmocha.simulation.world import World
from fedmocha.tables.fleet import FleetSource, read_fleet

WORDS = ("the door sticks", "a fine quiet room", "cold and rather damp", "would come back again")


@pytest.fixture(scope="module")
def client():
    place = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    with LocalCluster(n_workers=2, threads_per_worker=1, **place) as made, Client(made) as client:
        yield client


@pytest.fixture
def folder(tmp_path):
    random, folder = np.random.default_rng(0), tmp_path / "fleet"
    folder.mkdir()
    for device in range(9):
        x = random.normal(size=(40, 3))
        y = x @ (1 + random.normal(size=3) / 2) + random.normal(size=40) > 0
        rows = (f"{a:.3f},{b:.3f},{c:.3f},{label}" for (a, b, c), label in zip(x, y, strict=True))
        (folder / f"d{device}.csv").write_text("\n".join(["a,b,c,label", *rows]))
    return folder


def test_each_worker_keeps_its_own_devices_and_one_may_die(client, folder):
    job, shares = Job(lam=0.01, tol=1e-5), []

    def held():  # Nested, so that it is sent to the workers whole.
        return sorted(name for agents, _ in cluster._agents.values() for name in agents.names)

    def watch(coordinator):
        if coordinator.round == 2:
            shares.extend(client.run(held).values())
            os.kill(next(iter(client.run(os.getpid).values())), signal.SIGKILL)

    with cluster.on_cluster(client, FleetSource(folder), job) as devices:
        ended = simulate_devices(devices, job, World(), watch)
    assert sorted(shares) == [["d0", "d2", "d4", "d6", "d8"], ["d1", "d3", "d5", "d7"]]
    assert ended.converged and not ended.result()["missing"]
    assert ended.primal == pytest.approx(simulate(read_fleet(folder), job).primal, rel=2e-5)
    client.wait_for_workers(2)
    assert not any(client.run(held).values())


@pytest.mark.parametrize("options", [["--test-fraction", "0.25"], ["--model", "trees"]])
def test_the_command_gives_what_one_process_gives(client, folder, tmp_path, options):
    def result(*more):
        assert main(["simulate", str(folder), "--out", str(tmp_path / "out"), *options, *more]) == 0
        return json.loads((tmp_path / "out" / "result.json").read_text())

    here, there = result(), result("--dask", client.scheduler.address)
    assert there["job"] == here["job"]
    assert there["train_log_loss"] == pytest.approx(here["train_log_loss"], rel=0.01)


def test_columns_are_judged_over_the_whole_fleet(client, tmp_path, capsys):
    rows = [f"d{i % 4},{WORDS[i % 3]} on day {i},{i % 3 == 0}" for i in range(28)]
    (path := tmp_path / "all.csv").write_text("\n".join(["site,remark,label", *rows]))
    words = ["simulate", str(path), "--device-column", "site", "--lam", "0.1"]
    words += ["--out", str(tmp_path / "out"), "--dask", client.scheduler.address]
    assert main(words) == 0
    assert "text 'remark'" in (tmp_path / "out" / "result.json").read_text()
    assert main([*words, "--ignore", "remarks"]) == 2
    assert "has no column 'remarks'" in capsys.readouterr().err
    assert main([*words[:4], *words[6:], "--epsilon", "1"]) == 2
    assert "lose its ledgers" in capsys.readouterr().err


def test_a_busy_worker_keeps_its_devices_from_an_idle_one(client, folder, caplog):
    client.wait_for_workers(2)
    busy, chores = next(iter(client.nthreads())), []

    def watch(coordinator):
        if coordinator.round < 4:
            chores.extend(client.map(time.sleep, [0.1] * 4, workers=[busy], pure=False))

    with cluster.on_cluster(client, FleetSource(folder), job := Job(lam=0.01)) as devices:
        ended = simulate_devices(devices, job, World(), watch)
    assert "a worker was lost" not in caplog.text
    assert ended.round == simulate(read_fleet(folder), job).round
