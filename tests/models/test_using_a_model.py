"""`predict`, `adapt` and `export`, on models that `simulate` trained."""

import csv
import io
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from fedmocha.api import load_model
from fedmocha.cli.main import main
from fedmocha.storage.model_file import read_model, write_model

HERE = Path(__file__).parent
JOBS = {
    "two classes": ("moving", "--loss", "logistic"),
    "three classes": ("activity", "--loss", "logistic"),
    "one against the rest": ("activity", "--positive", "RUN"),
    "quantity": ("speed", "--scale", "center"),
    "rbf": ("speed", "--kernel", "rbf", "--components", "31"),
}
TARGETS = ["moving", "activity", "speed"]


def make_rows(devices, count, seed=0):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"device": np.repeat(devices, count)})
    rows["pulse"] = random.normal(100, 20, len(rows))
    rows["tilt"] = random.normal(0, 0.1, len(rows))
    rows["ground"] = random.choice(["Grass", "road"], len(rows))
    lean = rows.device.map({"p": 5, "q": 10, "r": 15, "new": -20})
    rows["speed"] = 50 + (rows.pulse - 100) / 20 + lean * rows.tilt + (rows.ground == "road")
    rows["moving"] = np.where(rows.speed > 50.5, "=yes", "No")
    rows["activity"] = np.array(["sit", "walk", "Run"])[np.digitize(rows.speed, [50, 51])]
    rows.loc[3, "pulse"] = np.nan
    return rows


