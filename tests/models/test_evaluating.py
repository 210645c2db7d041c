"""`evaluate`, against scikit-learn on what `predict` prints."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from arro3.core import Array, Table
from arro3.io import write_parquet
from sklearn import metrics

from fedmocha.cli.main import main
from fedmocha.core.figures import beside_naive

JOBS = {
    "two classes": ("moving",),
    "hinge": ("moving", "--loss=hinge"),
    "three classes": ("activity",),
    "one against the rest": ("activity", "--positive=run"),
    "trees": ("activity", "--model=trees"),
    "quantity": ("speed",),
}
TARGETS = ("moving", "activity", "speed")


def make_rows(seed, devices=("p", "q", "r")):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"device": np.repeat(devices, [50, 70, 90])})
    rows["pulse"], rows["tilt"] = random.normal(size=(2, len(rows)))
    rows["speed"] = 50 + rows.pulse + rows.tilt + random.normal(size=len(rows))
    rows["moving"] = np.where(rows.speed > 51, "yes", "no")
    rows["activity"] = np.array(["sit", "walk", "run"])[np.digitize(rows.speed, [49.5, 51])]
    return rows


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    make_rows(0).to_csv(folder / "rows.csv", index=False)
    for name, (label, *options) in JOBS.items():
        ignored = [f"--ignore={other}" for other in TARGETS if other != label]
        data = [str(folder / "rows.csv"), "--device-column=device", f"--label={label}", *ignored]
        given = [] if name == "trees" else ["--lam=1e-3"]
        assert main(["simulate", *data, *given, *options, f"--out={folder / name}"]) == 0
    return folder


@pytest.fixture
def fedmocha(capsys):
    def command(*words, status=0):
        capsys.readouterr()
        assert main(list(map(str, words))) == status
        return capsys.readouterr()

    return command


@pytest.fixture
def figures(fedmocha, models, tmp_path):
    """Of these rows, each scored by its own device's model."""

    def of(job, rows, *words):
        rows.to_csv(tmp_path / "later.csv", index=False)
        data = (tmp_path / "later.csv", "--device-column=device", f"--label={JOBS[job][0]}")
        return json.loads(fedmocha("evaluate", models / job, *data, "--json", *words).out)

    return of


def by_scikit_learn(actual, said):
    if actual.dtype == float:
        return {
            "error": metrics.root_mean_squared_error(actual, said.prediction),
            "naive_error": metrics.root_mean_squared_error(actual, [actual.mean()] * len(actual)),
        }
    expected = {
        "error": 1 - metrics.accuracy_score(actual, said.prediction),
        "naive_error": 1 - actual.value_counts(normalize=True).max(),
        "balanced_error": 1 - metrics.balanced_accuracy_score(actual, said.prediction),
    }
    labels = sorted(set(actual))
    if f"probability_{labels[0]}" in said:
        chances = said[[f"probability_{label}" for label in labels]].to_numpy()
        expected["log_loss"] = metrics.log_loss(actual, chances)
    if len(labels) == 2:
        return expected | {"auc": metrics.roc_auc_score(actual == labels[1], said.score)}
    return expected | {"auc": metrics.roc_auc_score(actual, chances, multi_class="ovr")}


@pytest.mark.parametrize("job", JOBS)
def test_every_figure_is_that_of_the_predictions(fedmocha, figures, models, tmp_path, job):
    rows = make_rows(1)
    found = figures(job, rows)
    printed = fedmocha("predict", models / job, tmp_path / "later.csv", "--device-column=device")
    said, actual = pd.read_csv(io.StringIO(printed.out)), rows[JOBS[job][0]]
    if job == "one against the rest":
        actual = actual.where(actual == "run", found["classes"][0])
    expected = [
        by_scikit_learn(actual[own], said[own]) for own in (rows.device == d for d in "pqr")
    ]
    for device, own in zip(found["devices"], expected, strict=True):
        assert {name: device[name] for name in own} == pytest.approx(own)
    means = pd.DataFrame(expected).mean().to_dict()
    assert {name: found[name] for name in means} == pytest.approx(means)
    assert found["rows"] == len(rows)
    if len(found["classes"]) == 2:
        positive = actual == found["classes"][1]
        assert found["positives"] == positive.sum()
        assert found["found"] == (said.prediction == actual)[positive].sum()


def test_a_folder_and_a_file_give_what_one_table_does(fedmocha, figures, models, tmp_path):
    rows, model = make_rows(1), models / "quantity"
    (tmp_path / "later").mkdir()
    for name, own in rows.groupby("device"):
        own.to_csv(tmp_path / f"later/{name}.csv", index=False)
    whole, asked = figures("quantity", rows), ("--label=speed", "--json")
    assert json.loads(fedmocha("evaluate", model, tmp_path / "later", *asked).out) == whole
    by_name = json.loads(fedmocha("evaluate", model, tmp_path / "later/q.csv", *asked).out)
    assert by_name["devices"] == [whole["devices"][1]]
    as_p = fedmocha("evaluate", model, tmp_path / "later/q.csv", "--device=p", *asked).out
    assert json.loads(as_p)["error"] != by_name["error"]


