"""Ordinary files and folders beyond a plain CSV."""

import bz2
import gzip
import json
import lzma
import uuid
import zipfile

import numpy as np
import pytest
import scipy.io
import xlsxwriter
from arro3.core import Array, DataType, Field, list_array, struct_array

from fedmocha.core.errors import InputError
from fedmocha.tables.device import read_table
from fedmocha.tables.fleet import read_fleet
from support.tables import contents, parquet, schema_of

ROWS = "°c,city,label\n1.5,Köln,€\n2.5,José,no\n"
EXPECTED = {"°c": [1.5, 2.5], "city": ["Köln", "José"], "target": ["€", "no"]}


@pytest.fixture
def save(tmp_path):
    def save(text, name="a.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return save


def test_compressed_files_name_their_devices(save, tmp_path):
    for ending, module in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        save(module.compress(ROWS.encode()), f"{ending}.1.csv.{ending}")
    for name in ("zip.1.csv.zip", "backup.zip"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("rows.csv", ROWS)
    fleet = {name: contents(table) for name, table in read_fleet(tmp_path).items()}
    assert fleet == dict.fromkeys(["bz2.1", "gz.1", "xz.1", "zip.1"], EXPECTED)


def test_a_compressed_file_that_is_cut_short_or_endless(save):
    with pytest.raises(InputError, match=r"cannot read .*a\.csv\.gz"):
        read_table(save(gzip.compress(ROWS.encode())[:-9], "a.csv.gz"))
    with pytest.raises(InputError, match="would unpack"):
        read_table(
            save(gzip.compress(b"a,label\n") + gzip.compress(b"1,1\n" * 2**18) * 1000, "a.csv.gz")
        )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8"])
def test_encodings(save, encoding):
    assert contents(read_table(save(ROWS.encode(encoding)))) == EXPECTED
    late = "a,label\n" + "1.0000000,no\n" * 12_000 + "2,café"
    assert read_table(save(late.encode(encoding))).target.levels == ("no", "café")


def test_a_subfolder_is_a_device_where_no_table_lies_beside_it(save, tmp_path):
    for name in ("p10/acc.csv", "p2/acc.csv", "p2/notes.txt", ".git/a.csv", "plot.png"):
        save(ROWS, name)
    assert list(read_fleet(tmp_path)) == ["p2", "p10"]
    save(ROWS, "p2/gyro.csv")
    with pytest.raises(InputError, match=r"several tables, 'acc\.csv', 'gyro\.csv'"):
        read_fleet(tmp_path)


@pytest.mark.parametrize(
    "units",
    ["degC,m/s,kWh\nAvg,Avg,Tot\n", "[°C],,\n", "(°C),(m/s),-\n", "a,b,label\n", "-,-,\n", ""],
)
def test_units_under_the_header_are_passed_over(save, units):
    table = read_table(save(f"TOA5,site\na,b,label\n{units}1,2,3\n4,5,6\n7,8,9\n"))
    assert contents(table) == {"a": [1, 4, 7], "b": [2, 5, 8], "target": [3, 6, 9]}
    assert table.unlabelled == 0


def test_a_bad_first_row_is_not_taken_for_units(save):
    with pytest.raises(InputError, match="row 2, column 'a': 'err'"):
        read_table(save("a,b,label\nerr,err,sit\n1.5,2,sit\n4.5,5,run\n7.5,8,sit\n"))


def test_a_missing_header_is_named_and_adding_one_is_enough(save):
    rows = "1,walk,1.29,9.59;\n1,sit,0.07,10.12;\n"
    for options in ({}, {"device_column": "user"}):
        with pytest.raises(InputError, match=r"has no header.*names the 4 columns"):
            read_fleet(save(rows, "raw.txt"), **options)
    fleet = read_fleet(save("user,label,x,z\n" + rows, "raw.txt"), device_column="user")
    assert contents(fleet["1"])["z"] == [9.59, 10.12]


@pytest.mark.parametrize("other", ["7", "0.5"])
def test_ticked_boxes_are_not_decimals(save, other):
    cells = ["2", "3", "1,3", "1", "2,3", ""]
    path = save("a,b,label\n" + "".join(f'"{cell}",{other},1\n' for cell in cells))
    assert contents(read_table(path))["a"] == cells


def test_ticked_boxes_are_scored_as_they_were_learned(save):
    schema = schema_of(read_table(save("a,label\n" + '3,0\n"1,3",1\n' * 2)))
    table = read_table(save('a\n"1,3"\n'), need_target=False, schema=schema)
    assert table.text["a"].levels == ("1,3",)


def test_quoted_decimal_commas_stay_numbers(save):
    path = save('a,b,label\n"1,3","0,5",1\n3,"2,25",0\n')
    assert contents(read_table(path))["a"] == [1.3, 3]


@pytest.mark.parametrize("mark", ["--", "UNK", "-", "unknown", "unavailable", "."])
def test_a_mark_among_numbers_is_an_empty_cell(save, mark):
    table = read_table(save("a,label\n" + f"{mark},0\n1,1\n0,{mark}\n" * 3))
    assert contents(table) == {"a": [None, 1] * 3, "target": [0, 1] * 3}
    assert table.unlabelled == 3


def test_marks_among_words(save):
    path = save("a,b,label\n-,UNK,sit\n+,UNK,run\n+,UNK,UNK\n")
    assert contents(read_table(path)) == {
        "a": ["-", "+"],
        "b": [None] * 2,
        "target": ["sit", "run"],
    }
    assert len(read_table(path, columns={"label": {"values": ["sit", "run", "UNK"]}})) == 3


def test_json_lines(save):
    records = [
        {"acc": {"x": 1.125}, "on": True, "label": "a"},
        {"label": "b", "late": "2,5", "acc": {"x": None}, "on": False},
    ]
    text = "\n\n".join(map(json.dumps, records))
    assert contents(read_table(save(text, "a.jsonl"))) == {
        "acc.x": [1.125, None],
        "on": [1, 0],
        "late": [None, 2.5],
        "target": ["a", "b"],
    }
    with pytest.raises(InputError, match="row 4 is not one JSON object"):
        read_table(save(text + "\n[1]", "a.jsonl"))


def test_a_spark_folder_is_one_table(save, tmp_path):
    parquet(tmp_path / "part-00000-f3.snappy.parquet", who=["a", "b"], x=[1, 2], label=[0, 1])
    parquet(tmp_path / "part-00001-f3.snappy.parquet", label=[1], x=[3], who=["a"])
    save("", "_SUCCESS")
    save("", "_temporary/part-00002.parquet")
    fleet = read_fleet(tmp_path, device_column="who")
    assert contents(fleet["a"]) == {"x": [1, 3], "target": [0, 1]}
    assert len(read_table(tmp_path)) == 3
    with pytest.raises(InputError, match="is one table"):
        read_fleet(tmp_path)


@pytest.mark.parametrize("device_column", [None, "site"])
def test_partitions_are_columns(tmp_path, device_column):
    for i, folder in enumerate(
        ["site=St%20Ann/year=2020", "site=St%20Ann/year=2021", "site=007/year=2021"]
    ):
        parquet(tmp_path / folder / "f3-0.parquet", x=[i], label=[1])
    fleet = read_fleet(tmp_path, device_column=device_column)
    assert list(fleet) == ["007", "St Ann"]
    assert contents(fleet["St Ann"]) == {"x": [0, 1], "year": [2020, 2021], "target": [1, 1]}


def test_a_pandas_index_is_left_out_unless_it_is_asked_for(tmp_path):
    index = {"pandas": json.dumps({"index_columns": ["id"]})}
    path = parquet(tmp_path / "a.parquet", index, x=[1, 2], label=[0, 1], id=[5, 9])
    assert read_table(path).names == ("x",)
    assert read_table(path, columns={"id": {"kind": "number"}}).names == ("x", "id")
    assert list(read_fleet(path, device_column="id")) == ["5", "9"]


def test_words_in_a_mat(tmp_path):
    path, X, words = tmp_path / "a.mat", np.eye(2), np.array(["sit", "walk"], object)
    names = np.array(["u", "vw"], object)
    scipy.io.savemat(path, {"X": X, "y": words, "task": ["ann", "bo"], "features": names})
    assert contents(read_fleet(path)["bo"]) == {"u": [0], "vw": [1], "target": ["walk"]}
    cells = np.empty((2, 2), object)
    for i in range(2):
        cells[0, i], cells[1, i] = X, words
    scipy.io.savemat(path, {"X": cells[0], "Y": cells[1]})
    assert np.asarray(read_fleet(path)["2"].target).tolist() == ["sit", "walk"]


def test_merged_cells_hold_for_each_of_their_rows(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.merge_range("B1:E1", "A title")
        for cells, text in {
            "B2:B3": "who",
            "C2:D2": "Speed",
            "E2:E3": "label",
            "B4:B5": "ann",
        }.items():
            sheet.merge_range(cells, text)
        for row, cells in enumerate([["x", "y"], [1, 2, 0], [3, 4, 1]], 2):
            sheet.write_row(row, 2, cells)
        sheet.write_row("B6", ["bo", 5, None, 1])
    fleet = read_fleet(tmp_path / "a.xlsx", device_column="who")
    assert contents(fleet["ann"]) == {"x": [1, 3], "y": [2, 4], "target": [0, 1]}
    assert contents(fleet["bo"]) == {"x": [5], "y": [None], "target": [1]}


@pytest.mark.parametrize("stored", ["", 0, 4])
def test_a_formula_needs_its_stored_value(tmp_path, stored):
    path = tmp_path / "a.xlsx"
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write_row("A1", ["a", "label", "twice"])
        sheet.write_row("A2", [2, 1])
        sheet.write_formula("C2", "=A2*2", None, stored)
    assert read_table(path, ignore=["twice"]).names == ("a",)
    if stored:
        assert contents(read_table(path))["twice"] == [4]
    else:
        with pytest.raises(InputError, match="row 2, column 'twice': a formula has no stored"):
            read_table(path)


def test_a_password_is_named(save):
    locked = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + "EncryptedPackage".encode("utf-16-le")
    with pytest.raises(InputError, match="has a password"):
        read_table(save(locked, "a.xlsx"))


@pytest.mark.parametrize(
    "second",
    [
        'Your ward,Did it help?,Any remarks\n"{""Id"":1}","{""Id"":2}","{""Id"":3}"\n',
        "Response,Response,Open-Ended Response\n",
        "",
    ],
)
def test_a_surveys_questions_under_the_header_are_passed_over(save, second):
    rows = "".join(f"{'AB'[i % 2]},{['yes', 'no'][i % 3 > 0]},remark {i}\n" for i in range(12))
    table = read_table(save(f"Q1,label,Q3\n{second}{rows}"))
    assert (len(table), set(table.target.levels)) == (12, {"yes", "no"})


def test_nested_parquet_columns(tmp_path):
    parts = [Array([1.5, 2.5], DataType.float64()), Array(["a", "b"], DataType.string())]
    fields = [Field(n, part.type, nullable=False) for n, part in zip("xk", parts, strict=True)]
    absent = Array([False, True], DataType.bool())
    ids = [uuid.UUID(int=i) for i in (1, 2)]
    path = parquet(
        tmp_path / "a.parquet",
        acc=struct_array(parts, fields=fields, mask=absent),
        id=Array([each.bytes for each in ids], DataType.binary()).cast(DataType.binary(16)),
        tags=list_array(Array([0, 2, 2], DataType.int32()), parts[1]),
        label=[0, 1],
    )
    assert contents(read_table(path)) == {
        "acc.x": [1.5, None],
        "acc.k": ["a", ""],
        "id": list(map(str, ids)),
        "tags": ['["a", "b"]', "[]"],
        "target": [0, 1],
    }
    assert set(contents(read_table(path, ignore=["acc", "tags"]))) == {"id", "target"}
