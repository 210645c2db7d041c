"""Columns that would mislead a model, or let one device ruin the others'."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from fedmocha.core.job import Job
from fedmocha.estimators import MultiTaskClassifier, MultiTaskRegressor
from fedmocha.storage.model_file import read_model, write_model
from fedmocha.tables.arrays import table_of
from support.processes import Fleet, fedmocha
from support.tables import run_of, trained
from support.tabletop import Tabletop

ROWS = 60
ORDER = np.arange(ROWS)


def frames(devices=4, rows=ROWS, seed=0):
    """A quantity that follows a, b and c, which have levels and sizes of their own."""
    random = np.random.default_rng(seed)
    for _ in range(devices):
        plain = random.normal(size=(rows, 3))
        frame = pd.DataFrame(plain * [1, 5, 0.2] + [0, 20, 3], columns=list("abc"))
        yield frame, plain @ [2, 1, -1] + 0.5 * random.normal(size=rows), random


def fleet_of(pairs, **options):
    return {f"d{t}": table_of(x, y, **options) for t, (x, y) in enumerate(pairs)}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("timestamp", lambda random: 1.74e9 + 2 * ORDER),
        ("recorded", lambda random: 1.74e12 + random.integers(1, 9000, ROWS).cumsum()),
        ("Time", lambda random: 1.74e9 + random.permutation(ROWS) * 60),
        ("seconds_elapsed", lambda random: 0.02 * ORDER),
        ("zeit", lambda random: 0.02 * ORDER + 1e-3 * random.random(ROWS)),
        ("n", lambda random: ROWS - ORDER),
        ("RowID", lambda random: random.permutation(ROWS)),
    ],
)
def test_a_column_that_only_counts_is_left_out_unless_declared(name, values):
    pairs = [(x.assign(**{name: values(random)}), ORDER >= 30) for x, _, random in frames()]
    run = run_of(fleet_of(pairs), lam=0.1)
    assert run.model().feature_names == ("a", "b", "c") and name in run.result()["notes"][0]
    declared = fleet_of(pairs, columns={name: {"kind": "number"}})
    assert name in run_of(declared, lam=0.1).model().feature_names


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize(
    "dose",
    [
        lambda random: np.sort(random.uniform(0, 10, ROWS)),
        lambda random: np.linspace(0, 10, ROWS),
        lambda random: np.repeat([0.0, 2, 4, 6, 8, 10], 10),
    ],
)
def test_a_dose_in_a_sorted_file_survives(dose, classes):
    pairs = []
    for x, y, random in frames():
        given = dose(random)
        pairs.append((x.assign(dose=given), y + given > 5 if classes else y + given))
    run = run_of(fleet_of(pairs), lam=1e-3, test_fraction=0.25)
    assert "dose" in run.model().feature_names
    assert run.result()["test_error"] < (0.15 if classes else 0.7)


def test_a_counter_without_a_name_keeps_its_place_and_gets_no_weight():
    x, _, _ = next(frames())
    rows = np.c_[ORDER, x]
    model = MultiTaskClassifier(lam=0.1, scale="none").fit(rows, ORDER >= 30)
    assert model.coef_.shape == (1, 4) and model.coef_[0, 0] == 0
    later = rows + np.array([1e6, 0, 0, 0])
    assert model.decision_function(later) == pytest.approx(model.decision_function(rows))


FAULTS = {
    "thousands": lambda x, y: (x * 1000, y),
    "thousandths": lambda x, y: (x / 1000, y),
    "g": lambda x, y: (x.assign(a=x.a * 9.81), y),
    "kelvin": lambda x, y: (x.assign(b=x.b + 273.15), y),
    "odd code": lambda x, y: (x.assign(b=x.b.where(np.arange(len(x)) % 9 > 0, -7777)), y),
    "sentinel": lambda x, y: (x.assign(b=x.b.where(np.arange(len(x)) % 9 > 0, -9999)), y),
    "dead sensor": lambda x, y: (x.assign(b=-9999.0), y),
    "cents": lambda x, y: (x, 100 * y + 5000),
    "no target": lambda x, y: (x, np.where(np.arange(len(x)) % 9 > 0, y, -9999)),
}


def others_error(result):
    return np.mean([each["test"]["error"] for each in result["devices"] if each["name"] != "d0"])


@pytest.fixture(scope="module")
def clean():
    pairs = [(x, y) for x, y, _ in frames(8, 40)]
    return pairs, others_error(trained(fleet_of(pairs), test_fraction=0.6))


@pytest.mark.parametrize("fault", FAULTS)
def test_one_devices_fault_is_named_and_spares_the_others(clean, fault):
    pairs, error = clean
    result = trained(fleet_of([FAULTS[fault](*pairs[0]), *pairs[1:]]), test_fraction=0.6)
    assert result["converged"] and others_error(result) < 1.1 * error
    assert [each["name"] for each in result["devices"] if each["notes"]] == ["d0"]


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("late", [False, True])
def test_a_device_in_other_units_is_scored_in_its_own(tmp_path, kernel, late):
    pairs = [(x, y) for x, y, _ in frames(5, 100)]
    x, y = pairs[4] = 1000 * pairs[4][0], 100 * pairs[4][1]
    fleet = fleet_of(pairs)
    odd = fleet.pop("d4") if late else fleet["d4"]
    top = Tabletop(fleet, Job(lam=1e-4, kernel=kernel, components=128, width=2.0))
    if late:
        top.run()
        top.join("d4", odd)
    write_model(tmp_path / "model.npz", top.run().model())
    for model in (read_model(tmp_path / "model.npz"), top.agents["d4"].model):
        scores = model.scores(odd, "d4")[0]
        assert np.std(scores - y) < 70
        if kernel == "linear":
            assert x.to_numpy() @ model.coef[-1] + model.intercept[-1] == pytest.approx(scores)


def test_a_code_for_missing_is_empty_in_new_rows_too():
    x, y, _ = next(frames(rows=200))
    coded = x.assign(b=x.b.where(np.arange(200) % 10 > 0, -9999))
    model = MultiTaskRegressor(lam=1e-4).fit(coded, y)
    assert model.coef_[0, 1] == pytest.approx(0.2, abs=0.03)
    assert model.predict(x.assign(b=-9999.0)) == pytest.approx(model.predict(x.assign(b=np.nan)))
    kept = MultiTaskRegressor(lam=1e-4, columns={"b": {"kind": "number"}}).fit(coded, y)
    assert abs(kept.coef_[0, 1]) < 0.01


def test_a_number_like_a_code_among_its_peers_is_a_number():
    x, y, random = next(frames())
    price = np.append(random.uniform(500, 990, ROWS - 1), 999)
    notes = trained(fleet_of([(x.assign(price=price), y)]), lam=0.1)["notes"]
    assert notes == ["Columns by kind: number 'a', 'b', 'c', 'price'."]


def test_a_rare_class_is_ranked_and_its_chances_are_calibrated():
    pairs = [(x, y + random.logistic(size=len(y)) > 5.5) for x, y, random in frames(8, 3300)]
    run = run_of(fleet_of((x[:300], y[:300]) for x, y in pairs), test_fraction=0.25)
    model, y = run.model(), np.concatenate([y[300:] for _, y in pairs])
    scores = [model.scores(table_of(x[300:], None), f"d{t}") for t, (x, _) in enumerate(pairs)]
    chances = model.probabilities(np.hstack(scores))[1]
    assert y.mean() < 0.05 and run.result()["test_auc"] > 0.9
    assert chances.mean() == pytest.approx(np.mean([y[:300] for _, y in pairs]), rel=0.1)
    assert log_loss(y, chances) < 0.65 * log_loss(y, np.full(len(y), y.mean()))


def test_status_names_the_device_and_its_column(tmp_path):
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 3, "--lam", 0.1)
        for t, (x, y, _) in enumerate(frames(3)):
            x.assign(c=x.c * (1000 if t == 1 else 1), label=y).to_csv(tmp_path / f"d{t}.csv")
            fleet.agent(tmp_path / f"d{t}.csv")
        fleet.wait_for(lambda status: status["converged"])
        shown = " ".join(fedmocha("status", "--state", fleet.state).stdout.split())
        listed = json.loads(fedmocha("status", "--state", fleet.state, "--json").stdout)
    assert "On 'd1': far from the fleet, as if in other units, and rescaled: 'c'" in shown
    assert [each["name"] for each in listed["devices"] if each["notes"]] == ["d1"]