def test_a_label_that_the_model_lacks_is_a_mistake_and_an_empty_one_is_nothing(figures):
    rows = make_rows(1).query("device == 'p'")
    before = figures("three classes", rows)
    more = pd.concat([rows, rows.assign(activity="swim"), rows.assign(activity=None)])
    after = figures("three classes", more)
    assert (after["rows"], after["unknown_labels"]) == (100, 50)
    assert after["error"] == pytest.approx((before["error"] + 1) / 2)
    assert after["naive_error"] == 0.5


def test_a_code_for_a_missing_target_is_left_out(figures):
    rows = make_rows(1)
    coded = rows.assign(speed=rows.speed.mask(rows.index == 7, -9999))
    found = figures("quantity", coded)
    assert found["wild_targets"] == 1
    assert found["error"] == pytest.approx(figures("quantity", rows.drop(7))["error"])
    assert figures("quantity", coded, "--as-is")["error"] > 100


def test_a_stream_is_scored_row_by_row_with_its_unlabelled_rows_in_place(fedmocha, tmp_path):
    random = np.random.default_rng(0)
    for part in ("train", "later"):
        (tmp_path / part).mkdir()
        for name in "ab":
            calm = np.arange(1200) // 100 % 2 == 0
            rows = pd.DataFrame({"x": random.normal(size=1200) * np.where(calm, 1, 3)})
            rows["label"] = pd.Series(np.where(calm, "calm", "wild")).mask(rows.index % 100 > 80)
            rows.to_csv(tmp_path / part / f"{name}.csv", index=False)
    fedmocha("simulate", tmp_path / "train", "--window=16", "--lam=0.01", "--out", tmp_path / "out")
    asked = (tmp_path / "out", tmp_path / "later/b.csv", "--device=b")
    said = pd.read_csv(io.StringIO(fedmocha("predict", *asked).out)).prediction
    found = json.loads(fedmocha("evaluate", *asked, "--json").out)
    assert found["rows"] == rows.label.count()
    assert found["error"] == pytest.approx((said != rows.label)[rows.label.notna()].mean())


def test_it_opens_with_the_error_in_words_and_names_a_stranger(fedmocha, models, tmp_path):
    make_rows(1, ("p", "q", "new")).to_csv(tmp_path / "later.csv", index=False)
    data = (tmp_path / "later.csv", "--device-column=device", "--label=moving")
    printed = fedmocha("evaluate", models / "two classes", *data)
    found = json.loads(fedmocha("evaluate", models / "two classes", *data, "--json").out)
    first, second, *_, last = printed.out.splitlines()
    assert first.startswith(f"On 210 rows of 3 devices: error {found['error']:.2%}, ")
    assert first.endswith(f"commonest class ({found['naive_error']:.2%}).")
    assert second == f"It finds {found['found']} of {found['positives']} rows of 'yes'."
    assert last.split()[:2] == ["q", "70"]
    assert "mean model for 'new'" in printed.err


@pytest.mark.parametrize(
    ("job", "change", "cause"),
    [
        ("two classes", lambda rows: rows.drop(columns="moving"), "moving"),
        ("two classes", lambda rows: rows.assign(moving=None), "no labelled row"),
        ("two classes", lambda rows: rows.assign(moving="maybe"), "the model's labels"),
        ("two classes", lambda rows: rows.drop(columns="tilt"), "tilt"),
        ("quantity", lambda rows: rows.assign(speed=rows.activity), "words"),
    ],
)
def test_rows_that_cannot_be_scored_are_refused(fedmocha, models, tmp_path, job, change, cause):
    change(make_rows(1)).to_csv(tmp_path / "later.csv", index=False)
    data = (tmp_path / "later.csv", "--device=p", f"--label={JOBS[job][0]}")
    assert cause in fedmocha("evaluate", models / job, *data, status=2).err


@pytest.mark.parametrize(
    ("error", "naive", "words"),
    [
        (1.0, 4.0, "75% less than"),
        (1e-4, 4.0, "99% less than"),
        (3.99, 4.0, "no better than"),
        (0.0, 0.0, "no better than"),
        (5.0, 4.0, "worse than"),
        (1.0, 0.0, "worse than"),
    ],
)
def test_the_verdict_in_words(error, naive, words):
    assert f", {words} always giving each device's mean" in beside_naive(error, naive, "RMSE")


def test_the_parts_that_spark_writes_are_one_table(fedmocha, models, tmp_path):
    rows = make_rows(1)[["pulse", "tilt", "speed"]]
    (tmp_path / "q").mkdir()
    for number, part in enumerate((rows[:100], rows[100:])):
        columns = {name: Array.from_numpy(each.to_numpy().copy()) for name, each in part.items()}
        write_parquet(Table.from_pydict(columns), tmp_path / f"q/part-0000{number}.parquet")

    printed = fedmocha("evaluate", models / "quantity", tmp_path / "q", "--label=speed", "--json")

    assert [(x["name"], x["rows"]) for x in json.loads(printed.out)["devices"]] == [("q", 210)]
