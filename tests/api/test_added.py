"""A call that is accepted has stored its rows, once, and the folder still opens."""

import random
import subprocess
import sys
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
from scipy.sparse import csr_array

from fedmocha.api import Device, FedmochaError, InputError
from fedmocha.api.added import AddedRows
from fedmocha.storage.journal import Journal, erase_journal
from fedmocha.tables.arrays import as_rows, assemble
from fedmocha.tables.pieces import as_table

CELLS = {
    "fa": [0.5, 1 / 3, 2, True, None, "n/a", np.inf, "high"],
    "kind": ["walk", "Walk", "run", None, "", 7, 0.1234567890123, "7"],
    "when": ["2024-03-01 10:00", "2024-03-02 11:00", "2024-03-03", None, "soon", "13/01/2024"],
    "v": [[0.5, 1.0], [2.0, 3.0], None, [], [1.0], "[0.5, 1.5]", 4.0],
    "acc": [{"x": 1.0}, {"X": 2.0}, None, {"x": 1, "y": "far"}, {}, 5],
}
LABELS = [["a", "b", None, "A", 1], [0, 1, None, 2.5, "b", np.inf]]


def opened(folder, max_rows=None):
    return closing(AddedRows(folder, None, (), None, max_rows, private=False))


def ids(table):
    return [] if table is None else as_table(table).column("id").astype(int).tolist()


def numbered(numbers):
    return [{"id": i, "fa": i % 7} for i in numbers], [i % 2 for i in numbers]


def add_in_chunks(added, numbers, size):
    for start in range(0, len(numbers), size):
        added.add(*numbered(numbers[start : start + size]))
        added.poll()


def odd_call(luck, first_id, labels):
    def pick(cells):
        return luck.choice(cells[: luck.choice([2, 3, len(cells)])])

    names = [luck.choice([name, name.title()]) for name in CELLS if luck.random() < 0.7]
    rows = [
        {"id": first_id + i} | {n: pick(CELLS[n.lower()]) for n in names if luck.random() < 0.9}
        for i in range(luck.choice([1, 1, 2, 6]))
    ]
    return rows, [pick(labels) for _ in rows]


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 600), marks=pytest.mark.slow)])
def test_random_calls_are_stored_once_or_refused_whole(tmp_path, seeds):
    refused = 0
    for seed in seeds:
        (folder := tmp_path / str(seed)).mkdir()
        luck = random.Random(seed)
        most, labels, calls, stored = luck.choice([None, None, 9]), luck.choice(LABELS), [], []
        for _ in range(3):
            with opened(folder, most) as added:
                latest = added.read()
                for call in calls if luck.random() < 0.5 else ():
                    added.add(*call)
                for _ in range(8):
                    rows, given = call = odd_call(luck, len(stored), labels)
                    try:
                        added.add(*call)
                        calls.append(call)
                        stored += zip([row["id"] for row in rows], given, strict=True)
                    except InputError:
                        refused += 1
                    if luck.random() < 0.5:
                        latest = added.poll() or latest
                latest = added.poll() or latest
                kept = stored[-(most or len(stored)) :]
                wanted = [i for i, label in kept if label is not None]
                if wanted and np.inf not in dict(kept).values():
                    assert ids(latest) == ids(added.read()) == wanted, seed
    assert 0 < refused < 12 * len(seeds)


def test_another_spelling_is_the_same_column_and_a_first_label_may_be_empty(tmp_path):
    with opened(tmp_path) as added:
        added.add({"fa": 0, "v": None, "kind": None}, None)
        assert added.poll() is None
        added.add({"Fa": 1, "V": [1, 2], "kind": "x"}, "walk")
        added.add({"fa": 2, "v": [3, 4], "Kind": "y"}, "sit")
    with opened(tmp_path) as added:
        table = added.read()
        assert (table.names, list(table.text)) == (("fa", "V[0]", "V[1]"), ["kind"])
        assert table.numbers.tolist() == [[1, 1, 2], [2, 3, 4]]
        assert np.array(table.target).tolist() == ["walk", "sit"]
        with pytest.raises(InputError, match="lists of 3 in 'v'"):
            added.add({"fa": 2, "v": [3, 4, 5]}, "sit")


@pytest.mark.parametrize(
    "cells",
    [
        [{"fa": 1.0}, {"Fa": 2.0}, {"FA": 3.0}],
        [{"when": "2024-03-01"}, {"when": "soon"}, {"when": "2024-03-02"}],
    ],
)
def test_a_folder_that_took_rows_unchecked_opens(tmp_path, cells):
    with closing(Journal(tmp_path)) as journal:
        for i, row in enumerate(cells):
            journal.append(assemble(as_rows({"id": i} | row), [i % 2], ""))
    with Device(tmp_path, name="d", insecure=True, coordinator="127.0.0.1:1") as device:
        device.add({"id": 3} | cells[0], 1)
    with opened(tmp_path) as added:
        table = added.read()
        assert ids(table) == [0, 1, 2, 3] and len(table.names) + len(table.text) == 2


