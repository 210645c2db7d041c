"""From a file's bytes to its text."""

import gzip
import subprocess
import sys

import numpy as np
import pytest

from fedmocha.core.errors import InputError
from fedmocha.device_agent.files.followed import FollowedRows
from fedmocha.tables import read_columns
from fedmocha.tables.declarations import private_columns
from fedmocha.tables.device import read_table
from fedmocha.tables.fleet import read_fleet
from fedmocha.tables.pieces import as_table

PLAIN = "x,label\n" + "1.0000000000000000000000,no\n" * 12_000


def rows_of(words):
    return "".join(f"{i / 7:.3f},{word}\n" for i, word in enumerate(words * 20))


@pytest.mark.parametrize("start", ["x,label\n", PLAIN], ids=["early", "late"])
@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("utf-8", ["Köln"]),
        ("utf-16-le", ["Köln"]),
        ("cp1252", ["µg/m³"]),
        ("cp1252", ["Málaga", "Logroño"]),
        ("cp1250", ["Wrocław", "Poznań", "Łódź"]),
        ("cp1251", ["да", "нет"]),
        ("gbk", ["正常", "故障"]),
        ("cp932", ["東京", "大阪", "正常", "異常"]),
    ],
)
def test_text_is_read_rightly_wherever_it_starts(tmp_path, start, encoding, words):
    (tmp_path / "a.csv").write_bytes((start + rows_of(words)).encode(encoding))
    assert np.asarray(read_table(tmp_path / "a.csv").target)[-len(words) :].tolist() == words


def test_a_named_encoding_is_for_the_files_that_are_not_utf8(tmp_path):
    text, fleet = "x,label\n" + rows_of(["Köln"]), tmp_path / "fleet"
    fleet.mkdir()
    (fleet / "a.csv").write_bytes(text.encode("cp850"))
    (fleet / "b.csv.gz").write_bytes(gzip.compress(text.encode("cp850")))
    (fleet / "c.csv").write_bytes(text.encode())
    (path := tmp_path / "columns.toml").write_text('encoding = "cp850"\n')
    tables = [*read_fleet(fleet, columns=path).values()]
    tables += [FollowedRows(fleet / "a.csv", columns=private_columns(path)).read()]
    assert [table.target.levels for table in tables] == [("Köln",)] * 4
    with pytest.raises(InputError, match="'latin-99' is not the name of an encoding"):
        read_columns({"encoding": "latin-99"})


def test_damaged_utf8_is_refused_at_its_row_and_spoils_one_private_cell(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("x,label\n1,Köln\n".encode() + b"\xff,no\n")
    with pytest.raises(InputError, match=r"row 3 is not utf-8.*encoding = "):
        read_table(path)
    table = read_table(path, columns=private_columns({"x": {"range": [0, 1]}}))
    assert np.asarray(table.target).tolist() == ["Köln", "no"] and np.isnan(table.numbers[1, 0])


@pytest.mark.parametrize(
    ("encoding", "start", "later"),
    [
        ("utf-8", "", ["Köln"]),
        ("gbk", rows_of(["正常", "故障"]), ["通"]),  # Alone, these two bytes would be UTF-8.
        ("cp1250", rows_of(["Győr"]), ["Wrocław", "Poznań", "Łódź"]),
    ],
    ids=["utf-8", "gbk", "cp1250"],
)
def test_appended_rows_are_read_as_the_whole_file_is(tmp_path, encoding, start, later):
    (path := tmp_path / "a.csv").write_bytes((PLAIN + start).encode(encoding))
    growing = FollowedRows(path)
    growing.read()
    with path.open("ab") as file:
        file.write(rows_of(later).encode(encoding) + "1,é".encode()[:-1])
    written = [line.split(",")[1] for line in (start + rows_of(later)).splitlines()]
    assert np.asarray(as_table(growing.poll()).target)[12_000:].tolist() == written


def test_ascii_and_utf8_do_not_load_chardet(tmp_path):
    (tmp_path / "a.csv").write_text("x,label\n1,no\n")
    (tmp_path / "b.csv").write_text("x,label\n1,Köln\n", encoding="utf-8")
    program = (
        "import sys; from fedmocha.tables.fleet import read_fleet; "
        "read_fleet(sys.argv[1]); sys.exit('chardet' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


@pytest.mark.parametrize(
    ("encoding", "word", "taken"),
    [("cp1252", "Genève", "Genève"), ("cp1250", "běh", "bìh"), ("cp1257", "įjungta", "ájungta")],
)
def test_a_guess_is_shown_with_the_key_that_overrules_it(tmp_path, caplog, encoding, word, taken):
    (path := tmp_path / "a.csv").write_bytes(("x,label\n" + rows_of([word])).encode(encoding))
    assert read_table(path, columns={"encoding": encoding}).target.levels == (word,)
    assert not caplog.records
    assert read_table(path).target.levels == (taken,)
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "`encoding = " in record.message
    assert f"read as cp1252, which gives '{taken}'" in record.message
