"""One table, as people and programs save it."""

import datetime
import re

import numpy as np
import pytest
from arro3.core import Array, DataType

from fedmocha.core.errors import InputError
from fedmocha.tables.cells import read_cells
from fedmocha.tables.device import read_table
from fedmocha.tables.numbers import parse_number
from support.processes import fedmocha
from support.tables import contents, parquet, workbook

CLEAN = "age,pay,city,label\n34,1250.5,Köln,yes\n51,-0.25,New York,no\n28,,Köln,yes\n"
EXPECTED = {
    "age": [34, 51, 28],
    "pay": [1250.5, -0.25, None],
    "city": ["Köln", "New York", "Köln"],
    "target": ["yes", "no", "yes"],
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SPELLINGS = {
    "clean": CLEAN,
    "byte-order mark and Windows line ends": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1250", "1.250"),
    "thousands spaces": EUROPEAN.replace("1250", "1\u202f250"),
    "thousands commas": CLEAN.replace("1250.5", '"$1,250.50"'),
    "declared separator": "sep=;\n" + EUROPEAN,
    "title and notes": "Readings, all of them\n\nlabel,export 3\n" + CLEAN,
    "groups above the header": "person,,place,\n" + CLEAN,
    "empty rows": CLEAN.replace("no\n", "no\n\n  \n,,,\n") + ",,,\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "capitals in the header": CLEAN.replace("age,pay,city,label", "AGE,Pay,City,LABEL"),
    "other order": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()),
    "row names": "," + CLEAN.strip().replace("\n", "\n7,"),
    "numpy's header": "# " + CLEAN,
    "separate accent, capitals": CLEAN.replace(",,Köln,yes", ",,KO\u0308LN,Yes"),
    "accountant's minus": CLEAN.replace("-0.25", "(0.25)"),
    "per cent": CLEAN.replace("-0.25", "−25%"),
    **{f"empty as {mark}": CLEAN.replace(",,", f",{mark},") for mark in ("NA", "?", "nan", "None")},
}
FAULTS = {
    "stray word": (CLEAN.replace("51", "old"), "row 3, column 'age': 'old' is not a number"),
    "Python's underscore": (CLEAN.replace("51", "5_1"), "row 3, column 'age': '5_1'"),
    "infinity": (CLEAN.replace("51", "inf"), "row 3, column 'age': inf is past the limit"),
    "no labels": ("a,label\n1,\n2,NA\n", "no row has a label in 'label'"),
    "cut short": (CLEAN[:-10], "row 4, which starts with '28', does not fit"),
    "cell too many": (CLEAN + "1,2,Köln,no,5\n", "row 5, which starts with '1', does not fit"),
    "open quote": (CLEAN.replace(",no", ',"no'), "row 3: .* quote"),
    "thousand or one": ('a,label\n7,1\n"1,250",2\n', "row 3, column 'a': .* 1250 or 1.25"),
    "one or thousand": ("a;label\n1.250;1\n", "row 2, column 'a': .* 1.25 or 1250"),
    "both marks": ("a;label\n0,5;1\n1,5;1\n2.5;1\n", "row 4, .* whose decimal mark is ','"),
    "units in cells": ("a,label\n1.5 kg,1\n2 kg,0\n", "row 2, column 'a': '1.5 kg'"),
    "totals": ("city,a,label\nRome,1,2\nTotal,1,2\n", "row 3 looks like a row of totals"),
    "no target": (
        CLEAN.replace("label", "y"),
        "`label=`. Its columns are 'age', 'pay', 'city', 'y'",
    ),
    "same name twice": (CLEAN.replace("pay", "Age"), "two columns are called 'Age'"),
    "no name": (CLEAN.replace("pay", ""), "row 2: column 2 has a value and no name"),
    "header alone": ("a,label\n", "a header and no rows"),
    "label alone": ("label\n1\n", "no columns to learn from"),
    "nothing": (" \n", "is empty"),
}


@pytest.fixture
def save(tmp_path):
    def save(text, name="phone.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return save


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_clean_table(save, spelling):
    assert contents(read_table(save(SPELLINGS[spelling]))) == EXPECTED


@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_names_the_file_and_the_place(save, fault):
    text, message = FAULTS[fault]
    with pytest.raises(InputError, match=rf"phone\.csv.*{message}"):
        read_table(save(text))


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "npz", "mat", "svm"])
def test_a_damaged_or_missing_file_is_bad_input(save, tmp_path, suffix):
    for path in (save(b"PK\xff\x00" * 99, f"bad.{suffix}"), tmp_path / f"absent.{suffix}"):
        with pytest.raises(InputError, match=re.escape(path.name)):
            read_table(path)