@pytest.mark.parametrize("most", [None, 40])
@pytest.mark.parametrize("count", [1, 3, 300])
def test_a_replay_in_any_chunks_adds_only_what_is_new(tmp_path, count, most):
    for more, size in enumerate([7, 300, 2, 45]):
        with opened(tmp_path, most) as added:
            before = ids(added.read())
            add_in_chunks(added, range(count // 2), size)  # It crashes here.
            assert not more or ids(added.read()) == before
        if not more:
            (tmp_path / "rows.db").unlink()
        with opened(tmp_path, most) as added:
            add_in_chunks(added, range(count + more), size)
            assert ids(added.read()) == list(range(count + more))[-(most or 999) :]


@pytest.mark.parametrize("size", [1, 4, 99])
@pytest.mark.parametrize(
    ("again", "new"),
    [
        ([*range(10), 50, 11], [50, 11]),
        ([0, 1, 50], [0, 1, 50]),  # The same by chance.
        (range(1, 20), range(1, 20)),
        ([*range(20), *range(20)], range(20)),
        ([50, *range(20)], [50, *range(20)]),
    ],
)
def test_anything_else_is_new(tmp_path, again, new, size):
    with opened(tmp_path) as added:
        added.add(*numbered(range(20)))
    with opened(tmp_path) as added:
        add_in_chunks(added, again, size)
        assert ids(added.read()) == [*range(20), *new]


def test_a_sensor_at_rest_is_no_replay(tmp_path):
    for last in (1, 2):
        with opened(tmp_path) as added:
            add_in_chunks(added, [0] * 9 + [last], 1)
            assert len(added.read()) == 10 * last


@pytest.mark.parametrize("form", [np.float32, csr_array])
def test_a_long_history_is_known_from_either_start_and_where_it_breaks_off(tmp_path, form):
    x, y = np.arange(1.0, 10_001).reshape(-1, 2), np.arange(5000) % 2
    with opened(tmp_path, 100) as added:
        added.add(form(x), y)
        added.poll()
    for cuts in ([0, 1, 1500, 4950, 5000], [4900, 4903, 5000]):
        with opened(tmp_path, 100) as added:
            added.read()
            for start, end in pairwise(cuts):
                added.add(form(x[start:end]), y[start:end])
                assert added.poll() is None
    with opened(tmp_path, 100) as added:
        added.add(form(x[:3001]), y[:3001])
        for row in -x[:20]:
            added.add(form(row[None]), 1)
        assert (added.read().column("x0") < 0).sum() == 20


@pytest.mark.parametrize("by", ["itself", "another process"])
def test_forgetting_leaves_nothing_in_memory_or_on_the_disk(tmp_path, by):
    def traces():
        # Not from this process, which would lose SQLite's locks by closing the file.
        return subprocess.run(["grep", "-rq", "secret", tmp_path]).returncode == 0

    with opened(tmp_path, 50) as added:
        for i in range(99):
            added.add({"id": i, "note": f"secret {i}"}, "secret")
            added.poll()
        assert traces()
        if by == "itself":
            erase_journal(tmp_path)
        else:
            script = f"from {erase_journal.__module__} import *; erase_journal(Path())"
            subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        assert not traces()
        left = added.poll()
        assert (len(left), left.text["note"].levels) == (0, ())
        added.add(*numbered([0]))
        assert erase_journal(tmp_path)
        added.add(*numbered([1, 2]))
        assert ids(added.poll()) == [1, 2] and not traces()


def test_a_lower_max_rows_holds_from_the_next_poll_and_on_the_disk(tmp_path):
    with opened(tmp_path) as added:
        add_in_chunks(added, range(30), 30)
        added.max_rows = 10
        assert ids(added.poll()) == list(range(20, 30)) and added.poll() is None
    with opened(tmp_path) as added:
        add_in_chunks(added, range(31), 4)
        assert ids(added.read()) == list(range(20, 31))


def test_a_batch_that_cannot_be_stored_changes_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise FedmochaError("the disk is full")

    with opened(tmp_path) as added:
        added.add(*numbered(range(9)))
    with opened(tmp_path) as added:
        added.add(*numbered(range(6)))
        with monkeypatch.context() as patch, pytest.raises(FedmochaError, match="full"):
            patch.setattr(Journal, "append", full)
            added.add(*numbered(range(6, 12)))
        added.add(*numbered(range(6, 12)))
        assert ids(added.read()) == list(range(12))
