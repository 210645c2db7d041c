"""An order erases the kept rows, and a private device spends no row twice through all of it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedmocha.api import Device
from fedmocha.cli.main import main
from fedmocha.device_agent.files import bounds
from fedmocha.methods.private.noise import Noise
from support.loggers import HEADER, append, cells, compress, lines, shift
from support.private import OnDisk
from support.processes import Fleet, fedmocha, wait_until

COLUMNS = {"id": {"kind": "ignore"}, "*": {"range": [-5, 5]}, "label": {"values": ["sit", "walk"]}}


def holds(folder, row):
    """Whether any file has a cell of it, in either precision."""
    data = b"".join(each.read_bytes() for each in folder.iterdir())
    return any(kind(cells(row)["x"]).tobytes() in data for kind in (np.float32, np.float64))


@pytest.fixture
def private(tmp_path, monkeypatch):
    monkeypatch.setattr(Noise, "gaussian", lambda self, sigma, count: np.zeros(count, int))
    append(log := tmp_path / "rows.csv", HEADER + lines(0, 100))
    with OnDisk(tmp_path / "state", COLUMNS, file=log) as device:
        device.begin()
        yield device, log


def rotate(device, log, start, end):
    shift(log, copy=True)
    append(log, lines(start, end))
    for _ in range(3):
        device.look()


@pytest.mark.parametrize("running", [False, True])
def test_a_private_device_spends_each_row_once(private, running, caplog):
    device, log = private
    assert device.count(0) == 100
    rotate(device, log, 100, 150)
    rotate(device, log, 150, 200)
    assert device.count(1) == 100 and holds(device.folder, 7)
    if running:
        with ThreadPoolExecutor(1) as pool:
            order = pool.submit(device.device.forget)
            wait_until(lambda: device.look() or order.done())
            order.result()
    else:
        device.close()
        assert main(["forget", "--state", str(device.folder)]) == 0
    assert not (holds(device.folder, 7) or holds(device.folder, 120))
    compress(log.with_name("rows.csv.1"))
    device.restart()
    assert len(device.agent.holder.account.rows.rows) == 50
    rotate(device, log, 200, 230)
    append(log, lines(0, 100))  # The forgotten rows are put back.
    device.look()
    assert device.count(2) == 30 and "cannot tell" not in caplog.text


def test_a_private_device_drops_only_what_it_has_spent(private, monkeypatch, caplog):
    device, log = private
    monkeypatch.setattr(bounds, "KEPT_BYTES", 4000)
    account = device.agent.holder.account
    for batch, start in enumerate(range(100, 1000, 300)):
        rotate(device, log, start, start + 150)
        rotate(device, log, start + 150, start + 300)
        assert device.count(batch) == (300 if batch else 400)
    assert len(account.rows.rows) == 600 and not holds(device.folder, 7)
    assert "cannot tell" not in caplog.text and "may outgrow" in caplog.text


def test_no_window_is_spent_twice_or_lost_as_old_rows_are_dropped(tmp_path, monkeypatch, caplog):
    def samples(start, end):
        return "".join(f"{1_700_000_000 + i},{cells(i)['x']},sit\n" for i in range(start, end))

    monkeypatch.setattr(Noise, "gaussian", lambda self, sigma, count: np.zeros(count, int))
    monkeypatch.setattr(bounds, "KEPT_BYTES", 4000)
    columns = {"at": {"kind": "time"}, "x": {"range": [-5, 5]}, "label": COLUMNS["label"]}
    append(log := tmp_path / "rows.csv", "at,x,label\n" + samples(0, 200))
    with OnDisk(tmp_path / "state", columns, file=log, window="10s") as device:
        device.begin()
        for batch, start in enumerate(range(200, 1200, 200)):
            assert device.count(batch) == 20
            append(log, samples(start, start + 3))
            shift(log, copy=True)
            append(log, samples(start + 3, start + 200))
            for _ in range(3):
                device.look()
        assert len(device.agent.holder.account.rows.rows) < 70 and "cannot tell" not in caplog.text


def test_a_folder_that_is_no_devices_is_left_alone(tmp_path, capsys):
    assert main(["forget", "--state", str(tmp_path)]) == 2
    assert "not a device's" in capsys.readouterr().err and not [*tmp_path.iterdir()]


def test_running_devices_stop_training_on_what_they_forget(tmp_path):
    def rows_are(**counts):
        fleet.wait_for(
            lambda status: (
                status["phase"] == "finished"
                and {name: each["rows"] for name, each in status["devices"].items()} == counts
            ),
            15,
        )

    def add(start, end):
        rows = [cells(i) for i in range(start, end)]
        program.add(rows, [row.pop("label") for row in rows])

    append(log := tmp_path / "rows.csv", HEADER + lines(0, 100))
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 2, "--lam", 0.01)
        fleet.agent(log, "--ignore", "id")
        with Device(tmp_path / "own", fleet.invite().format(), "own", ignore="id") as program:
            add(1000, 1100)
            rows_are(rows=100, own=100)
            shift(log)
            append(log, HEADER)
            assert fedmocha("forget", "--state", tmp_path / "rows").returncode == 0
            program.forget()
            assert not (holds(tmp_path / "rows", 7) or holds(tmp_path / "own", 1007))
            fleet.wait_for(lambda s: {d["state"] for d in s["devices"].values()} == {"held-back"})
            assert len(program.predict([cells(0)])) == 1
            append(log, lines(100, 130))
            add(1100, 1140)
            rows_are(rows=30, own=40)