ROWS = make_rows(["p", "q", "r"], 40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds rows.csv, and a trained model for each of the jobs."""
    folder = tmp_path_factory.mktemp("models")
    ROWS.to_csv(folder / "rows.csv", index=False)
    for name, (label, *options) in JOBS.items():
        ignored = [f"--ignore={other}" for other in TARGETS if other != label]
        data = [str(folder / "rows.csv"), "--device-column=device", f"--label={label}", *ignored]
        assert main(["simulate", *data, "--lam=1e-4", *options, "--out", str(folder / name)]) == 0
    return folder


@pytest.fixture
def fedmocha(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert main(list(map(str, words))) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


def table(text):
    return pd.read_csv(io.StringIO(text))


def inputs(rows):
    pulse = rows.pulse.fillna(ROWS.pulse.mean())
    return np.c_[pulse, rows.tilt, rows.ground == "Grass", rows.ground == "road"]


@pytest.mark.parametrize(("job", "column"), [("two classes", "score"), ("quantity", "prediction")])
def test_coef_and_intercept_are_in_the_users_units(folder, fedmocha, job, column):
    stored = np.load(folder / job / "model.npz", allow_pickle=False)
    assert stored["features"].tolist() == ["pulse", "tilt", "ground=Grass", "ground=road"]
    assert stored["devices"].tolist() == ["p", "q", "r"]
    expected = inputs(ROWS) @ stored["coef"].T + stored["intercept"]
    own = table(fedmocha("predict", folder / job, folder / "rows.csv", "--device", "q"))
    fleet = table(fedmocha("predict", folder / job / "model.npz", folder / "rows.csv"))
    assert own[column].to_numpy() == pytest.approx(expected[:, 1], abs=1e-5)
    assert fleet[column].to_numpy() == pytest.approx(expected.mean(axis=1), abs=1e-5)


def test_labels_come_back_as_they_were_and_stay_text(folder, fedmocha):
    def predicted(job):
        return table(
            fedmocha("predict", folder / job, folder / "rows.csv", "--device-column=device")
        )

    two, three = predicted("two classes"), predicted("three classes")
    assert np.mean(two.prediction == ROWS.moving.replace("=yes", "'=yes")) > 0.9
    assert two["probability_No"].to_numpy() == pytest.approx(expit(two.score))
    assert np.mean(three.prediction == ROWS.activity) > 0.75
    chances = expit(three.filter(like="score_").to_numpy())
    assert three.filter(like="probability_").to_numpy() == pytest.approx(
        chances / chances.sum(1)[:, None]
    )
    assert set(predicted("one against the rest").prediction.str.lower()) == {"run", "not run"}


def test_predict_needs_the_models_columns_and_no_others(folder, fedmocha, tmp_path):
    model, path = folder / "quantity", tmp_path / "a.csv"
    expected = fedmocha("predict", model, folder / "rows.csv")
    other = ROWS[["ground", "tilt", "pulse"]].rename(columns=str.upper).assign(note="1,250")
    other.to_csv(path, sep=";", decimal=",", index=False)
    assert fedmocha("predict", model, path) == expected
    path.write_text("pulse,tilt,ground\nfast,0,road\n")
    assert "row 2, column 'pulse'" in fedmocha("predict", model, path, status=2)
    path.write_text("pulse,ground\n1,road\n")
    assert "lacks the model's columns 'tilt'" in fedmocha("predict", model, path, status=2)
    assert "it has 'p', 'q', 'r'" in fedmocha("predict", model, path, "--device=z", status=2)
    assert "not a fedmocha model" in fedmocha("predict", path, path, status=2)


def test_predict_says_what_it_did_without(folder, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("pulse,tilt,ground\n?,0,sand\n")
    assert main(["predict", str(folder / "quantity"), str(tmp_path / "a.csv")]) == 0
    notes = capsys.readouterr().err
    assert re.search("(?s)mean model.*fleet's mean: 1.*'ground', so unused: 'sand'", notes)


def test_columns_without_names_go_by_order(fedmocha, tmp_path):
    X = inputs(ROWS)
    np.savez(tmp_path / "a.npz", X=X, y=ROWS.speed, task=np.arange(len(X)) % 2)
    fedmocha("simulate", tmp_path / "a.npz", "--lam=0.01", "--out", tmp_path)
    pd.DataFrame(X, columns=list("abcd")).assign(label=0).to_csv(tmp_path / "a.csv", index=False)
    assert fedmocha("predict", tmp_path, tmp_path / "a.csv") == fedmocha(
        "predict", tmp_path, tmp_path / "a.npz"
    )


def test_predict_loads_neither_the_compiler_nor_grpc(folder):
    script = (
        "import sys; from fedmocha.cli.main import main; assert main(sys.argv[1:]) == 0;"
        "assert not {'fedmocha.kernels', 'grpc', 'scipy'} & set(sys.modules)"
    )
    words = [sys.executable, "-c", script, "predict", folder / "rbf", folder / "rows.csv"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("device", [None, "r"])
def test_the_manuals_scorer_agrees_with_predict(folder, fedmocha, job, device):
    manual = (HERE.parents[1] / "docs" / "models.md").read_text(encoding="utf-8")
    scorer = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], scorer)
    model = json.loads(fedmocha("export", folder / job))
    rows = ROWS.astype(object).where(ROWS.notna(), None).to_dict("records")
    found = [scorer["predict"](model, row, device) for row in rows]
    whose = ["--device", device] if device else []
    expected = table(fedmocha("predict", folder / job, folder / "rows.csv", *whose)).prediction
    assert found == pytest.approx(expected.replace("'=yes", "=yes").tolist(), abs=1e-4)


def test_one_devices_export_holds_no_others(folder, fedmocha, tmp_path):
    fedmocha("export", folder / "quantity", "--device=q", "--out", tmp_path / "q.json")
    model = json.loads((tmp_path / "q.json").read_text())
    assert (model["version"], model["devices"]) == (1, {"q": model["default"]})


@pytest.mark.parametrize("job", ["quantity", "rbf"])
def test_a_newcomer_gains_from_its_own_rows(folder, fedmocha, tmp_path, job):
    make_rows(["new"], 60, 1).to_csv(tmp_path / "new.csv", index=False)
    later = make_rows(["new"], 200, 2)
    later.to_csv(tmp_path / "later.csv", index=False)
    fedmocha("adapt", folder / job, "--out", tmp_path / "mean.npz")
    fedmocha(
        "adapt", folder / job, tmp_path / "new.csv", "--label=speed", "--out", tmp_path / "own.npz"
    )
    fleet, mean, own = (
        np.std(table(fedmocha("predict", model, tmp_path / "later.csv")).prediction - later.speed)
        for model in (folder / job, tmp_path / "mean.npz", tmp_path / "own.npz")
    )
    assert read_model(tmp_path / "own.npz").devices == ("new",)
    assert mean == pytest.approx(fleet)
    assert own < 0.5 * fleet


def test_adapt_refuses_other_labels_and_spares_the_fleets_model(folder, fedmocha, tmp_path):
    words = "adapt", folder / "two classes", folder / "rows.csv"
    assert "it has the labels" in fedmocha(*words, "--label=activity", "--out", tmp_path, status=2)
    assert "would replace" in fedmocha(*words, "--label=moving", "--out", words[1], status=2)


def test_adapt_passes_over_a_label_of_a_few_rows(folder, fedmocha, tmp_path):
    new = make_rows(["new"], 60, 1)

    def adapt(rows, status=0):
        rows.to_csv(tmp_path / "new.csv", index=False)
        words = folder / "three classes", tmp_path / "new.csv", "--label=activity"
        said = fedmocha("adapt", *words, "--out", tmp_path, status=status)
        return said if status else read_model(tmp_path / "model.npz").weights

    def with_slips(count):
        return pd.concat([new, new[:count].assign(activity="wlak")])

    assert adapt(with_slips(4)) == pytest.approx(adapt(new), abs=1e-6)
    assert "it has the labels 'wlak'" in adapt(with_slips(5), status=2)
    assert "it has the labels 'wlak'" in adapt(with_slips(4)[60:], status=2)


def test_a_private_model_is_finished_once_it_has_seen_rows(folder, fedmocha, tmp_path, capsys):
    fleet = read_model(folder / "quantity" / "model.npz")
    write_model(tmp_path / "released.npz", replace(fleet, privacy="released"))
    rows = folder / "rows.csv", "--label=speed"
    fedmocha("adapt", tmp_path / "released.npz", "--out", tmp_path / "mean.npz")
    fedmocha("adapt", tmp_path / "released.npz", *rows, "--out", tmp_path / "own.npz")
    fedmocha("adapt", tmp_path / "own.npz", "--out", tmp_path / "again.npz")
    fedmocha("adapt", folder / "quantity", *rows, "--out", tmp_path / "plain.npz")
    kinds = {"mean": "released", "own": "finished", "again": "finished", "plain": ""}
    for name, privacy in kinds.items():
        assert load_model(tmp_path / f"{name}.npz").privacy == privacy
        assert main(["export", str(tmp_path / f"{name}.npz")]) == 0
        printed = capsys.readouterr()
        assert json.loads(printed.out.splitlines()[-1]).get("privacy", "") == privacy
        assert ("not private" in printed.err) == (privacy == "finished")


def test_a_model_of_format_version_1_still_predicts(fedmocha, tmp_path):
    """The file was trained on ROWS with the options of "two classes"."""
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    path = HERE / "version-1.npz"
    stored = np.load(path)
    lines = list(
        csv.DictReader(io.StringIO(fedmocha("predict", path, tmp_path / "rows.csv", "--device=p")))
    )
    expected = inputs(ROWS) @ stored["coef"][0] + stored["intercept"][0]
    assert [float(line["score"]) for line in lines] == pytest.approx(expected, abs=1e-5)
    assert read_model(path).relationships.dense() == pytest.approx(stored["omega"])
