"""`agent --once` and `Device.sync`, with real processes and sockets."""

import pytest

from fedmocha.api import Device
from fedmocha.core.errors import FedmochaError
from fedmocha.device_agent.link import daemon
from support.outcomes import JOB, Rows, settle, wait_for_own_model
from support.processes import Fleet, fedmocha, write_devices


def once(fleet, file):
    agent = fleet.agent(file, "--once")
    assert agent.wait() == 0, agent.log
    return agent.log


def test_agents_that_run_one_at_a_time_converge_through_a_kill(tmp_path):
    files = write_devices(tmp_path / "data", 2)
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 2, *JOB)
        assert "1 of 2 devices have joined" in (log := once(fleet, files[0]))
        assert "no model yet" in log
        assert "its model is" in once(fleet, files[1])
        status = fleet.wait_for(lambda status: status["states"] == {"asleep": 2})
        assert status["progress"]["headline"] == "Training in turns"
        for wake in range(20):
            logs = [once(fleet, file) for file in files]
            if all("converged" in log for log in logs):
                break
            if wake == 0:
                coordinator.kill()
                coordinator.start()
                coordinator.says("listening on", times=2)
        settle(fleet, files)
        for file in files:
            wait_for_own_model(fleet, file.stem)


def test_without_a_coordinator_it_exits_1_and_keeps_its_model(tmp_path):
    (file,) = write_devices(tmp_path / "data", 1)
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 1, *JOB)
        assert "converged" in once(fleet, file)
        model = (tmp_path / "d0" / "model.npz").read_bytes()
        coordinator.kill()
        done = fedmocha("agent", file, "--state", tmp_path / "d0", "--once", "--give-up-after", 1)
        assert done.returncode == 1 and "cannot reach the coordinator" in done.stderr
        assert (tmp_path / "d0" / "model.npz").read_bytes() == model


def test_sync_learns_the_rows_that_were_added_and_can_be_repeated(tmp_path, monkeypatch):
    (file,) = write_devices(tmp_path / "data", 1, rows=100)
    rows = Rows(file)
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 1, *JOB)
        with Device(tmp_path / "app", fleet.invite(), "d0") as device:
            for end in (50, 100):
                device.add(rows.numbers[end - 50 : end], rows.target[end - 50 : end])
                assert "converged" in device.sync(timeout=60)
                assert fleet.wait_for(lambda s, end=end: s["devices"]["d0"]["rows"] == end)
                assert (device.predict(rows.numbers) == rows.target).mean() > 0.7
            coordinator.kill()
            monkeypatch.setattr(daemon, "_SECONDS_TO_REACH", 0.5)
            with pytest.raises(FedmochaError):
                device.sync()


@pytest.mark.parametrize("text", [None, "other,columns,label\n" + "1,2,0\n2,1,1\n" * 20])
def test_one_whose_rows_are_of_no_use_still_leaves(tmp_path, text):
    files = write_devices(tmp_path / "data", 2)
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 2, *JOB)
        for file in (*files, files[0]):
            once(fleet, file)
        fedmocha("forget", "--state", tmp_path / "d0")
        files[0].write_text(text) if text else files[0].unlink()
        assert "its model is" in once(fleet, files[0])
