"""Rows that are unlike those in training, by every way of using a model."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from fedmocha.api import load_model
from fedmocha.api.predictor import Predictor
from fedmocha.cli.main import main
from fedmocha.core.errors import InputError
from fedmocha.device_agent import unseen
from fedmocha.estimators import MultiTaskRegressor
from fedmocha.storage.model_file import read_model, write_model
from fedmocha.storage.model_json import to_json
from fedmocha.tables.arrays import table_of
from support.manual import examples

KINDS = {
    "linear": {},
    "ranks": {"scale": "rank"},
    "rbf": {"kernel": "rbf", "components": 32, "width": 2.0},
    "trees": {"model": "trees"},
}
OTHER_UNITS = {
    "°F for °C": ("celsius", 1.8, 32),
    "°C for °F": ("fahrenheit", 1 / 1.8, -32 / 1.8),
    "m/s² for g": ("sway", 9.81, 0),
    "g for m/s²": ("gravity", 1 / 9.81, 0),
    "ms for s": ("wait", 1e3, 0),
    "s for ms": ("wait", 1e-3, 0),
    "grams for kg": ("mass", 1e3, 0),
    "kg for grams": ("mass", 1e-3, 0),
    "pounds for kg": ("mass", 2.205, 0),
}


def draw(count, seed):
    """The features, and a count that is often 0."""
    random = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "celsius": random.normal(15, 8, count),
            "fahrenheit": random.normal(70, 9, count),
            "sway": random.normal(0, 0.3, count),
            "gravity": random.normal(8, 4, count),
            "wait": random.exponential(2, count),
            "mass": random.normal(70, 14, count),
        }
    )
    return rows, np.maximum(0.5 + (rows.celsius - 15) / 4 + 3 * rows.sway, 0)


X, Y = draw(600, 0)
NEW, NEW_Y = draw(200, 1)
DEVICES = np.array(["a", "b", "c"] * 200)
OWN = ["a"] * len(NEW)


@pytest.fixture(scope="module")
def estimator():
    return MultiTaskRegressor(lam=1e-3).fit(X, Y, devices=DEVICES)


@pytest.fixture
def fedmocha(estimator, tmp_path, capsys):
    """Runs a command on the model and some rows."""
    write_model(tmp_path / "model.npz", estimator.model_)

    def run(command, rows, *options, status=0):
        rows.to_csv(tmp_path / "new.csv", index=False)
        assert main([command, *map(str, (tmp_path, tmp_path / "new.csv", *options))]) == status
        return capsys.readouterr()

    return run


def with_cells(rows, value):
    rows = rows.copy()
    rows.loc[[0, 7], "celsius"], rows.loc[3, "sway"] = value, -value
    return rows


@pytest.mark.parametrize("kind", KINDS)
def test_a_wild_cell_is_an_empty_one_to_every_kind_of_model(kind):
    options = KINDS[kind] | ({} if kind == "trees" else {"lam": 1e-3})
    estimator = MultiTaskRegressor(**options).fit(X, Y, devices=DEVICES)
    model, wild = Predictor(estimator.model_), with_cells(NEW, 4294967295)
    expected = model.predict(with_cells(NEW, np.nan), "a")
    assert expected.min() >= 0
    with pytest.warns(UserWarning, match="taken for empty: 3, in 'celsius', 'sway'"):
        assert estimator.predict(wild, OWN) == pytest.approx(expected)
    records = wild.to_dict("records")
    for rows, count in ((wild, 200), (wild.to_numpy(), 200), (records[:9], 9), (records[0], 1)):
        with pytest.warns(UserWarning, match="'celsius'"):
            assert model.predict(rows, "a") == pytest.approx(expected[:count], abs=1e-5)
    export, scorer = json.loads(json.dumps(to_json(estimator.model_))), examples("models.md")
    found = [scorer["predict"](export, row, "a") for row in records[:40]]
    assert found == pytest.approx(expected[:40], abs=2e-3)


def test_a_wild_cell_is_found_at_the_end_of_a_long_array(estimator):
    model, rows = Predictor(estimator.model_), np.tile(NEW.to_numpy(), (60, 1))
    rows[-1, 0] = np.nan
    expected = model.predict(rows)
    rows[-1, 0] = 4e9
    with pytest.warns(UserWarning, match="taken for empty: 1, in 'celsius'"):
        assert model.predict(rows) == pytest.approx(expected)


def test_predict_counts_wild_cells(fedmocha):
    wild = fedmocha(
        "predict", with_cells(NEW, -9999).assign(who=DEVICES[:200]), "--device-column=who"
    )
    blank = fedmocha(
        "predict", with_cells(NEW, np.nan).assign(who=DEVICES[:200]), "--device-column=who"
    )
    assert wild.out == blank.out and "taken for empty: 3, in 'celsius', 'sway'" in wild.err


def test_a_stuck_sensor_is_empty_and_not_in_other_units(fedmocha):
    stuck, blank = (fedmocha("predict", NEW.assign(mass=cell)) for cell in (-9999, np.nan))
    assert stuck.out == blank.out and "taken for empty: 200" in stuck.err


def test_a_quantity_that_was_never_negative_is_not_predicted_so(estimator, fedmocha):
    line = NEW.to_numpy() @ estimator.coef_[0] + estimator.intercept_[0]
    assert line.min() < 0
    lines = pd.read_csv(io.StringIO(fedmocha("predict", NEW, "--device=a").out))
    for found in (
        lines.prediction.to_numpy(),
        estimator.predict(NEW, OWN),
        Predictor(estimator.model_).predict(NEW.to_numpy(), "a"),
        [Predictor(estimator.model_).predict(row, "a")[0] for row in NEW.to_numpy()],
    ):
        assert found == pytest.approx(np.maximum(line, 0), abs=1e-5)
    assert MultiTaskRegressor(lam=1e-3).fit(X, Y - 0.1).predict(NEW).min() < -0.5


@pytest.mark.parametrize("change", OTHER_UNITS)
def test_a_column_in_other_units_is_refused(estimator, fedmocha, tmp_path, change):
    name, gain, offset = OTHER_UNITS[change]
    rows, refusal = (
        NEW.assign(**{name: gain * NEW[name] + offset}),
        f"'{name}' seems to be in other",
    )
    said = fedmocha("predict", rows, status=2).err
    assert refusal in said and "--as-is" in said
    assert (
        refusal
        in fedmocha("adapt", rows.assign(label=NEW_Y), "--out", tmp_path / "n", status=2).err
    )
    model = load_model(tmp_path)
    for use in (lambda: model.predict(rows.to_numpy()), lambda: estimator.predict(rows, OWN)):
        with pytest.raises(InputError, match=refusal):
            use()
    line = np.maximum(rows.to_numpy() @ estimator.coef_[0] + estimator.intercept_[0], 0)
    lines = pd.read_csv(io.StringIO(fedmocha("predict", rows, "--device=a", "--as-is").out))
    assert lines.prediction.to_numpy() == pytest.approx(line, rel=1e-5, abs=1e-4)
    assert model.predict(rows, "a", as_is=True) == pytest.approx(line)


def test_the_estimators_judge_few_rows_of_many_devices_together():
    devices, rows = np.arange(600) % 40, NEW.assign(mass=NEW.mass * 1000)
    model = MultiTaskRegressor(lam=1e-3).fit(X, Y, devices=devices)
    with pytest.raises(InputError, match="'mass' seems to be in other units"):
        model.predict(rows, devices[:200])
    assert np.isfinite(model.set_params(as_is=True).predict(rows, devices[:200])).all()


@pytest.mark.filterwarnings("error")
def test_honest_rows_are_not_refused(estimator):
    model, random = Predictor(estimator.model_), np.random.default_rng(2)
    rows, _ = draw(3000, 3)
    for name in rows:
        ranked = rows.sort_values(name)
        for part in (ranked[:15], ranked[:300], ranked[1400:1500], ranked[-300:], ranked[-15:]):
            model.predict(part)
    for count in (1, 2, 10, 11, 30):
        for _ in range(100):
            model.predict(rows.to_numpy()[random.integers(3000, size=count)])
    for later in (
        NEW.assign(celsius=NEW.celsius + 28),
        NEW.assign(fahrenheit=NEW.fahrenheit - 45),
        NEW.assign(sway=NEW.sway * 3),
        NEW.assign(sway=NEW.sway / 50, gravity=9.8 + NEW.sway / 10),
        NEW.assign(wait=0.0),
    ):
        model.predict(later)


def test_a_device_is_held_to_its_own_units():
    devices, rows = np.arange(600) % 6, X.copy()
    rows.loc[devices == 5, "mass"] *= 1000
    model = Predictor(MultiTaskRegressor(lam=1e-3).fit(rows, Y, devices=devices).model_)
    in_grams = NEW.assign(mass=NEW.mass * 1000)
    assert np.std(model.predict(in_grams, "5") - NEW_Y) < 0.5 * np.std(NEW_Y)
    for rows, device in ((in_grams, "0"), (NEW, "5")):
        with pytest.raises(InputError, match="'mass' seems"):
            model.predict(rows, device)


@pytest.mark.filterwarnings("error")
def test_one_devices_own_column_is_unused_by_others_and_not_wild():
    rows = X.assign(mass=X.mass.where(DEVICES == "c"))
    model = Predictor(MultiTaskRegressor(lam=1e-3).fit(rows, Y, devices=DEVICES).model_)
    for device in ("a", "c", None):
        assert model.predict(NEW, device) == pytest.approx(model.predict(NEW, device, as_is=True))


def test_the_export_reads_a_time_in_the_zone_and_the_range_of_training():
    times = pd.date_range("2024-03-01", periods=200, freq="h", tz="Etc/GMT-9")
    rows, warmth = pd.DataFrame({"when": times, "x": X.sway[:200]}), np.sin(times.hour / 24 * 6.283)
    estimator = MultiTaskRegressor(lam=1e-3).fit(rows, warmth)
    later = rows[:24].assign(when=times[:24].tz_convert("UTC"))
    later.loc[23, "when"] = pd.Timestamp("1970-01-01", tz="UTC")
    export, scorer = json.loads(json.dumps(to_json(estimator.model_))), examples("models.md")
    found = [scorer["predict"](export, row) for row in later.to_dict("records")]
    assert export["version"] == 4 and found[:23] == pytest.approx(warmth[:23], abs=0.1)
    for model in (estimator, Predictor(estimator.model_)):
        with pytest.warns(UserWarning, match="taken for empty: 1, in 'when'"):
            assert found == pytest.approx(model.predict(later), abs=1e-5)


def test_a_newcomers_wild_cells_do_not_move_its_model(fedmocha, tmp_path):
    def adapted(rows, labels):
        fedmocha("adapt", rows.assign(label=labels), "--out", tmp_path / "new.npz")
        return load_model(tmp_path / "new.npz").predict(X)

    clean, spiked = adapted(NEW, NEW_Y), NEW_Y.where(NEW.index != 50, 4e9)
    assert adapted(with_cells(NEW, 4e9), spiked) == pytest.approx(clean, abs=0.2)
    assert adapted(NEW, NEW_Y - 5).min() < -4
    assert read_model(tmp_path / "new.npz").schema.ranges.size


def test_the_live_score_passes_over_wild_cells(estimator):
    rows, targets = with_cells(NEW, 4e9)[:8], NEW_Y[:8].where(NEW.index[:8] != 5, 4e9)
    expected = Predictor(estimator.model_).predict(with_cells(NEW, np.nan))[:8] - NEW_Y[:8]
    found = unseen.errors(estimator.model_, table_of(rows, targets))
    assert found == pytest.approx(np.delete(expected.to_numpy(), 5) ** 2)


@pytest.mark.parametrize("model", ["linear", "trees"])
def test_the_reported_error_is_that_of_predictions_that_are_never_negative(model):
    counts = np.maximum(Y - np.median(Y), 0)
    fitted = MultiTaskRegressor(model=model).fit(X, counts)
    error = np.sqrt(np.mean((fitted.predict(X) - counts) ** 2))
    assert fitted.result_["train_error"] == pytest.approx(error, rel=2e-3)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("row", [0, 10_000, 29_999])
def test_one_wild_or_empty_cell_is_found_anywhere_in_a_large_batch(estimator, order, row):
    model, rows = Predictor(estimator.model_), np.array(draw(30_000, 2)[0], order=order)
    plain = rows @ estimator.coef_[0] + estimator.intercept_[0]
    assert model.predict(rows, "a") == pytest.approx(np.maximum(plain, 0), abs=1e-5)
    rows[row, 0] = np.nan
    filled = model.predict(rows, "a")
    rows[row, 0] = -1e6
    with pytest.warns(UserWarning, match="taken for empty: 1, in 'celsius'"):
        assert model.predict(rows, "a") == pytest.approx(filled)
