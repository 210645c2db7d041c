"""Through every kind of rotation each row counts once, and a correction replaces its rows."""

import gzip
import json
import logging
import os
import sqlite3
import stat

import numpy as np
import pytest
from arro3.core import Array, Table
from arro3.io import write_parquet

from fedmocha.core.errors import InputError
from fedmocha.data.row_hashes import row_hashes, starts_with
from fedmocha.device_agent.files.followed import FollowedRows
from fedmocha.storage.kept_rows import KEPT_FILE
from fedmocha.tables.pieces import Appended, as_table
from support.loggers import HEADER, Follower, append, cells, compress, lines, shift


@pytest.fixture
def log(tmp_path):
    append(path := tmp_path / "rows.csv", HEADER + lines(0, 100))
    return path


@pytest.fixture
def device(log):
    with Follower(log) as follower:
        yield follower


def test_a_rename_looks_like_an_append(log, device, caplog):
    caplog.set_level(logging.INFO)
    for start in range(100, 400, 100):
        before = device.given
        append(log, lines(start, start + 7))  # After the last look.
        shift(log)
        append(log, HEADER + lines(start + 7, start + 100))
        assert device.ids() == [*range(start + 100)]
        assert isinstance(device.given, Appended) and not device.faults
        assert starts_with(row_hashes(as_table(device.given)), row_hashes(as_table(before)))
    assert caplog.text.count("was rotated") == 3
    rows = row_hashes(as_table(device.given))
    assert np.array_equal(row_hashes(device.restart().given), rows)


@pytest.mark.parametrize("text", [None, "", HEADER, "id,x", HEADER + "100,0.5,0.25,wa"])
def test_a_file_without_rows_takes_none_away(log, device, text):
    log.unlink()
    if text is not None:
        log.write_text(text)
    assert device.ids() == [*range(100)] and bool(device.faults) == (text is None)
    assert device.restart().ids() == [*range(100)]
    log.write_text(HEADER + lines(100, 103))
    assert device.ids() == [*range(103)] and not device.faults


@pytest.mark.parametrize("hole", [0, 2**20 + 5])
@pytest.mark.parametrize("torn", ["", "25,sit\n"])
def test_a_header_is_remembered_after_copytruncate(log, device, hole, torn):
    for start in (100, 200, 300):
        append(log, lines(start, start + 5))
        shift(log, copy=True)
        append(log, "\0" * hole + torn + lines(start + 5, start + 6))
        assert device.ids() == [*range(start + 6)]
        append(log, lines(start + 6, start + 50))
        assert device.ids() == [*range(start + 50)]
        append(log, lines(start + 50, start + 100))
        assert device.restart().ids() == [*range(start + 100)] and not device.faults


def test_a_header_that_comes_late_loses_no_row_above_it(log, device):
    shift(log, copy=True)
    append(log, lines(100, 110) + HEADER + lines(110, 120))
    assert device.ids() == [*range(120)]


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_rotations_while_it_is_stopped(log, device, copy, packed):
    device.stop()
    for start in (100, 200, 300):
        append(log, lines(start, start + 50))
        shift(log, copy=copy, packed=packed)
        append(log, HEADER * (not copy) + lines(start + 50, start + 100))
    assert device.restart().ids() == [*range(400)]


@pytest.mark.parametrize("name", ["rows.csv-20240131", "rows-2024-01-31.csv", "rows.1.csv"])
def test_a_dated_sibling_is_read_once_though_it_grows_and_is_compressed(log, device, name):
    append(log, lines(100, 105))
    sibling = log.rename(log.with_name(name))
    append(log, HEADER + lines(110, 120))
    assert len(device.ids()) == 115
    append(sibling, lines(105, 110))  # The logger has yet to open the new file.
    assert sorted(device.ids()) == [*range(120)]
    compress(sibling)
    shift(log)
    assert sorted(device.ids()) == sorted(device.restart().ids()) == [*range(120)]


def test_other_files_beside_it_are_not_its_own(log):
    append(earlier := log.with_name("rows.csv.1"), HEADER + lines(500, 600))
    with Follower(log) as device:
        append(log.with_name("rows-2.csv"), HEADER + lines(600, 700))
        compress(earlier)
        log.write_text(HEADER + lines(100, 110))
        assert device.ids() == [*range(110)]


