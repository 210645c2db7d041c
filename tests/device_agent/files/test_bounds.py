"""What a device holds and keeps is bounded, and it is the oldest rows that go."""

from itertools import pairwise

import numpy as np
import pytest

from fedmocha.api.added import AddedRows
from fedmocha.api.bounded import BoundedRows
from fedmocha.device_agent.dataset import rows_for
from fedmocha.device_agent.files import bounds, followed
from fedmocha.device_agent.files.bounds import Bounds
from fedmocha.protocol.outline import Welcome
from fedmocha.storage.kept_rows import KEPT_FILE
from fedmocha.tables import builder
from fedmocha.tables.file_names import FileNames
from fedmocha.tables.pieces import Appended, as_table
from support.loggers import HEADER, Follower, append, cells, lines, shift

ROOM = 700_000  # For about a thousand of the logger's rows.


def room():
    return Bounds(None, ROOM, private=False)


@pytest.mark.parametrize("rotates", [False, True])
def test_the_oldest_rows_go_a_tenth_at_a_time(tmp_path, rotates, caplog):
    append(log := tmp_path / "rows.csv", HEADER + lines(0, 1500))
    with Follower(log, bounds=room()) as device:
        appends = 0
        for end in range(1520, 2500, 20):
            if rotates and not end % 300:
                shift(log, copy=True, packed=True)
            append(log, lines(end - 20, end))
            ids = device.ids()
            assert ids == [*range(end - len(ids), end)] and 800 < len(ids) < 1100
            appends += isinstance(device.given, Appended)
        assert appends > 35 and caplog.text.count("dropping the oldest rows") == 1
        assert device.restart(bounds=room()).ids()[-800:] == ids[-800:]
        assert (device.state / KEPT_FILE).stat().st_size < 100_000


def test_a_file_may_have_more_rows_than_are_kept(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(bounds, "KEPT_BYTES", 16_000)
    append(log := tmp_path / "rows.csv", HEADER + lines(0, 2000))
    with Follower(log) as device:
        append(log, lines(2000, 2100))
        assert device.ids() == [*range(2100)] and "a rotation will leave" in caplog.text
        log.write_text(HEADER + lines(0, 1000))
        assert device.restart().ids() == [*range(1000)]
        log.write_text(HEADER + lines(3000, 3010))
        ids = device.ids()
        assert 400 < len(ids) <= 500 and ids == [*range(1010 - len(ids), 1000), *range(3000, 3010)]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_slow_rewrite_brings_back_no_row_that_was_dropped(tmp_path, restarts):
    append(log := tmp_path / "rows.csv", HEADER + lines(0, 650))
    with Follower(log, max_rows=180) as device:
        log.write_text(HEADER)
        for start, end in pairwise((0, 2, 84, 400, 500, 650)):
            append(log, lines(start, end))
            device.look(2)
            assert (device.restart(max_rows=180) if restarts else device).ids() == [
                *range(470, 650)
            ]
        append(log, lines(650, 660))
        assert device.ids() == [*range(480, 660)]


def test_a_long_file_that_stays_short_or_has_lost_its_middle_is_the_truth(tmp_path, monkeypatch):
    monkeypatch.setattr(followed, "_LOOKS_FOR_A_REWRITE", 30)
    append(log := tmp_path / "rows.csv", HEADER + lines(0, 650))
    with Follower(log, max_rows=180) as device:
        log.write_text(HEADER + lines(0, 300) + lines(600, 650))
        assert device.ids() == [*range(170, 300), *range(600, 650)]
        log.write_text(HEADER + lines(0, 200))
        assert device.ids()[-1] == 649
        device.look(30)
        assert device.ids() == [*range(20, 200)]


def test_windows_are_cut_from_more_rows_than_could_be_held(tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "PIECE_ROWS", 1000)
    welcome = Welcome(0, 0.0, None, "auto", True, True, window="50")
    log = tmp_path / "rows.csv"
    append(log, HEADER + lines(0, 8000).replace("sit", "walk"))
    with Follower(log, ignore=["id"], bounds=room()) as device:
        assert len(rows_for(as_table(device.given), welcome)) >= 8000 / 50


def test_a_long_table_outlives_its_file(tmp_path, monkeypatch):
    """The holder reads it whole only once it is welcomed."""
    monkeypatch.setattr(builder, "PIECE_ROWS", 100)
    append(log := tmp_path / "rows.csv", HEADER + lines(0, 20_000))
    with Follower(log) as device:
        assert device.given.whole
        shift(log, packed=True)
        for i in range(20_000, 20_080):
            append(log, HEADER * (i == 20_000) + lines(i, i + 1))
            device.look(2)
        assert device.ids() == device.restart().ids() == [*range(20_080)]


def test_added_rows_are_bounded_too(tmp_path):
    added = AddedRows(tmp_path, None, (), None, None, False)
    source = BoundedRows(added, room())
    for end in range(200, 3000, 200):
        rows = [cells(i) for i in range(end - 200, end)]
        added.add(rows, [row.pop("label") for row in rows])
        ids = as_table(source.poll()).column("id")
        assert np.array_equal(ids, np.arange(end - len(ids), end)) and len(ids) < 1100
    assert len(ids) > 850
    added.close()


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("logs/pump.csv.gz", "pump"),
        ("logs/", "logs"),
        ("logs/pump-*.csv", "pump"),
        ("logs/pump7_2024-*.csv", "pump7"),
        ("logs/pump.csv*", "pump"),
        ("logs/*.csv", "logs"),
        ("logs/*/rows.csv", "logs"),
    ],
)
def test_a_devices_name(tmp_path, file, name):
    assert FileNames(tmp_path / file).device_name == name
