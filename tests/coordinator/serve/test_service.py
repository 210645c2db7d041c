"""A coordinator and its agents as separate processes."""

import json
import signal
import socket
import time

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from fedmocha.protos.channel import KEEPALIVE_MS, open_channel
from support.processes import Fleet, fedmocha, wait_until, write_devices

JOB = ("--lam", 0.01, "--regularizer", "mean")
ENDLESS = (*JOB, "--tol", 1e-15, "--max-passes", 0.01, "--method", "mocha", "--deadline", 0.2)


def finished(status):
    return status["phase"] == "finished"


def coefficients(folder, name):
    with np.load(folder / "model.npz") as model:
        return model["coef"][list(model["devices"]).index(name)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def test_rounds_go_on_with_one_agent_frozen_and_one_killed(tmp_path):
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 3, *ENDLESS)
        _, frozen, killed = map(fleet.agent, write_devices(tmp_path / "data", 3, rows=400))
        fleet.wait_for(lambda s: sum(bool(d["last_round"]) for d in s["devices"].values()) == 3)
        frozen.signal(signal.SIGSTOP)
        killed.kill()
        struck = fleet.wait_for(lambda s: not s["devices"]["d2"]["connected"])["round"]
        fleet.wait_for(lambda s: s["round"] > struck + 6)

        status = json.loads(fedmocha("status", "--state", fleet.state, "--json").stdout)
        devices = {device["name"]: device for device in status["devices"]}
        assert status["phase"] == "training"
        assert devices["d0"]["connected"] and devices["d0"]["last_round"] >= struck + 6
        assert devices["d1"]["last_round"] <= struck + 2 and devices["d1"]["missed_rounds"] >= 4
        assert not devices["d2"]["connected"]

        frozen.signal(signal.SIGCONT)
        killed.start()
        fleet.wait_for(
            lambda s: all(d["last_round"] > status["round"] for d in s["devices"].values())
        )


def test_agents_wait_for_an_insecure_coordinator_that_then_ends_them(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    with Fleet(tmp_path, insecure=True) as fleet:
        join = ("--insecure", "--coordinator", address, "--normal-priority")
        agents = [
            fleet.start("agent", file, "--state", tmp_path / file.stem, *join)
            for file in write_devices(tmp_path / "data", 2)
        ]
        agents[0].says("nothing listens there")
        coordinator = fleet.coordinator(
            "--listen", address, "--devices", 2, "--exit-when-done", *JOB
        )
        assert coordinator.wait() == 0
        for name in ("d0", "d1"):
            own, fleets = coefficients(tmp_path / name, name), coefficients(fleet.state, name)
            np.testing.assert_allclose(own, fleets, rtol=1e-5)
        assert [agent.wait() for agent in agents] == [0, 0]
    assert json.loads((fleet.state / "result.json").read_text())["converged"]


def test_a_fleet_is_stopped_changed_and_resumed(tmp_path):
    files = write_devices(tmp_path / "data", 2)
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 2, *JOB)
        agents = [fleet.agent(file) for file in files]
        before = fleet.wait_for(finished)

        coordinator.signal(signal.SIGTERM)
        assert coordinator.wait() == 0
        other_job = ("--state", fleet.state, "--devices", 2, *JOB, "--lam", 0.2)
        refused = fedmocha("coordinator", *other_job, "--listen", "127.0.0.1:0", "--page", "off")
        assert refused.returncode == 2
        assert "0.01 -> 0.2" in refused.stderr and "--retrain" in refused.stderr

        coordinator.start()
        after = fleet.wait_for(lambda s: finished(s) and s["connected_devices"] == 2)
        assert after["primal"] == pytest.approx(before["primal"], rel=1e-3)

        write_devices(tmp_path / "data", 1, rows=70, seed=1)
        fleet.wait_for(lambda s: finished(s) and s["devices"]["d0"]["rows"] == 40 + 70)

        assert fedmocha("leave-out", "d1", "--state", fleet.state).returncode == 0
        wait_until(lambda: list(np.load(fleet.state / "model.npz")["devices"]) == ["d0"])
        assert fedmocha("leave-out", "d1", "--undo", "--state", fleet.state).returncode == 0
        assert fedmocha("leave-out", "d1", "--undo", "--state", fleet.state).returncode == 2
        wait_until(lambda: len(np.load(fleet.state / "model.npz")["devices"]) == 2)

        agents[0].signal(signal.SIGINT)
        assert agents[0].wait() == 0
        assert (tmp_path / "d0" / "state.npz").exists()
        assert fedmocha("stop", "--agents", "--state", fleet.state).returncode == 0
        assert (coordinator.wait(), agents[1].wait()) == (0, 0)

        gone = fedmocha("stop", "--state", fleet.state)
        assert gone.returncode == 1 and "is it running" in gone.stderr


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("idle")) as fleet:
        fleet.coordinator("--devices", 5, *JOB)
        fleet.wait_for(lambda status: status["phase"] == "waiting")
        yield fleet


def test_a_second_coordinator_gets_neither_the_folder_nor_the_port(idle, tmp_path):
    usual = ("coordinator", "--devices", 5, "--page", "off", *JOB)
    same_folder = fedmocha(*usual, "--state", idle.state, "--listen", "127.0.0.1:0")
    same_port = fedmocha(*usual, "--state", tmp_path, "--listen", idle.address)
    assert same_folder.returncode == 1 and "another fedmocha process" in same_folder.stderr
    assert same_port.returncode == 1 and "already in use" in same_port.stderr
    assert idle.status()["phase"] == "waiting"


def test_health_and_reflection_are_served(idle):
    with open_channel(idle.operator) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        services = set(ProtoReflectionDescriptorDatabase(channel).get_services())
    assert health.status == health.SERVING
    assert services >= {f"fedmocha.v1.{name}" for name in ("Training", "Status", "Control")}


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        (["{missing}", "--insecure", "--coordinator", "127.0.0.1:{port}"], 2, "missing.csv"),
        (["{file}"], 2, "has not joined a fleet"),
        (["{file}", "--join", "fedmocha1_AAAA"], 2, "damaged or cut short"),
        (["{file}", "--insecure", "--coordinator", "0.0.0.0:{port}"], 2, "wildcard"),
        (["{file}", "--insecure", "--coordinator", "127.0.0.1:{port}"], 1, "nothing listens"),
        (["{file}", "--insecure", "--coordinator", "{secure}"], 1, "join it with an invite"),
    ],
)
def test_an_agent_says_why_it_cannot_join(idle, tmp_path, words, status, complaint):
    values = {"missing": tmp_path / "missing.csv", "port": free_port(), "secure": idle.address}
    words = [word.format(file=write_devices(tmp_path, 1)[0], **values) for word in words]
    done = fedmocha(
        "agent", *words, "--state", tmp_path / "state", "--give-up-after", 3, "--normal-priority"
    )
    assert done.returncode == status
    assert complaint in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_an_idle_stream_outlasts_many_keepalives(tmp_path):
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 2, *JOB)
        agent = fleet.agent(write_devices(tmp_path / "data", 1)[0])
        coordinator.says("d0 connected")
        time.sleep(8 * KEEPALIVE_MS / 1000)
        assert "disconnected" not in coordinator.log and "lost" not in agent.log