def test_a_backup_brings_no_deleted_row_back(log, device):
    (backup := log.with_name("rows.csv.7")).write_text(log.read_text())
    os.utime(backup, (0, 0))
    log.write_text(HEADER + lines(0, 40) + lines(50, 100))
    assert len(device.ids()) == 90
    log.write_text(HEADER + lines(100, 110))
    assert device.ids() == [*range(40), *range(50, 110)]


def test_bad_lines_in_a_rotated_file_block_nothing(log, device):
    append(log, "100,1..5,2,sit\n" + lines(101, 110) + "110,3\n" + lines(111, 120) + "120,0.1,2,wa")
    assert len(device.ids()) == 100 and "row 112" in device.faults[0]
    shift(log, packed=True)
    append(log, HEADER)
    assert device.ids() == [*range(100), *range(101, 110), *range(111, 120)] and not device.faults


def test_a_bad_line_that_is_deleted_clears(log, device):
    text = log.read_text()
    append(log, "100,1..5,2,sit\n")
    assert len(device.ids()) == 100 and device.faults
    log.write_text(text)
    assert len(device.ids()) == 100 and not device.faults


def test_a_file_that_is_locked_for_a_while_is_read_afterwards(log, device, monkeypatch):
    def locked(*_):
        raise PermissionError(13, "Permission denied")

    append(log, lines(100, 110))
    with monkeypatch.context() as patch:
        patch.setattr(type(log), "open", locked)
        device.look(20)
    assert len(device.faults) == 1 and "Permission denied" in device.faults[0]
    assert device.ids() == [*range(110)] and not device.faults


def test_a_typo_among_the_first_rows_is_no_column_of_words(log, device):
    log.write_text(HEADER + "100,oops,2,sit\n")
    assert len(device.ids()) == 100 and "'oops'" in device.faults[0]


def written(ids, **changes):
    rows = [cells(i) | {name: change(cells(i)) for name, change in changes.items()} for i in ids]
    return "".join(",".join(map(str, each)) + "\n" for each in [rows[0], *map(dict.values, rows)])


CORRECTIONS = {
    "a column is added": {"more": lambda row: row["id"] % 7},
    "a column is rescaled": {"x": lambda row: 3 * row["x"] + 1},
    "the labels are renamed": {"label": lambda row: row["label"] + "ing"},
    "all is rounded": {"x": lambda row: round(row["x"], 2), "y": lambda row: round(row["y"], 2)},
}


@pytest.mark.parametrize("slowly", [False, True])
@pytest.mark.parametrize("changes", CORRECTIONS)
def test_a_correction_replaces_the_rows(log, device, changes, slowly, caplog):
    caplog.set_level(logging.INFO)
    text = written(range(100), **CORRECTIONS[changes])
    log.write_text("")
    for piece in [text[i : i + 47] for i in range(0, len(text), 47)] if slowly else [text]:
        append(log, piece)
        device.look(2)
    assert device.ids() == [*range(100)] and "corrected" in caplog.text
    assert np.array_equal(row_hashes(as_table(device.given)), row_hashes(FollowedRows(log).read()))


def test_a_rewrite_that_starts_with_new_rows_is_no_rotation_in_the_end(log, device):
    log.write_text(HEADER + lines(100, 300))
    assert len(device.ids()) == 300
    device.restart()
    append(log, lines(10, 20))
    assert device.ids() == [*range(100, 300), *range(10, 20)]


@pytest.mark.parametrize(("start", "count"), [(0, 60), (59, 120), (55, 120)])
def test_the_same_span_of_time_is_a_correction(tmp_path, start, count):
    """An hour is lived twice in autumn, and that is no correction."""

    def write(first, ids):
        days = (np.datetime64("2024-01-01") + first + np.arange(60)).astype(str)
        rows = (f"{day},{lines(i, i + 1)}" for day, i in zip(days, ids, strict=True))
        (tmp_path / "rows.csv").write_text("date," + HEADER + "".join(rows))

    write(0, range(60))
    with Follower(tmp_path / "rows.csv") as device:
        write(start, range(60, 120))
        assert len(device.ids()) == count


@pytest.mark.parametrize("levels", [2, 5, 30])
@pytest.mark.parametrize("numbered", [False, True])
def test_rows_that_are_equal_by_chance_are_no_earlier_rows(tmp_path, levels, numbered):
    rng, path = np.random.default_rng(levels), tmp_path / "rows.csv"

    def text():
        rows = np.c_[
            np.arange(300) * numbered, rng.integers(levels, size=(300, 2)), rng.random(300) < 0.2
        ]
        return ["n,a,b,label\n", *(",".join(map(str, row)) + "\n" for row in rows)]

    path.write_text("".join(text()))
    with Follower(path) as device:
        for turn in range(2, 5):
            path.write_text("".join((rows := text())[:4]))
            device.look(2)
            append(path, "".join(rows[4:]))
            assert len(device.rows()) == 300 * turn
        path.write_text("".join(rows[:100] + rows[110:]))
        assert len(device.rows()) == 1190


