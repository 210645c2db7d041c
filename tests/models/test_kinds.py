"""Every kind of column, from files through training to `predict`, `adapt` and the export."""

import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from arro3.core import Array, DataType, Field, list_array

from fedmocha.cli.main import main
from fedmocha.core.errors import InputError
from fedmocha.estimators import MultiTaskRegressor
from fedmocha.storage.model_file import read_model
from fedmocha.tables.arrays import table_of
from fedmocha.tables.device import read_table
from support.manual import examples
from support.processes import Fleet
from support.tables import diary, parquet, stream


def saved(path, frame):
    path.parent.mkdir(exist_ok=True)
    if "vector" in frame:
        frame = frame.assign(vector=[str(each.tolist()) for each in frame.vector])
    frame.to_csv(path, index=False)
    return path


@pytest.fixture
def fedmocha(capsys):
    def run(*words, status=0):
        assert main(list(map(str, words))) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def predicted(fedmocha, *words):
    return pd.read_csv(io.StringIO(fedmocha("predict", *words)))


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_the_export_agrees_with_predict_for_every_kind(tmp_path, fedmocha, kernel):
    for i in range(3):
        saved(tmp_path / "data" / f"d{i}.csv", diary(70, i))
    job = "--lam=1e-3", "--trend", "--kernel", kernel, "--components=64", "--width=2"
    said = fedmocha("simulate", tmp_path / "data", *job, "--out", tmp_path / "out")
    assert re.search(r"number 'x'; category 'place'; time 'date' .*; text 'note' .*; vector ", said)
    new = diary(30, 9)
    found = predicted(fedmocha, tmp_path / "out", saved(tmp_path / "n.csv", new), "--device=d1")
    assert kernel == "rbf" or np.std(found.prediction - new.label) < 0.4
    model, scorer = json.loads(fedmocha("export", tmp_path / "out")), examples("models.md")
    rows = new.assign(vector=new.vector.map(list)).to_dict("records")
    own = [scorer["predict"](model, row, "d1") for row in rows]
    assert model["version"] == 3 and own == pytest.approx(found.prediction.tolist(), abs=1e-4)
    fedmocha("adapt", tmp_path / "out", tmp_path / "n.csv", "--out", tmp_path / "n.npz")
    assert len(predicted(fedmocha, tmp_path / "n.npz", saved(tmp_path / "1.csv", new[:1]))) == 1


def test_the_export_agrees_with_predict_for_windows(tmp_path, fedmocha):
    for i in range(2):
        saved(tmp_path / "data" / f"d{i}.csv", stream(800, i))
    (tmp_path / "job.toml").write_text("window = 32\nlam = 0.01")
    fedmocha("simulate", tmp_path / "data", "--config", tmp_path / "job.toml", "--out", tmp_path)
    new = stream(400, 9)
    found = predicted(fedmocha, tmp_path, saved(tmp_path / "n.csv", new), "--device=d0")
    assert len(found) == 400 and np.mean(found.prediction == new.label) > 0.95
    model, scorer = json.loads(fedmocha("export", tmp_path)), examples("models.md")
    assert model["version"] == 4
    for start in range(0, 368, 48):
        row = scorer["window_row"](model, new[start : start + 32][["y", "x"]].to_dict("list"))
        score = scorer["predict"](model | {"classes": []}, row, "d0")
        assert score == pytest.approx(found.score[start + 16], abs=1e-5)
    fedmocha("adapt", tmp_path, tmp_path / "n.csv", "--out", tmp_path / "n.npz")
    assert read_model(tmp_path / "n.npz").schema.window == "32"


def test_an_estimator_takes_every_kind():
    rows, new = diary(140), diary(30, 1)
    model = MultiTaskRegressor(lam=1e-3)
    model.fit(rows.drop(columns="label"), rows.label, devices=np.arange(140) % 2)
    assert model.score(new.drop(columns="label"), new.label, devices=[0] * 30) > 0.95


