"""Full disks, and how often a disk is written to."""

import os
import shutil
import signal
import subprocess
import time
from collections import defaultdict
from contextlib import suppress

import pytest

from fedmocha.storage.folder import new_secret
from support.loggers import append
from support.outcomes import (
    ENDLESS,
    JOB,
    assert_optimal,
    assert_refused,
    result_in,
    settle,
    wait_for_own_model,
)
from support.processes import Fleet, fedmocha, wait_until, write_devices
from support.streams import HandDevice


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "none", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(os.urandom(4096))


def test_a_full_disk_spoils_nothing_and_training_goes_on(tmp_path, small_disk):
    files = write_devices(tmp_path / "data", 2)
    with Fleet(tmp_path) as fleet:
        fleet.state = small_disk / "coordinator"
        (tmp_path / "d0").symlink_to(small_disk)
        coordinator = fleet.coordinator("--devices", 1, *JOB)
        agent = fleet.agent(files[0])
        before = settle(fleet, files[:1])
        wait_for_own_model(fleet, "d0")
        kept = {path: path.read_bytes() for path in small_disk.rglob("*.npz")}

        fill(small_disk)
        assert_refused(fedmocha("invite", "--state", fleet.state), 1, "disk is full")
        newcomer = fleet.agent(files[1])
        newcomer.says("disk is full")
        (more,) = write_devices(tmp_path / "more", 1, rows=10, seed=1)
        append(file := files[0], more.read_text().partition("\n")[2])
        fleet.wait_for(lambda status: status["converged"] and status["round"] > before["rounds"])
        for process in (coordinator, agent):
            process.says("No space left on device; the last good copy is intact")
        assert {path: path.read_bytes() for path in kept} == kept
        assert not list(small_disk.rglob("*.draft"))

        (small_disk / "filler").unlink()
        coordinator.says("writing works again")
        settle(fleet, files, after=before["rounds"])
        wait_for_own_model(fleet, file.stem)


def test_commands_on_a_full_disk_say_what_they_did(tmp_path, small_disk):
    with Fleet(tmp_path) as fleet:
        fleet.state = small_disk / "coordinator"
        coordinator = fleet.coordinator("--devices", 9, *JOB)
        for name in ("a", "b"):
            with HandDevice(fleet.invite(), name, new_secret()) as device:
                device.greet()

        def statuses():
            return [device["standing"] for device in result_in(fleet.state).get("devices", ())]

        def on_a_full_disk(*words, says):
            fill(small_disk)
            done = fedmocha(*words, "--state", fleet.state)
            assert_refused(done, 1, *says)
            assert "cannot reach" not in done.stderr and not done.stdout

        wait_until(lambda: statuses() == ["held-back"] * 2)
        on_a_full_disk("leave-out", "a", says=("out of training", "not erased yet", "No space"))
        assert fleet.status()["devices"]["a"]["state"] == "left-out"
        (small_disk / "filler").unlink()
        wait_until(lambda: statuses() == ["left-out", "held-back"])

        on_a_full_disk("revoke", "b", says=("nothing was revoked", "disk is full"))
        assert fleet.status()["devices"]["b"]["state"] != "left-out"
        on_a_full_disk("leave-out", "a", "--undo", says=("takes part again", "not saved"))
        on_a_full_disk("stop", says=("is stopping", "could not save", "No space"))
        assert coordinator.wait() == 1
        on_a_full_disk("revoke", "b", says=("nothing was revoked", "disk is full"))


@pytest.mark.slow
def test_a_coordinator_stops_and_starts_on_a_full_disk(tmp_path, small_disk):
    files = write_devices(tmp_path / "data", 1)
    first = shutil.copy(files[0], tmp_path)
    with Fleet(tmp_path) as fleet:
        fleet.state = small_disk / "coordinator"
        coordinator = fleet.coordinator("--devices", 1, *JOB)
        fleet.agent(files[0])
        before = settle(fleet, files)
        fill(small_disk)
        (more,) = write_devices(tmp_path / "more", 1, rows=10, seed=1)
        append(files[0], more.read_text().partition("\n")[2])
        coordinator.says("No space left")
        coordinator.signal(signal.SIGTERM)
        assert coordinator.wait() == 1
        assert "No space left" in coordinator.log.splitlines()[-1]
        assert_optimal(fleet.state, [tmp_path / first])

        coordinator.start()
        fleet.wait_for(lambda status: status["converged"] and status["round"] > before["rounds"])
        (small_disk / "filler").unlink()
        settle(fleet, files, after=before["rounds"])


def test_quick_rounds_do_not_make_for_frequent_writes(tmp_path):
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 1, *ENDLESS)
        fleet.agent(write_devices(tmp_path / "data", 1, rows=400)[0])
        first = fleet.wait_for(lambda status: status["round"])["round"]
        versions, began = defaultdict(set), time.monotonic()

        def watched_enough():
            for folder in (fleet.state, tmp_path / "d0"):
                for path in folder.glob("[!.]*"):
                    versions[path].add(path.stat().st_mtime_ns)
            return time.monotonic() > began + 3 and fleet.status()["round"] > first + 200

        wait_until(watched_enough)
        seconds = time.monotonic() - began
    for path, seen in versions.items():
        period = 2 if path.parent == fleet.state else 30
        assert len(seen) <= 3 + seconds / period, path