def test_deleted_rows_leave_the_state_folder(log, device):
    cell = np.float64(cells(50)["x"]).tobytes()
    assert cell in device.stored()
    log.write_text(HEADER + lines(0, 50) + lines(51, 100))
    assert len(device.ids()) == 99 and cell not in device.stored()
    for each in device.state.iterdir():
        assert stat.S_IMODE(each.stat().st_mode) == 0o600


def test_a_file_that_is_put_back_doubles_nothing(log, device):
    for start in (100, 200, 0, 100):
        log.write_text(HEADER + lines(start, start + 100))
        device.look()
    assert sorted(device.ids()) == [*range(300)]


def test_columns_may_change_at_a_rotation(log, device):
    log.write_text(written(range(100, 200), more=lambda row: 1.5))
    assert np.isnan(device.rows().column("more")).tolist() == [True] * 100 + [False] * 100
    log.write_text(
        "label,X,id\n" + "".join("{label},{x},{id}\n".format(**cells(i)) for i in range(200, 300))
    )
    assert device.ids() == [*range(300)] and device.rows().names == ("id", "x")
    assert device.rows().column("x").tolist() == [cells(i)["x"] for i in range(300)]


def test_kept_rows_follow_new_options(log, device):
    log.write_text(HEADER + lines(100, 200))
    device.look()
    assert device.restart(ignore=["y"]).ids() == [*range(200)]
    assert np.float64(cells(5)["y"]).tobytes() not in device.stored()
    assert device.restart(label="x", ignore=["y"]).ids() == [*range(100, 200)]


def test_json_lines_with_half_a_first_line(tmp_path):
    def text(start, end):
        return "".join(
            json.dumps(cells(i) | {"rare": 1} if i == 3 else cells(i)) + "\n"
            for i in range(start, end)
        )

    append(path := tmp_path / "rows.jsonl", text(0, 50))
    with Follower(path) as device:
        append(path, text(50, 60) + '{"id": 60, "x"')
        shift(path, copy=True)
        append(path, ': 1, "y": 2, "label": "sit"}\n' + text(61, 70))
        device.look()
        append(path, text(70, 80))
        assert device.ids() == [*range(60), *range(61, 80)] and "rare" in device.rows().names


def test_an_archive_that_is_replaced_whole(tmp_path):
    def write(start, end):
        X = np.array([[i, cells(i)["x"]] for i in range(start, end)])
        np.savez(tmp_path / "rows.npz", X=X, y=X[:, 1] > 0)

    write(0, 50)
    with Follower(tmp_path / "rows.npz") as device:
        write(50, 100)
        assert len(device.rows()) == 100
        write(60, 120)
        assert device.restart().rows().numbers[:, 0].tolist() == [*range(50), *range(60, 120)]


def test_sparse_rows_may_widen(tmp_path):
    def text(start, end, column):
        return "".join(f"{i % 2} 1:{i} {column}:{cells(i)['x']}\n" for i in range(start, end))

    append(path := tmp_path / "rows.svm", text(1, 50, 2))
    with Follower(path) as device:
        append(path, text(50, 60, 2))
        shift(path)
        append(path, text(60, 70, 5))
        assert device.rows().numbers.shape == device.restart().rows().numbers.shape == (69, 6)