def test_a_damaged_parquet_footer_is_one_line_and_prints_nothing(save, capfd):
    footer = b"\xff" * 40
    path = save(b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1", "bad.parquet")
    with pytest.raises(InputError, match="is damaged"):
        read_table(path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("cell", ["1,23,4", "1.2.3", "--1", "(1", "1-2", "3G", ".", "12 34", "1/2"])
def test_near_numbers_are_not_numbers(cell):
    assert parse_number(cell, ".") is None
    assert parse_number(cell, ",") is None


def test_a_fault_far_down_a_long_file_is_found_at_its_row(save):
    rows = ["1.5,0"] * 40_000
    rows[33_333] = "oops,0"
    with pytest.raises(InputError, match="row 33335, column 'a'"):
        read_table(save("\n".join(["a,label", *rows])))


def test_a_few_kinds_may_mix_numbers_and_words(save):
    table = read_table(save("doors,label\n" + "2,1\n4.0,1.0\nmore,0\n4,0\n" * 2))
    assert contents(table) == {"doors": ["2", "4", "more", "4"] * 2, "target": [1, 1, 0, 0] * 2}


def test_label_and_ignore_pick_columns_in_any_case(save):
    table = read_table(save(CLEAN.replace("-0.25", "oops")), label="CITY", ignore=["Pay", "label"])
    assert contents(table) == {"age": EXPECTED["age"], "target": EXPECTED["city"]}
    with pytest.raises(InputError, match="no column 'pya' to `ignore=`"):
        read_table(save(CLEAN), ignore=["pya"])


SHEET = [["age", "pay", "city", "label"], *zip(*EXPECTED.values(), strict=True)]


def test_the_table_is_found_in_a_workbook(tmp_path):
    title = [["Exported", datetime.date(2020, 1, 2)], []]
    path = workbook(tmp_path / "a.xlsx", notes=[["See the next sheet"]], rows=title + SHEET, no=[])
    assert contents(read_table(path)) == EXPECTED


def test_two_sheets_of_rows_are_not_chosen_between(tmp_path):
    with pytest.raises(InputError, match="'May', 'June'"):
        read_table(workbook(tmp_path / "a.xlsx", May=SHEET, June=SHEET))


def test_a_workbook_error_gives_the_row_that_excel_shows(tmp_path):
    with pytest.raises(InputError, match="row 6, column 'age'"):
        read_table(workbook(tmp_path / "a.xlsx", rows=[*SHEET, ["old", 1, "Köln", "no"]]))


@pytest.mark.parametrize(("text", "number"), [("2,5", 2.5), ("1.250,5", 1250.5), ("7", 7)])
def test_a_text_cell_does_not_change_a_workbooks_numbers(tmp_path, text, number):
    rows = [["t", "label"], [20.125, 1.125], [text, 0.5], [1e-7, 2]]
    table = read_table(workbook(tmp_path / "a.xlsx", rows=rows))
    assert contents(table) == {"t": [20.125, number, 1e-7], "target": [1.125, 0.5, 2]}


def test_parquet_values_keep_their_types(tmp_path):
    kinds = DataType.dictionary(DataType.int32(), DataType.float64())
    path = parquet(
        tmp_path / "a.parquet",
        code=["007", "1,250"],
        price=Array([20.125, 1.25], DataType.float64()).cast(DataType.decimal128(9, 3)),
        dose=Array([1.125, 2.0], DataType.float64()).cast(kinds),
        label=["01", "2,5"],
    )
    assert contents(read_table(path)) == {
        "code": ["007", "1,250"],
        "price": [20.125, 1.25],
        "dose": [1.125, 2],
        "target": ["01", "2,5"],
    }


def test_parquet_columns_of_every_usual_type(tmp_path):
    kinds = DataType.dictionary(DataType.int32(), DataType.string())
    columns = {
        "age": Array(EXPECTED["age"], DataType.int16()),
        "pay": Array(EXPECTED["pay"], DataType.float32()),
        "city": Array(EXPECTED["city"], DataType.string()).cast(kinds),
        "member": Array([True, None, False], DataType.bool()),
        "label": Array(EXPECTED["target"], DataType.string()),
        "__index_level_0__": Array([4, 5, 6], DataType.int64()),
    }
    parquet(tmp_path / "a.parquet", **columns)
    expected = EXPECTED | {"member": [1, None, 0]}
    assert contents(read_table(tmp_path / "a.parquet")) == expected


@pytest.mark.parametrize("name", ["a.svm", "a.txt"])
def test_svmlight_stays_sparse(save, name):
    table = read_table(save("# made by hand\n+1 3:0.5 1:2\n\n-1 900000:1 # far\n-1\n", name))
    assert (table.numbers.shape, table.numbers.nnz) == ((3, 900_001), 3)
    assert table.numbers[[0, 0, 1], [1, 3, 900_000]].tolist() == [2, 0.5, 1]
    assert table.target.tolist() == [1, -1, -1]


@pytest.mark.parametrize("row", ["1 2:x", "1 -2:1", "1 99999999999:1", "1 2:1 2:3", "1 2:inf"])
def test_a_bad_svmlight_row_is_named(save, row):
    with pytest.raises(InputError, match="row 2"):
        read_table(save(f"1 1:1\n{row}\n", "a.svm"))


def test_pickled_arrays_are_not_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", X=np.ones((2, 2)), y=np.array(["a", None]))
    with pytest.raises(InputError, match="Python objects"):
        read_table(tmp_path / "a.npz")


def test_cells_come_with_their_row_numbers(save):
    assert read_cells(save("a; b\n\n1,5;x\n")) == [(1, ["a", "b"]), (3, ["1,5", "x"])]


def test_nuls_from_a_power_cut_are_named_in_a_file_that_arrow_reads(tmp_path):
    """In a process of its own, which Arrow would abort."""
    lines = [f"{row}.5,{row % 2}\n" for row in range(20_000)]
    lines[10_000] = "\0" * 8 + lines[10_000]
    (tmp_path / "rows.csv").write_text("".join(["x,label\n", *lines]))

    done = fedmocha("inspect", tmp_path / "rows.csv")

    assert done.returncode == 2 and "row 10002, column 'x'" in done.stderr
