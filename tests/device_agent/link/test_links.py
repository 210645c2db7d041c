"""Links that are slow or silent, and clocks that are wrong."""

import shutil
import signal
import subprocess
import sys
import time

import pytest

from fedmocha.protos.channel import KEEPALIVE_MS
from fedmocha.protos.heartbeat import HEARTBEAT
from fedmocha.storage.folder import new_secret
from support.namespaces import two_hosts
from support.outcomes import ENDLESS, JOB, LONG_JOB, settle, wait_for_own_model
from support.processes import Fleet, wait_until, write_devices
from support.streams import HandDevice
from support.wires import Forwarder


def test_rounds_close_with_no_reply_and_a_link_slower_than_the_deadline_still_counts(tmp_path):
    files = write_devices(tmp_path / "data", 2)
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 2, *LONG_JOB, "--deadline", 0.05)
        with Forwarder(fleet, delay=0.06) as link:
            for file in files:
                fleet.agent(file, *link.words)
            fleet.wait_for(lambda s: any(d["last_round"] for d in s["devices"].values()))
            link.silent = True
            fleet.wait_for(lambda s: s["progress"]["headline"] == "No device is replying")
            link.silent = False
            result = settle(fleet, files)
    for device in result["devices"]:
        assert device["round_trip"] > result["deadline"] and not device["punctual"]


def test_a_frozen_device_costs_the_others_one_deadline(tmp_path):
    files = write_devices(tmp_path / "data", 2)
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 2, *ENDLESS, "--deadline", 2)
        _, frozen = map(fleet.agent, files)
        fleet.wait_for(lambda s: sum(bool(d["last_round"]) for d in s["devices"].values()) == 2)
        frozen.signal(signal.SIGSTOP)
        struck = fleet.status()
        after = fleet.wait_for(lambda status: status["round"] > struck["round"] + 30)
        assert after["devices"]["d1"]["state"] in ("missing", "offline")
        # Waiting for it in each of those rounds would have taken a minute.
        assert after["seconds"] - struck["seconds"] < 30


@pytest.mark.slow
def test_both_ends_give_up_a_silent_link_and_meet_again(tmp_path):
    files = write_devices(tmp_path / "data", 1)
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 1, *LONG_JOB)
        with Forwarder(fleet, delay=0.2) as link:
            agent = fleet.agent(files[0], *link.words)
            fleet.wait_for(lambda status: status["round"])
            link.silent = True
            coordinator.says("d0 disconnected")
            agent.says("lost the coordinator")
            link.delay, link.silent = 0, False
            settle(fleet, files)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_link_that_is_busy_one_way_for_over_a_minute_is_alive(tmp_path):
    """Each order and each reply takes 80 s, which is longer than a dead link is given."""
    job = ("--lam", 0.1, "--kernel", "rbf", "--components", 32_768, "--deadline", 500)
    job += ("--tol", 1e-9)
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 1, *job)
        with Forwarder(fleet, kbit=13) as link:
            agent = fleet.agent(write_devices(tmp_path / "data", 1)[0], *link.words)

            def crossed_both_ways(status):
                assert "disconnected" not in coordinator.log and "lost" not in agent.log
                time.sleep(1)
                return status["bytes_down"] > 2**17 and status["round"] >= 2

            fleet.wait_for(crossed_both_ways, 550)


@pytest.mark.slow
def test_the_coordinator_stays_until_a_lagging_device_has_its_goodbye(tmp_path):
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 1, *ENDLESS)
        with Forwarder(fleet) as link:
            agent = fleet.agent(write_devices(tmp_path / "data", 1)[0], *link.words)
            fleet.wait_for(lambda status: status["round"])
            link.silent = True
            fleet.start("stop", "--state", fleet.state, "--agents")
            coordinator.says("waiting for 1 device to leave")
            link.silent = False
            assert (agent.wait(), coordinator.wait()) == (0, 0)


