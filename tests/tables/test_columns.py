"""--columns, and rows without a label."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from fedmocha.cli.main import main
from fedmocha.core.errors import InputError
from fedmocha.data.table import Declaration
from fedmocha.tables import read_columns
from fedmocha.tables.archives import write_npz
from fedmocha.tables.arrays import table_of
from fedmocha.tables.device import read_table
from fedmocha.tables.fleet import from_arrays, read_fleet
from support.tables import contents, parquet, schema_of, workbook

TOML = """
[Patient]
kind = "group"
[ward]
kind = "category"
[note]
kind = "ignore"
[land]
values = ["NA", "DE"]
missing = ["XX"]
[label]
values = [-1, 1]
["*"]
missing = [-9999, "1e30"]
"""
CELLS = {
    "patient": ["ann", "", "Ann", "", "bo"],
    "ward": [3, 10, 3, 7, -9999],
    "note": ["a", "b", "c", "d", "e"],
    "land": ["NA", "DE", "XX", "DE", "NA"],
    "temp": [36.5, -9999.0, 1e30, 37.0, 38.0],
    "label": [1, -1, 1, 1, -1],
}
EXPECTED = {
    "ward": ["3", "10", "3", "7", "-9999"],
    "land": ["NA", "DE", "", "DE", "NA"],
    "temp": [36.5, None, None, 37, 38],
    "target": ["1", "-1", "1", "1", "-1"],
}


@pytest.fixture
def columns(tmp_path):
    (tmp_path / "columns.toml").write_text(TOML)
    return tmp_path / "columns.toml"


def csv(path, cells=CELLS):
    pd.DataFrame(cells).to_csv(path, index=False)
    return path


def assert_as_declared(table):
    assert contents(table) == EXPECTED
    assert table.groups.tolist() == [0, 1, 0, 2, 3]
    assert table.declared == {
        "ward": Declaration("category"),
        "land": Declaration("category", ("NA", "DE"), ("XX",)),
        "temp": Declaration(missing=("-9999", "1e30")),
    }
    assert table.declared_target == Declaration("category", ("-1", "1"))


@pytest.mark.parametrize("form", ["csv", "xlsx", "parquet", "frame"])
def test_every_source_is_read_as_declared_and_survives_an_npz(tmp_path, columns, form):
    path = tmp_path / f"a.{form}"
    if form == "frame":
        frame = pd.DataFrame(CELLS)
        table = table_of(frame.drop(columns="label"), frame["label"], columns=columns)
    else:
        if form == "xlsx":
            workbook(path, rows=[list(CELLS), *zip(*CELLS.values(), strict=True)])
        else:
            csv(path) if form == "csv" else parquet(path, **CELLS)
        table = read_table(path, columns=columns)
    assert_as_declared(table)
    write_npz(tmp_path / "a.npz", table)
    assert_as_declared(read_table(tmp_path / "a.npz"))


@pytest.mark.parametrize("form", ["csv", "npz"])
def test_split_keeps_the_group_column(tmp_path, columns, form):
    data = csv(tmp_path / "all.csv", CELLS | {"site": "s"})
    options = ["--columns", str(columns), "--device-column", "site", "--format", form]
    assert main(["data", "split", str(data), "--out", str(tmp_path / "out"), *options]) == 0
    said = read_columns(columns)
    del said["note"]
    table = read_fleet(tmp_path / "out", columns=said)["s"]
    assert_as_declared(table)
    assert np.asarray(table.grouped_by["patient"]).tolist() == CELLS["patient"]


def test_long_numbers_stay_distinct_groups(tmp_path):
    cells = {"id": [2**62, 2**62 + 1, 2**62], "a": [1, 2, 3]}
    said, label = {"id": {"kind": "group"}}, {"label": [0, 1, 0]}
    for table in (
        table_of(pd.DataFrame(cells), [0, 1, 0], columns=said),
        read_table(csv(tmp_path / "a.csv", cells | label), columns=said),
        read_table(parquet(tmp_path / "a.parquet", **cells, **label), columns=said),
    ):
        assert (table.names, table.groups.tolist()) == (("a",), [0, 1, 0])


def test_rows_that_share_either_of_two_group_columns_are_one_group():
    X = [[1, 5, 0], [1, 6, 0], [2, 6, 0], [3, np.nan, 0], [4, np.nan, 0]]
    table = table_of(X, [0] * 5, columns={name: {"kind": "group"} for name in ("x0", "x1")})
    assert (table.names, table.groups.tolist()) == (("x2",), [0, 0, 0, 1, 2])


@pytest.mark.parametrize("kind", [np.array, sparse.csr_array])
def test_the_callers_arrays_are_left_alone(kind):
    X = kind(np.array([[-99.9, 1], [2, -99.9]], np.float32))
    table = from_arrays(X, [0, 1], ["a", "a"], columns={"x0": {"missing": [-99.9]}})["a"]
    assert np.isnan([table.numbers[0, 0], table.numbers[1, 1], X[0, 0]]).tolist() == [1, 0, 0]


def test_text_and_booleans_can_be_declared_numbers(tmp_path):
    cells = {"a": ["007", "1.5", "gone"], "b": [True, False, True]}
    said = {"*": {"kind": "number", "missing": ["gone"]}}
    for table in (
        table_of(pd.DataFrame(cells), [0, 1, 0], columns=said),
        read_table(parquet(tmp_path / "a.parquet", **cells, label=[0, 1, 0]), columns=said),
    ):
        assert contents(table) == {"a": [7, 1.5, None], "b": [1, 0, 1], "target": [0, 1, 0]}


def test_a_star_can_ignore_all_but_the_named(tmp_path):
    table = read_table(csv(tmp_path / "a.csv"), columns={"ward": {}, "*": {"kind": "ignore"}})
    assert list(contents(table)) == ["ward", "target"]


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ({"ward": {"kind": "hour"}}, "column 'ward': 'hour' is not one of the kinds"),
        ({"*": {"span": [-1, 1]}}, "'span' is not one of the keys"),
        ({"ward": "group"}, "a table of its own"),
        ({"ward": {"missing": "-9999"}}, "must be a list"),
        ({"ward": {"kind": "number", "values": [1]}}, "for no other kind"),
        ({"ward": {"values": [1], "missing": ["1.0"]}}, "in both"),
        ({"*": {"kind": "group"}}, "must be named"),
        ({"wrad": {"kind": "group"}}, "has no column 'wrad' of `columns=`"),
        ({"label": {"kind": "ignore"}}, "'label' is the target"),
        ({"ward": {"values": [3, 10]}}, "row 5, column 'ward': '7' is not one of its `values`"),
        ({"label": {"values": [0, 1]}}, "row 3, column 'label': '-1' is not one of"),
        ({"note": {"kind": "number"}}, "row 2, column 'note': 'a' is not a number"),
    ],
)
def test_what_cannot_be_meant_is_refused(tmp_path, said, message):
    with pytest.raises(InputError, match=message):
        read_table(csv(tmp_path / "a.csv"), ignore=["temp"], columns=said)


def test_a_bad_toml_file_is_named(columns):
    columns.write_text("[ward\n")
    with pytest.raises(InputError, match=r"columns\.toml is not TOML.*line 1"):
        read_columns(columns)


def test_one_file_serves_training_scoring_and_adapting(tmp_path, capsys):
    said, out = tmp_path / "columns.toml", str(tmp_path / "out")
    said.write_text('[who]\nkind="group"\n[ward]\nkind="category"\n[t]\nmissing=[-9999]')
    wards = [1, 2, 3] * 10
    cells = {"who": range(30), "ward": wards, "t": [0.5, -9999, 1.5, 1, 1] * 6, "site": "s"}
    data = csv(tmp_path / "a.csv", cells | {"label": [w % 2 * 5.5 for w in wards]})
    new = csv(tmp_path / "new.csv", {"ward": [1, 2], "t": [-9999, 1]})
    given = ["--columns", str(said)]
    job = ["--device-column=site", "--lam=0.01", "--regularizer=local", "--out", out]
    assert main(["simulate", str(data), *job, *given]) == 0
    assert json.loads((tmp_path / "out/result.json").read_text())["converged"]
    assert main(["adapt", out, str(data), "--out", str(tmp_path / "own"), *given]) == 0
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "own"), str(new), *given]) == 0
    predictions = list(map(float, capsys.readouterr().out.split()[1:]))
    assert predictions == pytest.approx([5.5, 0], abs=0.1)


def test_a_model_may_have_fewer_columns_than_arrays_without_names(tmp_path):
    X = np.arange(6.0).reshape(2, 3)
    schema = schema_of(table_of(X, [0, 1], columns={"x0": {"kind": "ignore"}}))
    np.savez(tmp_path / "a.npz", X=X)
    assert (
        read_table(tmp_path / "a.npz", need_target=False, schema=schema).names[1:] == schema.names
    )


def test_unlabelled_rows_are_counted_for_each_device(tmp_path, caplog):
    cells = {"site": list("aaabbc"), "x": range(6), "label": [1, None, -9, 0, 1, None]}
    data = csv(tmp_path / "a.csv", cells)
    fleet = read_fleet(data, device_column="site", columns={"label": {"missing": [-9]}})
    assert {name: (len(each), each.unlabelled) for name, each in fleet.items()} == {
        "a": (1, 2),
        "b": (2, 0),
    }
    assert "no labelled row: 'c'" in caplog.text
    write_npz(tmp_path / "a.npz", fleet["a"])
    assert read_table(tmp_path / "a.npz").unlabelled == 2
