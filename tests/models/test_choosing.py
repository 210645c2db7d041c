"""Ranks, each device's own scale, the trend, and the choice among kinds of model."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata

from fedmocha.cli.main import main
from fedmocha.estimators import MultiTaskRegressor
from fedmocha.storage.model_file import read_model
from fedmocha.tables.device import read_table
from support.manual import examples


def rows(shape, seed, count=150):
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(2, count))
    noise = random.normal(scale=0.1, size=count)
    if shape == "skewed":
        a, b = random.uniform(-1.7, 1.7, size=(2, count))
        return pd.DataFrame({"a": np.exp(4 * a), "b": b, "label": a + b + noise})
    signal = a - b if shape == "plain" else np.sign(a) * (1 + 2 * (abs(b) > 0.7))
    return pd.DataFrame({"a": a, "b": b, "label": signal + noise})


def train(folder, frames, *options):
    (folder / "data").mkdir()
    for i, frame in enumerate(frames):
        frame.to_csv(folder / "data" / f"d{i}.csv", index=False)
    assert main(["simulate", str(folder / "data"), "--out", str(folder / "out"), *options]) == 0
    return read_model(folder / "out" / "model.npz")


def predict(model, folder, frame, device):
    frame.to_csv(folder / "new.csv", index=False)
    return model.scores(read_table(folder / "new.csv"), device)[0]


def exported(folder, capsys, frame, device):
    capsys.readouterr()
    assert main(["export", str(folder / "out")]) == 0
    model, names = json.loads(capsys.readouterr().out), examples("models.md")
    return [names["predict"](model, row, device) for row in frame.to_dict("records")]


@pytest.mark.parametrize(
    ("shape", "kind", "most"),
    [("plain", "linear", 0.13), ("skewed", "rank-scaled", 0.45), ("stepped", "trees", 0.7)],
)
def test_auto_picks_the_kind_that_suits_the_rows(tmp_path, capsys, shape, kind, most):
    frames = [rows(shape, i) for i in range(4)]
    model = train(tmp_path, [frame[:120] for frame in frames], "--model=auto")
    assert f"Model: {kind}," in capsys.readouterr().out
    new = frames[1][120:]
    found = predict(model, tmp_path, new, "d1")
    assert np.std(found - new.label) < most
    assert exported(tmp_path, capsys, new, "d1") == pytest.approx(found, abs=2e-3)
    with np.load(tmp_path / "out" / "model.npz") as arrays:
        assert ("coef" in arrays) == (kind == "linear")


def test_ranks_are_those_of_the_pooled_rows(tmp_path):
    frames = [rows("skewed", i) for i in range(4)]
    model = train(tmp_path, frames, "--scale=rank", "--lam=1e-3")
    pooled = pd.concat(frames)
    pooled.to_csv(tmp_path / "all.csv", index=False)
    found = model.transform.rows(read_table(tmp_path / "all.csv"), None).matrix[:, 0]
    assert found / 12**0.5 + 0.5 == pytest.approx(rankdata(pooled.a) / len(pooled), abs=0.04)


def test_an_estimator_of_ranks_has_no_coef():
    frame = rows("skewed", 0)
    x, devices = frame[["a", "b"]], np.arange(len(frame)) % 3
    fitted = MultiTaskRegressor(scale="rank", lam=1e-3).fit(x, frame.label, devices=devices)
    assert not hasattr(fitted, "coef_")
    assert np.std(fitted.predict(x, devices=devices) - frame.label) < 0.5


def test_devices_of_different_sizes_share_a_shape(tmp_path, capsys):
    random, frames = np.random.default_rng(0), []
    slopes = random.normal(size=12)
    for size in np.geomspace(1, 5, 16):
        x = random.normal(size=(130, 12))
        frames.append(pd.DataFrame(x).add_prefix("x").assign(label=size * (20 + x @ slopes)))
    model = train(tmp_path, [frame[:30] for frame in frames])
    for i in (0, 15):
        new = frames[i][30:]
        found = predict(model, tmp_path, new, f"d{i}")
        assert np.sqrt(np.mean((found - new.label) ** 2)) < 0.15 * new.label.std()
        assert exported(tmp_path, capsys, new, f"d{i}") == pytest.approx(found, rel=1e-4)


@pytest.mark.parametrize("slope", [0.0, 0.05])
def test_a_trend_is_kept_only_where_it_predicts(tmp_path, slope):
    days = pd.date_range("2024-01-01", periods=150)
    frames = [rows("plain", i).assign(day=days) for i in range(4)]
    for frame in frames:
        frame["label"] += slope * np.arange(len(days))
    assert train(tmp_path, frames).features.trend == (slope > 0)


def test_trees_refuse_what_they_cannot_do(tmp_path, capsys):
    assert main(["simulate", "demo", "--model=trees", "--loss=hinge", f"--out={tmp_path}"]) == 2
    assert "trees take the logistic, softmax or squared loss" in capsys.readouterr().err
