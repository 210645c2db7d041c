"""A cell of 3.4e38 or `inf` is a wild one, and is refused wherever it would not be emptied."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from fedmocha.api import load_model
from fedmocha.api.predictor import Predictor
from fedmocha.cli.main import main
from fedmocha.core.errors import InputError
from fedmocha.device_agent.files.followed import FollowedRows
from fedmocha.estimators import MultiTaskClassifier, MultiTaskRegressor
from fedmocha.preprocessing.cleaning import clean
from fedmocha.protocol.outline import Wild
from fedmocha.tables.device import read_table
from fedmocha.tables.fleet import from_arrays
from fedmocha.tables.pieces import as_table


def draw(count, seed=0):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"a": random.normal(20, 3, count), "b": random.normal(0, 1, count)})
    return rows.assign(label=2 * rows.a - rows.b + random.normal(0, 0.1, count))


def spoiled(rows, column, places, value=np.inf):
    return rows.assign(**{column: rows[column].mask(rows.index.isin(places), value)})


@pytest.mark.parametrize("value", [3.4e38, -np.inf])
def test_it_is_emptied_and_named_in_training_and_in_use(tmp_path, capsys, value):
    (data := tmp_path / "data").mkdir()
    spoiled(draw(200), "a", [5], value).to_csv(data / "one.csv", index=False)
    spoiled(draw(200, 1), "label", [9], value).to_csv(data / "two.csv", index=False)
    assert main(["simulate", str(data), "--lam=1e-4", "--out", str(tmp_path)]) == 0
    assert "wild" in "".join(capsys.readouterr()).lower()
    model, new = load_model(tmp_path), draw(40, 2)
    for device in ("one", "two"):
        assert model.predict(new, device) == pytest.approx(2 * new.a - new.b, abs=0.1)
    expected, new = model.predict(spoiled(new, "a", [3], np.nan)), spoiled(new, "a", [3], value)
    with pytest.warns(UserWarning, match="taken for empty: 1, in 'a'"):
        assert model.predict(new) == pytest.approx(expected)
        assert model.predict(dict(new.iloc[3])) == pytest.approx(expected[3:4])
    new.to_csv(path := tmp_path / "new.csv", index=False)
    assert main(["predict", str(tmp_path), str(path)]) == 0
    out, err = capsys.readouterr()
    assert pd.read_csv(io.StringIO(out)).prediction.to_numpy() == pytest.approx(expected)
    assert "taken for empty: 1, in 'a'" in err
    assert main(["predict", str(tmp_path), str(path), "--as-is"]) == 2
    assert "'a' is past the limit" in capsys.readouterr().err


@pytest.mark.parametrize("column", ["a", "label"])
@pytest.mark.parametrize(
    ("count", "places", "said"),
    [(100, range(2, 30), {}), (4, [2], {}), (100, [2], {"kind": "number"})],
    ids=["too many", "too few rows", "declared a number"],
)
def test_it_is_refused_where_it_is_not_wild(tmp_path, column, count, places, said):
    spoiled(draw(count), column, places).to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match=f"row 4, column '{column}': inf is past the limit"):
        read_table(path, columns={column: said} if said else None)


def test_it_is_judged_among_its_own_devices_rows():
    rows = spoiled(draw(400), "a", range(10))
    X, y = rows[["a", "b"]], rows.label
    assert len(from_arrays(X, y, np.arange(400) % 10)) == 10
    with pytest.raises(InputError, match=r"on '0': a cell of 'a' is past the limit"):
        from_arrays(X, y, np.arange(400) // 10)


@pytest.mark.parametrize("form", [np.float32, sparse.csr_array])
def test_only_a_model_with_a_range_takes_it(form):
    rows = spoiled(draw(200), "a", [7], 3.4e38)
    X = rows[["a", "b"]].to_numpy()
    model = MultiTaskRegressor(lam=1e-4).fit(form(X), rows.label).model_
    found = Predictor(model).predict(form(X[8:]))
    assert found == pytest.approx(rows.label[8:], abs=0.5)
    older = replace(model, schema=replace(model.schema, ranges=model.schema.ranges[:0]), scaling={})
    with pytest.raises(InputError, match="past the limit"):
        Predictor(older).predict(form(X))


def test_appended_lines_are_judged_with_the_whole_file(tmp_path):
    draw(300).to_csv(path := tmp_path / "a.csv", index=False)
    growing = FollowedRows(path)
    growing.read()

    def append():
        with path.open("a") as file:
            file.write("inf,0.5,40\n")
        return as_table(growing.poll())

    for count in range(1, 17):
        assert np.isnan(clean(append(), None).table.numbers).sum() == count
    with pytest.raises(InputError, match="row 302, column 'a': inf is past the limit"):
        append()


@pytest.mark.parametrize(
    "cells",
    [{"patient_id": 4e15 + np.arange(100) * 7 % 20}, {"time": [*(1.7e9 + np.arange(99)), np.inf]}],
    ids=["people", "clock"],
)
def test_it_is_refused_where_the_limit_would_mean_something_else(tmp_path, cells):
    draw(100).assign(**cells).to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match="past the limit"):
        read_table(path)


@pytest.mark.parametrize("route", ["file", "estimator"])
def test_it_is_let_in_beside_a_counter_and_labels_that_are_words(tmp_path, route):
    rows = spoiled(draw(200), "a", [5]).assign(tick=np.arange(200))
    rows["label"] = np.where(rows.b > 0, "up", "down")
    if route == "file":
        rows.to_csv(path := tmp_path / "a.csv", index=False)
        table = read_table(path)
        assert clean(table, table.target.codes).table.wild == (Wild("a", 1),)
    else:
        X = rows.drop(columns="label")
        assert MultiTaskClassifier(lam=1e-3).fit(X, rows.label).score(X[6:], rows.label[6:]) > 0.95
