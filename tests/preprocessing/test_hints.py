"""Tables that are not what they seem get a word that names the cause, and no others do."""

import numpy as np
import pandas as pd
import pytest

from fedmocha.preprocessing.hints import label_sets
from fedmocha.tables.arrays import table_of
from support.tables import run_of

ROWS = 60


def readings(seed):
    random = np.random.default_rng(seed)
    x = pd.DataFrame({"temp": random.normal(21, 3, ROWS), "humidity": random.normal(50, 8, ROWS)})
    x["time"] = pd.date_range("2024-03-04", periods=ROWS, freq="h")
    return x, (2 * x.temp + x.humidity / 10 + random.normal(0, 0.3, ROWS)).round(2)


def run_on(change):
    return run_of({f"d{t}": table_of(*change(*readings(t))) for t in range(2)}, lam=1e-3)


def notes_on(change):
    return " ".join(run_on(change).result()["notes"])


def kinds(y):
    return np.where(y > y.median(), "high", "low")


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: (x.assign(billed=2 * y), y),
        lambda x, y: (x.assign(billed=(3 - y / 7).round(3).where(x.index % 9 > 0)), y),
        lambda x, y: (x.assign(billed=(kinds(y) == "low") * 5), kinds(y)),
        lambda x, y: (x.assign(billed=np.where(kinds(y) == "low", "paid", "due")), kinds(y)),
    ],
)
def test_a_column_that_gives_the_target_away_is_named(change):
    assert "the target can be read off 'billed' alone" in notes_on(change)


@pytest.mark.parametrize(
    ("sensor", "value", "lag"), [("was", "wert", 0), ("entity_id", "state", 7)]
)
def test_a_long_table_is_named(sensor, value, lag):
    def melted(x, y):
        long = x.assign(y=y).melt(["time", "y"], var_name=sensor, value_name=value)
        long["time"] += pd.to_timedelta(lag * (long[sensor] == "temp"), unit="s")
        return long.drop(columns="y"), long.y

    assert f"looks long, with one reading a row and {sensor!r}" in notes_on(melted)


def panel(x, y):
    """Two shops on the same days, each with sales of its own."""
    both = x.assign(shop=np.resize(["east", "west"], ROWS), time=x.time[x.index // 2].to_numpy())
    return both.drop(columns="humidity"), y


@pytest.mark.parametrize("change", [lambda x, y: (x, y), lambda x, y: (x, kinds(y)), panel])
def test_a_strong_predictor_or_a_panel_gets_no_hint(change):
    assert not any(each["notes"] for each in run_on(change).result()["devices"])


def test_labels_that_are_sets_are_named():
    labels = np.resize(["heat", "leak", "heat;leak", "leak;heat"], ROWS)
    assert "'heat;leak', 'leak;heat' look like sets" in notes_on(lambda x, y: (x, labels))
    assert label_sets(["a", "b", "a, b"]) == ["a, b"]
    for plain in (["A+", "A", "B+"], ["Paris, TX", "Paris", "Austin, TX"], ["sit", "sit-to-stand"]):
        assert not label_sets(plain)


@pytest.mark.parametrize("answers", [("no", "yes"), ("N", "Y"), ("nein", "ja")])
def test_a_flag_named_for_people_is_learned_from_and_two_names_are_not(answers):
    def flagged(values):
        def change(x, y):
            return x.assign(student=np.resize(values, ROWS)), y + 4 * (x.index % 2)

        return run_on(change).model()

    model = flagged(answers)
    coef = dict(zip(model.feature_names, model.coef[0], strict=True))
    assert coef[f"student={answers[1]}"] - coef[f"student={answers[0]}"] == pytest.approx(
        4, abs=0.3
    )
    assert not any("student" in name for name in flagged(["Ann", "Bob"]).feature_names)