def test_vectors_from_parquet_and_json(tmp_path):
    cells = [[0.5, 1.0], None, [2.0, 3.0]]
    kind = DataType.list(Field("item", DataType.float64()))

    values = Array([0.5, 1.0, 2.0, 3.0], DataType.float64())
    lists = list_array(Array([0, 2, 2, 4], DataType.int32()), values, type=kind)
    lines = (json.dumps({"e": each, "label": 1}) for each in cells)
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    for table in (
        read_table(parquet(tmp_path / "a.parquet", e=lists, label=[1, 1, 1])),
        read_table(tmp_path / "a.jsonl"),
        table_of(pd.DataFrame({"e": cells}), None),
    ):
        assert table.names == ("e[0]", "e[1]")
        assert np.array_equal(table.numbers, [[0.5, 1], [np.nan] * 2, [2, 3]], equal_nan=True)
    with pytest.raises(InputError, match=r"'e' must hold lists .* both 1 and 2"):
        table_of(pd.DataFrame({"e": [[1.0], [1.0, 2.0]]}), None)


def test_a_column_that_a_device_lacks_is_empty_there(tmp_path, fedmocha):
    frames = [diary(40, i)[["x", "place", "vector", "label"]] for i in range(3)]
    frames[0] = frames[0].drop(columns=["x", "place"])
    paths = [saved(tmp_path / "data" / f"d{i}.csv", each) for i, each in enumerate(frames)]
    said = fedmocha("simulate", tmp_path / "data", "--lam=0.01", "--out", tmp_path)
    assert "On 'd0': absent, so read as empty: 'x', 'place'." in said
    assert read_model(tmp_path / "model.npz").schema.means[-1] == pytest.approx(
        pd.concat(frames).x.mean()
    )
    assert len(predicted(fedmocha, tmp_path, paths[0])) == 40
    less = saved(tmp_path / "n.csv", frames[1].drop(columns="vector"))
    assert "lacks the model's columns 'vector'" in fedmocha("predict", tmp_path, less, status=2)


def test_inspect_shows_the_kinds_and_the_very_values(tmp_path, fedmocha):
    frame = diary(40).assign(patient=[f"Ann{i // 4}" for i in range(40)])
    said = fedmocha("inspect", saved(tmp_path / "mine.csv", frame))
    for line in (
        "date +time",
        "note +left out.*free text",
        "patient +left out",
        "vector +vector of 3",
    ):
        assert re.search(line, said)
    assert f"'x': mean {np.float32(frame.x.mean())!s}" in said and "'home', 'work'" in said
    assert "Ann" not in said and "lovely" not in said
    assert "Nothing else" in fedmocha("inspect", saved(tmp_path / "few.csv", frame[:5]))


def test_real_agents_get_the_window_from_the_coordinator(tmp_path):
    files = [
        saved(tmp_path / "data" / f"d{i}.csv", stream(n, i)) for i, n in enumerate([800, 800, 60])
    ]
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 3, "--exit-when-done", "--window", "640ms", "--lam", 0.01)
        agents = [fleet.agent(file) for file in files]
        assert [agent.wait() for agent in agents] == [0, 0, 0]
    new = stream(400, 9)
    models = [read_model(path) for path in tmp_path.rglob("model.npz")]
    assert sorted(model.devices for model in models) == [("d0",), ("d0", "d1"), ("d1",), ("d2",)]
    for model in models:
        scores = model.scores(table_of(new.drop(columns="label"), None))
        assert np.mean(model.labels(scores) == new.label) > 0.9


@pytest.mark.slow
def test_the_manuals_encoder(capsys):
    for package in ("onnxruntime", "tokenizers", "huggingface_hub"):
        pytest.importorskip(package)
    examples("data.md")
    assert capsys.readouterr().out.strip() == "['good' 'bad']"


def test_the_export_of_trees_agrees_with_predict_where_a_wave_is_on_a_threshold(tmp_path, fedmocha):
    times = pd.date_range("2024-03-01", periods=600, freq="h")
    load = np.random.default_rng(0).normal(size=24)[times.hour]
    saved(tmp_path / "data" / "d.csv", rows := pd.DataFrame({"when": times, "label": load}))
    fedmocha("simulate", tmp_path / "data", "--model=trees", "--out", tmp_path)
    found = predicted(fedmocha, tmp_path, tmp_path / "data" / "d.csv")
    model, scorer = json.loads(fedmocha("export", tmp_path)), examples("models.md")
    own = [scorer["predict"](model, row) for row in rows[:200].to_dict("records")]
    assert own == pytest.approx(found.prediction[:200].tolist(), abs=1e-4)
