"""Crashes, lost state and backups."""

import shutil
import signal
import time
from itertools import product

import numpy as np
import pytest

from fedmocha.core.errors import InputError
from fedmocha.core.snapshot import Snapshot
from fedmocha.storage.archive import read_archive, write_archive
from support.outcomes import (
    JOB,
    LONG_JOB,
    PROBLEM,
    assert_refused,
    result_in,
    settle,
    wait_for_own_model,
)
from support.processes import Fleet, fedmocha, wait_until, write_devices
from support.wires import Forwarder


def hold(fleet, link):
    """Silence the link a few rounds in, and return the result once those rounds are saved."""
    fleet.wait_for(lambda s: sum((d["last_round"] or 0) > 1 for d in s["devices"].values()) == 2)
    link.silent = True
    wait_until(lambda: result_in(fleet.state).get("rounds", 0) > 1, "a checkpoint")
    return result_in(fleet.state)


def test_the_same_command_resumes_while_waiting_tuning_and_finished(tmp_path):
    files = write_devices(tmp_path / "data", 2)
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 2, *PROBLEM)
        with Forwarder(fleet) as link:
            first = fleet.agent(files[0], *link.words)
            fleet.wait_for(lambda s: s["devices"].get("d0", {}).get("rows"))
            coordinator.kill()
            coordinator.start()

            link.delay = 0.25
            fleet.agent(files[1], *link.words)
            tuning = hold(fleet, link)
            for process in (coordinator, first):
                process.kill()
                process.start()
            resumed = fleet.wait_for(lambda _: True)
            assert resumed["activity"] == "tuning" and resumed["round"] >= tuning["rounds"]
            link.delay, link.silent = 0, False
            result = settle(fleet, files)
            assert result["job"]["lam"] in [trial["lam"] for trial in result["tuning"]["trials"]]

            coordinator.kill()
            (tmp_path / "d0" / "model.npz").unlink(missing_ok=True)
            coordinator.start()
            idle = fleet.wait_for(lambda status: status["connected_devices"] == 2)
            wait_for_own_model(fleet, "d0")
            assert (idle["phase"], idle["round"]) == ("finished", result["rounds"])


def test_an_old_backup_and_a_lost_folder_are_both_made_good(tmp_path):
    files = write_devices(tmp_path / "data", 2)
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 2, *LONG_JOB)
        with Forwarder(fleet, delay=0.25) as link:
            agents = [fleet.agent(file, *link.words) for file in files]
            hold(fleet, link)
            assert fedmocha("stop", "--state", fleet.state).returncode == 0
            backup = shutil.copytree(fleet.state, tmp_path / "backup")
            assert coordinator.wait() == 0 and not result_in(backup)["converged"]
            link.delay, link.silent = 0, False
            coordinator.start()
            settle(fleet, files)

            coordinator.kill()
            agents[1].kill()
            for folder in (fleet.state, tmp_path / "d1"):
                shutil.rmtree(folder)
            shutil.copytree(backup, fleet.state)
            fleet.agent(files[1], *link.words, invite=fleet.invite(name="d1"))
            coordinator.start()
            settle(fleet, files)
            for file in files:
                wait_for_own_model(fleet, file.stem)


@pytest.mark.slow
def test_a_fleet_outlives_the_loss_of_the_coordinators_checkpoint(tmp_path):
    files = write_devices(tmp_path / "data", 4)
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 4, *JOB)
        for file in files:
            fleet.agent(file)
        settle(fleet, files)
        coordinator.kill()
        for name in ("state.npz", "result.json", "model.npz"):
            (fleet.state / name).unlink()
        # Long enough for the pauses between attempts to have grown as far as they do.
        time.sleep(30)
        coordinator.start()
        coordinator.says("listening on", times=2)
        fleet.wait_for(lambda status: status["connected_devices"] == 4, seconds=10)
        settle(fleet, files)


def test_sigterm_saves_the_rounds_since_the_last_checkpoint(tmp_path):
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 1, *LONG_JOB)
        with Forwarder(fleet, delay=0.2) as link:
            agent = fleet.agent(write_devices(tmp_path / "data", 1)[0], *link.words)
            seen = fleet.wait_for(lambda status: status["round"] >= 3)["round"]
            for process in (coordinator, agent):
                process.signal(signal.SIGTERM)
            assert (coordinator.wait(), agent.wait()) == (0, 0)
    assert read_archive(fleet.state / "state.npz", "coordinator state", 3).values["round"] >= seen
    assert read_archive(tmp_path / "d0" / "state.npz", "device state", 2).arrays


@pytest.mark.parametrize("kind", ["coordinator state", "device state"])
@pytest.mark.parametrize("harm", ["cut short", "newer"])
def test_a_checkpoint_that_cannot_be_read_is_named_and_left_alone(tmp_path, kind, harm):
    path = tmp_path / "state.npz"
    write_archive(path, kind, 99 if harm == "newer" else 1, Snapshot({}, {}))
    if harm == "cut short":
        path.write_bytes(path.read_bytes()[:-30])
    before = path.read_bytes()
    words = ("coordinator", "--devices", 1, "--listen", "127.0.0.1:0", "--page", "off")
    if kind == "device state":
        words = ("agent", *write_devices(tmp_path, 1), "--coordinator", "127.0.0.1:1")
    done = fedmocha(*words, "--insecure", "--state", tmp_path)
    assert_refused(done, 2, str(path), "upgrade" if harm == "newer" else "damaged")
    assert path.read_bytes() == before


def test_no_damage_to_a_checkpoint_goes_unnoticed(tmp_path):
    path, arrays = tmp_path / "state.npz", {"v": np.arange(600.0), "u": np.ones(3)}
    write_archive(path, "state", 1, Snapshot({"round": 7}, arrays))
    whole, refused = path.read_bytes(), 0
    places = [*range(250), *range(len(whole) - 800, len(whole))]
    for at, bit in product(places, (1, 4)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
        try:
            found = read_archive(path, "state", 2)
        except InputError:
            refused += 1
        else:
            assert found.values == {"round": 7}
            np.testing.assert_equal(found.arrays, arrays)
    assert refused > len(places) / 2