def test_groups_span_a_rotation(tmp_path):
    append(path := tmp_path / "rows.csv", written(range(30), who=lambda row: row["id"] // 20))
    with Follower(path, columns={"who": {"kind": "group"}}) as device:
        path.write_text(written(range(30, 60), who=lambda row: row["id"] // 20))
        assert np.bincount(device.rows().groups).tolist() == [20, 20, 20]


@pytest.mark.parametrize(("pattern", "first"), [("", 50), ("*.parquet", 0)])
def test_a_folder_of_parquet_parts_is_one_table(tmp_path, pattern, first):
    def write(start):
        rows = [cells(i) for i in range(start, start + 50)]
        columns = {name: Array(np.array([row[name] for row in rows])) for name in ("id", "x")}
        table = Table.from_pydict(columns | {"label": Array(np.arange(50) % 2)})
        write_parquet(table, folder / f"part-{start}.parquet")

    (folder := tmp_path / "parts").mkdir()
    write(0)
    write(50)
    with Follower(folder / pattern, state=tmp_path / "state") as device:
        write(100)
        assert device.ids() == [*range(150)]
        (folder / "part-0.parquet").unlink()
        assert device.ids() == [*range(first, 150)]


def test_a_restart_may_spell_the_path_otherwise(log, device, monkeypatch):
    device.stop()
    log.write_text(HEADER + lines(0, 50))
    monkeypatch.chdir(log.parent)
    device.path = log.relative_to(log.parent)
    assert device.restart().ids() == [*range(50)]


def test_max_rows_counts_across_rotations(log):
    with Follower(log, max_rows=150) as device:
        for start in (100, 200, 300):
            shift(log, packed=start > 100)
            append(log, HEADER + lines(start, start + 100))
            assert device.ids() == [*range(start - 50, start + 100)]
        assert device.restart(max_rows=1000).ids()[0] > 200


def test_an_append_writes_little(log, device):
    append(log, lines(100, 20_000))
    device.look()
    device.restart()
    wal = device.state / f"{KEPT_FILE}-wal"
    assert wal.stat().st_size < 3 * 4096
    for i in range(20_000, 20_040):
        append(log, lines(i, i + 1))
        device.look(1)
    assert wal.stat().st_size < 40 * 5 * 4096
    assert device.restart().ids() == [*range(20_040)]


def test_a_store_that_is_damaged_or_newer(log, device, caplog):
    device.stop()
    with sqlite3.connect(device.state / KEPT_FILE) as db:
        db.execute("PRAGMA user_version = 2")
    db.close()
    with pytest.raises(InputError, match="upgrade fedmocha"):
        device.restart()
    (device.state / KEPT_FILE).write_bytes(b"noise" * 1000)
    assert len(device.restart().ids()) == 100 and "damaged" in caplog.text


def test_rows_wait_in_memory_while_they_cannot_be_written(log, tmp_path):
    source = FollowedRows(log, state := tmp_path / "absent")
    source.read()
    log.write_text(HEADER + lines(100, 200))
    assert [len(rows) for _ in range(3) if (rows := source.poll())] == [200]
    state.mkdir()
    source.poll()
    source.close()
    with Follower(log, state) as again:
        assert len(again.given) == 200


@pytest.mark.parametrize("pattern", ["", "day-*.csv"])
def test_a_file_a_day(tmp_path, pattern):
    (folder := tmp_path / "logs").mkdir()
    append(folder / "notes.txt", "Not a table\n")
    append(folder / "day-0.csv", HEADER + lines(0, 50))
    with Follower(folder / pattern, state=folder / "state") as device:
        for day in range(1, 12):
            append(folder / f"day-{day - 1}.csv", lines(100 * day - 50, 100 * day))
            append(folder / f"day-{day}.csv", HEADER + lines(100 * day, 100 * day + 50))
            compress(folder / f"day-{day - 1}.csv")
            (folder / f"day-{day - 4}.csv.gz").unlink(missing_ok=True)
            if day not in (5, 6):
                assert (device.restart() if day == 7 else device).ids() == [*range(100 * day + 50)]
        assert not device.faults


def test_a_bad_file_in_a_folder_stops_no_other(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    append(folder / "a.csv", HEADER + lines(0, 50))
    append(folder / "b.csv", HEADER + lines(50, 60) + "60,1\n")
    with Follower(folder) as device:
        append(folder / "a.csv", lines(60, 70))
        assert len(device.ids()) == 60 and "b.csv: row 12" in device.faults[0]
        (folder / "b.csv").unlink()
        assert len(device.ids()) == 60 and not device.faults


@pytest.mark.parametrize("copy", [False, True])
def test_a_pattern_that_takes_in_the_siblings(log, copy):
    with gzip.open(log.with_name("rows.csv.2.gz"), "wt") as file:
        file.write(HEADER + lines(-100, 0))
    with Follower(log.with_name("rows.csv*")) as device:
        for start in (100, 200, 300):
            append(log, lines(start, start + 5))
            shift(log, copy=copy, packed=start == 200)
            append(log, HEADER * (not copy) + lines(start + 5, start + 100))
            assert sorted(device.ids()) == [*range(-100, start + 100)]
        assert sorted(device.restart().ids()) == [*range(-100, 400)]