def test_a_signal_ends_the_wait_for_a_device_that_never_leaves(tmp_path):
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 2, *JOB)
        with HandDevice(fleet.invite(), "d0", new_secret()) as device:
            device.greet()
            device.send(HEARTBEAT)
            assert next(device.call) == HEARTBEAT
            fleet.start("stop", "--join", fleet.operator.format(), "--agents").wait()
            coordinator.signal(signal.SIGINT)
            assert coordinator.wait() == 0
        assert "to leave" not in coordinator.log


@pytest.mark.slow
def test_a_link_that_dies_under_a_long_message_is_given_up_at_both_ends(tmp_path):
    """The sender cannot even write a ping, since its socket is full."""
    with two_hosts() as (server, device), Fleet(tmp_path) as fleet:
        shaping = ("tbf", "rate", "32kbit", "burst", "1600", "limit", "20000")
        device.run("tc", "qdisc", "add", "dev", "eth0", "root", *shaping)
        job = ("--kernel", "rbf", "--components", 16_384, "--listen", f"{server.ip}:7447")
        coordinator = fleet.coordinator("--devices", 1, *job, prefix=server.prefix)
        agent = fleet.agent(write_devices(tmp_path / "data", 1)[0], prefix=device.prefix)

        def unsent():
            columns = device.run("ss", "-Htn", "state", "established").stdout.split()
            return int(columns[1]) if columns else 0

        wait_until(lambda: unsent() > 30_000, "a long message")
        for host, other in ((server, device), (device, server)):
            # Frames go to nobody's address, and neither end is told.
            nobody = ("lladdr", "02:00:00:00:00:01", "dev", "eth0")
            host.run("ip", "neighbour", "replace", other.ip, *nobody)
        coordinator.says("d0 disconnected")
        agent.says("lost the coordinator")


@pytest.mark.slow
def test_a_solve_outlasts_the_keepalive(tmp_path):
    seconds = 6 * KEEPALIVE_MS / 1000
    # No solver meets this θ on rows that barely differ from noise, so it uses all of its time.
    hard = ("--lam", 1e-12, "--theta", 1e-15, "--tol", 1e-15, "--deadline", seconds + 10)
    with Fleet(tmp_path) as fleet:
        kernel = ("--kernel", "rbf", "--components", 4096)
        coordinator = fleet.coordinator("--devices", 1, "--regularizer", "local", *hard, *kernel)
        agent = fleet.agent(write_devices(tmp_path / "data", 1, rows=8000)[0])
        status = fleet.wait_for(lambda s: s["devices"].get("d0", {}).get("last_round"), 250)
        assert status["devices"]["d0"]["work_seconds"] > 0.75 * seconds
        assert "disconnected" not in coordinator.log and "lost" not in agent.log


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("faketime"), reason="needs faketime")
def test_a_clock_that_is_hours_off_and_jumps_changes_nothing(tmp_path):
    offset = tmp_path / "offset"
    offset.write_text("-9h")
    env = {
        "FAKETIME_TIMESTAMP_FILE": str(offset),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "NO_FAKE_STAT": "1",
        "LD_PRELOAD": subprocess.check_output(
            ["faketime", "-m", "now", "printenv", "LD_PRELOAD"], text=True
        ).strip(),
    }
    seen = subprocess.check_output(
        [sys.executable, "-c", "import time;print(time.time())"], env=env
    )
    assert time.time() - float(seen) > 8 * 3600

    files = write_devices(tmp_path / "data", 2)
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 2, *JOB, "--max-passes", 0.05)
        with Forwarder(fleet, delay=0.1) as link:
            fleet.agent(files[0], *link.words)
            agent = fleet.agent(files[1], *link.words, env=env)
            for jump in ("+30h", "-400d", "+1h"):
                then = fleet.wait_for(lambda status: status["round"])["round"]
                fleet.wait_for(lambda s, then=then: (s["devices"]["d1"]["last_round"] or 0) > then)
                (tmp_path / "next").write_text(jump)
                (tmp_path / "next").replace(offset)
            assert not fleet.status()["converged"]
            link.delay = 0
            settle(fleet, files)
            wait_for_own_model(fleet, "d1")
            assert "disconnected" not in coordinator.log and "lost" not in agent.log
