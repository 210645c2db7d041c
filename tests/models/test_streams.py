"""A window's model in use: its clock, its rate, its short stretches and its wild samples."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from fedmocha.api.predictor import Predictor
from fedmocha.cli.main import main
from fedmocha.core.errors import InputError
from fedmocha.estimators import MultiTaskClassifier, MultiTaskRegressor
from fedmocha.storage.model_file import pack_model, unpack_model, write_model
from fedmocha.storage.model_json import to_json
from support.manual import examples
from support.tables import stream

NEW = stream(600, 9).drop(columns="label")


def fitted(rows, estimator=MultiTaskClassifier, **options):
    return estimator(lam=0.01, **options).fit(rows.drop(columns="label"), rows.label)


@pytest.fixture(scope="module", params=["32", "640ms"])
def estimator(request):
    return fitted(stream(1600), window=request.param)


@pytest.fixture
def predict(estimator, tmp_path, capsys):
    """The command's lines, and what it said."""
    write_model(tmp_path / "model.npz", estimator.model_)

    def run(rows, *options, status=0):
        rows.to_csv(tmp_path / "new.csv", index=False)
        assert main(["predict", str(tmp_path), str(tmp_path / "new.csv"), *options]) == status
        printed = capsys.readouterr()
        return None if status else pd.read_csv(io.StringIO(printed.out)), printed.err

    return run


def over_days(rows, start):
    """Each bout is twelve hours after the last, so that the hour gives its label away."""
    seconds = rows.time + np.arange(len(rows)) // 200 * 43_200
    return rows.assign(time=pd.Timestamp(start) + pd.to_timedelta(seconds, "s"))


@pytest.mark.parametrize(
    ("said", "learns"), [({}, False), ({"kind": "time"}, False), ({"calendar": True}, True)]
)
def test_the_calendar_is_only_for_those_who_ask(said, learns):
    rows = over_days(stream(4000), "2024-05-01 09:00")
    model = fitted(rows, window="640ms", trend=True, columns={"time": said} if said else None)
    assert any(name.startswith("time:") for name in model.features_) == learns
    then, later = (
        model.decision_function(over_days(NEW, start))
        for start in ("2024-05-02 09:00", "2025-02-03 15:00")
    )
    assert np.array_equal(then, later) != learns


def test_a_short_stretch_keeps_its_lines_empty(estimator, predict):
    sizes = [1, 100, 8, 31, 32, 64, 8]
    rows = NEW[: sum(sizes)].copy()
    rows["time"] += 60 * np.repeat(np.arange(len(sizes)), sizes)
    short = np.repeat(np.array(sizes) < 32, sizes)
    lines, said = predict(rows)
    assert lines.isna().all(axis=1).tolist() == lines.isna().any(axis=1).tolist() == short.tolist()
    assert "too short for a window" in said and ": 48." in said
    assert lines.score[1:101].tolist() == pytest.approx(predict(rows[1:101])[0].score.tolist())
    model = Predictor(estimator.model_)
    assert [label is None for label in model.predict(rows)] == short.tolist()
    assert np.isnan(model.predict_proba(rows)).all(axis=1).tolist() == short.tolist()
    labels = lines.prediction.fillna("sit")
    with pytest.warns(UserWarning, match="no prediction for 48 rows"):
        assert estimator.score(rows, labels) == pytest.approx(1 - short.mean())
    for count in (1, 8):
        assert model.predict(rows[:count]).tolist() == [None] * count


def test_many_short_stretches_at_a_steady_beat_are_no_packets(estimator):
    rows = NEW.assign(time=NEW.time + np.arange(600) // 8)
    assert set(Predictor(estimator.model_).predict(rows)) == {None}


def test_a_short_stretch_of_a_quantity_is_nan():
    rows = stream(1600)
    model = fitted(rows.assign(label=1.5 + (rows.label == "run")), MultiTaskRegressor, window=32)
    with pytest.warns(UserWarning, match="no prediction for 8 rows"):
        assert np.isnan(model.predict(NEW[:8])).all()


def test_a_model_stored_before_goes_on_padding_and_by_the_nearest_window(estimator):
    packed = pack_model(estimator.model_)
    assert None in Predictor(unpack_model(packed)).predict(NEW[:8]).tolist()
    del packed.values["pads"]
    old = Predictor(unpack_model(pack_model(unpack_model(packed))))
    repeated = pd.concat([NEW[:8]] * 4).assign(time=np.arange(32) / 50)
    assert old.decision_function(NEW[:8]) == pytest.approx(old.decision_function(repeated)[:8])
    changes = np.flatnonzero(np.diff(old.decision_function(NEW))) + 1
    assert changes[:3].tolist() == [24, 40, 56]


@pytest.mark.parametrize(("factor", "rate"), [(0.5, "100 Hz"), (2, "25 Hz"), (1000, "every 20 s")])
def test_a_stream_at_another_rate_is_refused(estimator, predict, factor, rate):
    rows = NEW.assign(time=NEW.time * factor)
    _, said = predict(rows, status=2)
    assert rate in said and "trained at 50 Hz" in said and "--as-is" in said
    with pytest.raises(InputError, match=rate):
        estimator.predict(rows)
    if estimator.window == "32":
        assert predict(rows, "--as-is")[0].equals(predict(NEW)[0])


def test_a_rough_clock_is_no_other_rate(estimator):
    model, place = Predictor(estimator.model_), np.arange(600) % 10
    jitter = np.random.default_rng(0).uniform(0, 0.015, 600)
    for stamps in (
        NEW.time + jitter,
        NEW.time * 1.01,
        NEW.time - place * 0.019,
        NEW.time // 0.5 / 2,
    ):
        rows = NEW.assign(time=stamps)
        assert np.mean(model.predict(rows) == model.predict(NEW)) > 0.97
        for start in range(0, 30, 3):
            model.predict(rows[start : start + 40])


def test_a_wild_sample_is_an_empty_one(estimator, predict):
    wild, blank = NEW.copy(), NEW.copy()
    wild.loc[[20, 300], "x"], blank.loc[[20, 300], "x"] = 4e9, np.nan
    lines, said = predict(wild)
    assert lines.equals(predict(blank)[0]) and "taken for empty: 2, in 'x'" in said
    model, scorer = json.loads(json.dumps(to_json(estimator.model_))), examples("models.md")
    row = scorer["window_row"](model, wild[:32][["x", "y"]].to_dict("list"))
    assert scorer["predict"](model | {"classes": []}, row) == pytest.approx(
        lines.score[16], abs=1e-5
    )


def test_a_wild_time_breaks_no_stretch(predict):
    stamps = NEW.time + 1.7e9
    reset = stamps.where(NEW.index % 25 != 12, 0.0)
    assert predict(NEW.assign(time=reset))[0].equals(predict(NEW.assign(time=stamps))[0])


@pytest.mark.parametrize("factor", [9.81, 1e3, 1e-3])
def test_a_channel_in_other_units_is_refused(predict, factor):
    assert "'y' seems to be in other units" in predict(NEW.assign(y=NEW.y * factor), status=2)[1]
