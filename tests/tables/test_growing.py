"""A file that is appended to reads as the same file would from scratch."""

import json

import numpy as np
import pytest

from fedmocha.core.errors import InputError
from fedmocha.data.row_hashes import row_hashes
from fedmocha.device_agent.files.followed import FollowedRows
from fedmocha.preprocessing.summary import fingerprint
from fedmocha.tables import builder, growing
from fedmocha.tables.device import read_table
from fedmocha.tables.pieces import Appended, as_table


def cells(i):
    return {"x": i / 8, "place": ["Zürich", "2", "home"][i % 3], "label": ["sit", "walk"][i % 2]}


STYLES = {
    "a.csv": ("x,place,label\n", lambda c: "{x},{place},{label}\n".format(**c), "utf-8"),
    "b.csv": (
        "Log\r\n\r\nx;place;label\r\n",
        lambda c: "{x:.4f};{place};{label}\r\n".format(**c).replace(".", ","),
        "cp1252",
    ),
    "c.tsv": ("x\tplace\tlabel\n", lambda c: "{x}\t{place}\t{label}\n".format(**c), "utf-8-sig"),
    "d.jsonl": ("", lambda c: json.dumps(c) + "\n", "utf-8"),
}


def append(path, text, encoding="utf-8"):
    with path.open("a", encoding=encoding, newline="") as file:
        file.write(text)


def log(path, rows):
    header, line, encoding = STYLES[path.name]
    append(path, header * (rows.start == 0) + "".join(line(cells(i)) for i in rows), encoding)


def settled(source):
    return next((as_table(table) for _ in range(6) if (table := source.poll()) is not None), None)


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize("start", [6, 3000])
def test_only_what_was_appended_is_read(tmp_path, monkeypatch, name, start):
    log(path := tmp_path / name, range(start))
    source = FollowedRows(path)
    assert len(source.read()) == start and source.poll() is None
    monkeypatch.setattr(growing, "read_newest", None)
    for rows in (
        range(start, start + 1),
        range(start + 1, start + 2),
        range(start + 2, start + 40),
    ):
        log(path, rows)
        grown, fresh = source.poll(), read_table(path)
        assert isinstance(grown, Appended) and len(grown) == rows.stop
        assert np.array_equal(row_hashes(grown.rows), row_hashes(fresh)[rows.start :])
    assert np.array_equal(row_hashes(as_table(grown)), row_hashes(fresh))


def test_a_grown_table_has_the_fingerprint_of_its_file(tmp_path):
    """Though another label has become the commonest."""
    append(path := tmp_path / "a.csv", "x,label\n" + "1,sit\n2,sit\n3,walk\n" * 3)
    source = FollowedRows(path)
    source.read()
    append(path, "4,walk\n" * 4)
    assert fingerprint(as_table(source.poll()), b"") == fingerprint(read_table(path), b"")


def test_half_a_row_waits_for_its_end(tmp_path):
    log(path := tmp_path / "a.csv", range(20))
    source = FollowedRows(path)
    source.read()
    append(path, "7,home,wa")
    assert settled(source) is None
    append(path, "lk\n")
    assert np.asarray(settled(source).target)[20:].tolist() == ["walk"]


def test_a_start_in_the_middle_of_a_row_or_without_a_last_line_end(tmp_path):
    log(path := tmp_path / "d.jsonl", range(20))
    append(path, '{"x": 1, "place": "home", "la')
    assert len(FollowedRows(path).read()) == 20
    append(path, 'bel": "sit"}')
    source = FollowedRows(path)
    assert len(source.read()) == 21
    append(path, "\n" + json.dumps(cells(1)) + "\n")
    assert len(settled(source)) == 22


def test_a_typo_is_named_by_its_row_and_mending_it_is_noticed(tmp_path):
    log(path := tmp_path / "a.csv", range(2000))
    source = FollowedRows(path)
    source.read()
    append(path, "1..5,home,sit\n")
    with pytest.raises(InputError, match="row 2002, column 'x'"):
        source.poll()
    assert source.poll() is None
    path.write_bytes(path.read_bytes().replace(b"1..5", b"1.25").replace(b"\n100.0,", b"\n777.0,"))
    assert np.array_equal(row_hashes(settled(source)), row_hashes(read_table(path)))
    path.unlink()
    with pytest.raises(InputError, match="cannot read"):
        settled(source)


@pytest.mark.parametrize("appends", [False, True])
def test_an_edit_that_keeps_the_length_is_found(tmp_path, monkeypatch, appends):
    """At once, or else a block at each look, so that an append does not read the whole file."""
    monkeypatch.setattr(growing, "_BLOCK", 1024)
    log(path := tmp_path / "a.csv", range(2000))
    source = FollowedRows(path)
    source.read()
    path.write_bytes(path.read_bytes().replace(b"\n100.0,", b"\n777.0,"))
    if appends:
        log(path, range(2000, 2005))
        assert len(source.poll().rows) == 5
    looks = path.stat().st_size // 1024 + 2 if appends else 2
    (table,) = filter(None, [source.poll() for _ in range(looks)])
    assert np.array_equal(row_hashes(table), row_hashes(read_table(path)))


@pytest.mark.parametrize("cap", [None, 150])
def test_a_long_file_grows_too(tmp_path, monkeypatch, cap):
    monkeypatch.setattr(builder, "PIECE_ROWS", 50)
    log(path := tmp_path / "d.jsonl", range(30_000))
    source = FollowedRows(path, max_rows=cap)
    assert (source.read().whole is None) == bool(cap)
    for start in (30_000, 30_010):
        log(path, range(start, start + 10))
        table = as_table(source.poll())
        rows = table.whole(None) if table.whole else table
        assert np.array_equal(row_hashes(rows), row_hashes(read_table(path))[-(cap or 10**6) :])
