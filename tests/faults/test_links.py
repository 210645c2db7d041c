"""Links that are slow or silent, and clocks that are wrong."""

import shutil
import signal
import subprocess
import sys
import time

import pytest

from fedmocha.protos.channel import KEEPALIVE_MS
from support.outcomes import ENDLESS, JOB, LONG_JOB, settle, wait_for_own_model
from support.processes import Fleet, write_devices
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
            fleet.wait_for(
                lambda s: all(
                    (d["last_round"] or 0) < s["round"] - 20 for d in s["devices"].values()
                )
            )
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
def test_a_solve_outlasts_the_keepalive(tmp_path):
    seconds = 4 * KEEPALIVE_MS / 1000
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
