"""The same rows mean the same from a file, a frame or dicts, in training and in use."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from arro3.core import Array, DataType

from fedmocha.api.predictor import Predictor
from fedmocha.core.errors import InputError
from fedmocha.core.words import in_order
from fedmocha.tables.arrays import as_rows, table_of
from fedmocha.tables.device import read_table
from fedmocha.tables.fleet import read_fleet
from support.tables import contents, parquet, run_of, schema_of

ROWS = 60
MODELS = {
    "linear": {"lam": 0.01},
    "rbf": {"lam": 0.01, "kernel": "rbf", "components": 128, "width": 2.0},
    "ranks": {"lam": 0.01, "scale": "rank"},
    "trees": {"model": "trees", "lam": 0.1},
}


def site(seed):
    """Python's own values in a column of every kind, each of which bears on the label."""
    random = np.random.default_rng(seed)
    picks = random.integers(3, size=(6, ROWS))
    x, vectors = random.normal(size=ROWS).round(3), random.normal(size=(ROWS, 2)).round(3)
    hours = np.sort(random.choice(24 * 20, ROWS, replace=False))
    at = (pd.Timestamp("2024-03-04") + pd.to_timedelta(hours, "h")).to_pydatetime()
    words = random.choice(["the", "day", "was", "long", "and", "wet"], (ROWS, 5))
    columns = {
        "x": [None if i % 17 == 3 else each for i, each in enumerate(x.tolist())],
        "smoker": [[True, False, None][i] for i in picks[0]],
        "member": (picks[1] > 0).tolist(),
        "zip": [["07030", "10001", "00501"][i] for i in picks[2]],
        "ward": [["A1", "02", "10"][i] for i in picks[3]],
        "lap": [pd.Timedelta(seconds=3600 + 60 * i).to_pytimedelta() for i in picks[4]],
        "at": list(at),
        "note": [
            " ".join([*w, ["bad", "fair", "good"][i]]) for w, i in zip(words, picks[5], strict=True)
        ],
        "v": vectors.tolist(),
        "label": (x + picks.sum(axis=0) + vectors[:, 0] + np.cos(hours * np.pi / 12))
        .round(3)
        .tolist(),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def write_csv(path, rows):
    with (path := path.with_suffix(".csv")).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_retyped(path, rows):
    """As another program would: 1 and 0, capitals, and a word for a missing number."""
    spelled = {True: 1, False: 0, None: "NA"}
    changes = (
        {"smoker": spelled[r["smoker"]], "member": str(r["member"]).upper()}
        | {"x": "unavailable" if r["x"] is None else r["x"], "at": f"{r['at']:%d %b %Y %I:%M %p}"}
        for r in rows
    )
    return write_csv(path, [row | change for row, change in zip(rows, changes, strict=True)])


def write_json_lines(path, rows):
    path = path.with_suffix(".jsonl")
    path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    return path


def write_parquet(path, rows):
    types = dict.fromkeys(rows[0], DataType.string()) | {
        **dict.fromkeys(["x", "label"], DataType.float64()),
        **dict.fromkeys(["smoker", "member"], DataType.bool()),
    }
    cells = {name: [row[name] for row in rows] for name in types}
    micros = {
        "lap": ([each.seconds * 10**6 for each in cells["lap"]], DataType.duration("us")),
        "at": (
            [pd.Timestamp(each).value // 1000 for each in cells["at"]],
            DataType.timestamp("us"),
        ),
    }
    cells["v"] = list(map(str, cells["v"]))
    columns = {
        name: Array(micros[name][0], DataType.int64()).cast(micros[name][1])
        if name in micros
        else Array(cells[name], kind)
        for name, kind in types.items()
    }
    return parquet(path.with_suffix(".parquet"), **columns)


WRITERS = [write_csv, write_retyped, write_json_lines, write_parquet]
IN_MEMORY = [
    lambda path, rows: rows,
    lambda path, rows: pd.DataFrame(rows),
    lambda path, rows: pd.DataFrame(rows).convert_dtypes(),
    lambda path, rows: pd.read_csv(write_csv(path, rows), dtype={"zip": str}),
    lambda path, rows: pd.read_csv(write_retyped(path, rows), dtype=str),
    lambda path, rows: list(csv.DictReader(write_csv(path, rows).read_text().splitlines())),
]
DECLARED = {"note": {"kind": "text"}}


def table_by(route, path, rows):
    if route in WRITERS:
        return read_table(route(path, rows), columns=DECLARED)
    features = [{name: row[name] for name in row if name != "label"} for row in rows]
    return table_of(as_rows(route(path, features)), [r["label"] for r in rows], columns=DECLARED)


@pytest.mark.parametrize("name", MODELS)
def test_every_route_trains_the_same_model_and_gets_the_same_answers(tmp_path, name):
    path, sites, new = tmp_path / "rows", {"a": site(0), "b": site(1), "c": site(2)}, site(3)

    def model_by(routes):
        pairs = zip(sites.items(), routes, strict=True)
        fleet = {device: table_by(route, path, rows) for (device, rows), route in pairs}
        return run_of(fleet, **MODELS[name]).model()

    model = model_by([write_csv] * 3)
    schema = model.schema
    assert set(schema.names) == {"x", "smoker", "member", "lap", "v[0]", "v[1]"}
    assert [c.name for c in (*schema.text, *schema.times, *schema.free_text)] == [
        "zip",
        "ward",
        "at",
        "note",
    ]
    expected = Predictor(model).predict(new, "a")
    assert np.corrcoef(expected, [row["label"] for row in new])[0, 1] > 0.3

    # What pandas makes of the file by itself has lost the codes' zeros.
    bare = pd.read_csv(write_csv(path, new))
    for rows in (bare, *(route(path, new) for route in IN_MEMORY)):
        assert Predictor(model).predict(rows, "a") == pytest.approx(expected, abs=1e-5)
    for write in WRITERS:
        table = read_table(write(path, new), need_target=False, schema=schema)
        assert model.scores(table, "a")[0] == pytest.approx(expected, abs=1e-5)
    for i, route in enumerate(IN_MEMORY):
        alone = Predictor(model).predict(route(path, new[i : i + 1]), "a")
        assert alone == pytest.approx(expected[i : i + 1], abs=1e-5)

    for routes in (WRITERS[1:], IN_MEMORY[:3], [IN_MEMORY[3], IN_MEMORY[5], write_retyped]):
        mixed = Predictor(model_by(routes))
        assert mixed.predict(new, "a") == pytest.approx(expected, abs=1e-3)


def test_a_model_that_holds_true_and_false_as_words_takes_them_in_any_spelling(tmp_path):
    rows = [{"on": bool(i % 2), "label": 5.0 * (i % 2) + i / 1000} for i in range(40)]
    table = read_table(write_csv(tmp_path / "a", rows), columns={"on": {"kind": "category"}})
    model = Predictor(run_of({"a": table, "b": table}, lam=1e-4).model())
    for cells in ([True, False], [1, 0], ["TRUE", "false"]):
        assert model.predict(pd.DataFrame({"on": cells})) == pytest.approx([5, 0], abs=0.1)


def test_a_word_where_the_model_has_a_number_is_named():
    model = Predictor(run_of({"a": table_of(pd.DataFrame({"x": [1, 2]}), [1, 0])}, lam=1).model())
    with pytest.raises(InputError, match="row 2, column 'x': 'high' is not a number"):
        model.predict([{"x": "1"}, {"x": "high"}])


@pytest.mark.parametrize(
    ("cells", "coded"),
    [
        (["07030", "10001"], True),
        (["01", "02", "10"] * 2, True),
        ([f"{each:03}" for each in range(0, 360, 5)] * 3, False),
        ([f"{each:05}" for each in range(501, 99_000, 1300)] * 3, True),
        ([f"{each:05}" for each in range(980, 1040)] * 3, False),
        ([f"{each:06}" for each in range(100, 9000, 70)], False),
        (["07.5", "08", "08", "08"], False),
    ],
)
def test_leading_zeros_make_codes_but_not_of_a_padded_reading(tmp_path, cells, coded):
    table = read_table(write_csv(tmp_path / "a", [{"c": cell, "label": 1} for cell in cells]))
    assert contents(table)["c"] == (cells if coded else list(map(float, cells)))


def test_a_leading_zero_counts_however_far_down_it_is(tmp_path):
    cells = ["10001"] * 9000 + ["07030"]
    rows = [{"x": 0.5, "zip": cell, "label": 1} for cell in cells]
    assert contents(read_table(write_csv(tmp_path / "a", rows)))["zip"] == cells


def test_a_site_whose_codes_show_no_zero_has_codes_too(tmp_path):
    for name, (code, ward) in {"a": ("07030", "A1"), "b": ("10001", "10"), "c": (7030, 10)}.items():
        rows = [{"zip": code, "ward": ward, "label": 0}, {"zip": 10001, "ward": 10, "label": 1}]
        write_csv(tmp_path / name, rows * 2)
    columns = schema_of(*read_fleet(tmp_path).values()).text
    assert {c.name: c.values for c in columns} == {"zip": ("07030", "10001"), "ward": ("10", "A1")}


def test_a_header_is_renamed_by_its_declaration(tmp_path):
    for serial in (101, 102):
        text = f'Plot {serial}\n"Temp, °C (S/N: {serial})",Level {serial}\n1.5,0\n'
        (tmp_path / f"{serial}.csv").write_text(text, encoding="utf-8")
    columns = {"temp": {"header": "temp, °C (*)"}, "label": {"header": "Level *"}}
    for table in read_fleet(tmp_path, columns=columns).values():
        assert contents(table) == {"temp": [1.5], "target": [0]}
    frame = pd.DataFrame({"Temp, °C (S/N: 7)": [2.5]})
    assert table_of(frame, None, columns=columns).names == ("temp",)


def test_true_sorts_as_one_among_numbers_and_as_a_word_among_words():
    assert in_order(["1", "False", "0", "True"]) == ("False", "1")
    assert in_order(["True", "other", "False"]) == ("False", "other", "True")


@pytest.mark.parametrize("positive", [None, "True", "1"])
def test_labels_that_are_true_or_false_agree_between_a_file_and_a_frame(tmp_path, positive):
    x = np.random.default_rng(0).normal(size=40).round(2)
    written = write_csv(tmp_path / "a", [{"x": each, "label": each > 0} for each in x])
    fleet = {"a": read_table(written), "b": table_of(pd.DataFrame({"x": x}), x > 0)}
    model = run_of(fleet, lam=0.01, positive=positive).model()
    assert len(model.schema.classes) == 2
    for device in fleet:
        scores = Predictor(model).decision_function([{"x": 1}, {"x": -1}], device)
        assert np.sign(scores).tolist() == [1, -1]
