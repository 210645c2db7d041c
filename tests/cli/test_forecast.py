"""Forecasts and intervals, through the commands and `load_model`."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from fedmocha.api import InputError, load_model
from fedmocha.cli.main import main
from fedmocha.models.forecasting import Forecaster, history_of
from fedmocha.simulation.synthetic import meters_fleet
from fedmocha.storage.model_file import model_path, read_model
from fedmocha.tables.device import read_table
from fedmocha.tables.writers import write_fleet

TRAINED_ON = 35 * 24


def run(*words):
    return main(list(map(str, words)))


def printed_table(capsys):
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


def write(folder, frames):
    folder.mkdir(exist_ok=True)
    for name, frame in frames.items():
        frame.to_csv(folder / f"{name}.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def homes(tmp_path_factory):
    paths = write_fleet(tmp_path_factory.mktemp("homes"), meters_fleet(5, days=70), None, "kwh")
    return {name: pd.read_csv(path) for name, path in paths.items()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, homes):
    folder = tmp_path_factory.mktemp("trained")
    write(folder / "homes", {name: each[:TRAINED_ON] for name, each in homes.items()})
    job = ("--label", "kwh", "--forecast", "24h")
    assert run("simulate", folder / "homes", *job, "--out", folder / "out") == 0
    return folder


def test_later_days_are_forecast_better_than_by_yesterday_and_intervals_hold(trained, homes):
    model, ours, yesterdays, held = load_model(trained / "out"), [], [], []
    for name, frame in homes.items():
        for origin in range(TRAINED_ON, len(frame) - 24, 53):
            found, later = model.forecast(frame[:origin], name), frame[origin : origin + 24]
            assert found["time"].tolist() == later.time.tolist()
            truth = later.kwh.to_numpy()
            ours.append(found["forecast"] - truth)
            yesterdays.append(frame.kwh[origin - 24 : origin].to_numpy() - truth)
            held.append((found["lower"] <= truth) & (truth <= found["upper"]))
    assert np.linalg.norm(ours) < 0.85 * np.linalg.norm(yesterdays)
    assert 0.85 < np.mean(held) < 0.95


def test_intervals_follow_the_latest_errors(trained, homes):
    model, frame = load_model(trained / "out"), homes["home-01"]
    noise = np.random.default_rng(0).gamma(2, frame.kwh.std(), len(frame))
    noisy = frame.assign(kwh=frame.kwh + noise * (frame.index > len(frame) - 14 * 24))
    calm, rough = (model.forecast(each, "home-01") for each in (frame, noisy))
    assert (rough["upper"] - rough["lower"]).mean() > 2 * (calm["upper"] - calm["lower"]).mean()


def test_an_index_of_times_is_the_clock(trained, homes):
    model, frame = load_model(trained / "out"), homes["home-01"]
    expected = model.forecast(frame, "home-01")
    found = model.forecast(
        frame.set_index(pd.to_datetime(frame.time)).drop(columns="time"), "home-01"
    )
    assert found["forecast"] == pytest.approx(expected["forecast"])
    assert (found["time"] == pd.to_datetime(expected["time"])).all()
    by_periods = frame.set_index(pd.PeriodIndex(frame.time, freq="h")).drop(columns="time")
    assert model.forecast(by_periods, "home-01")["forecast"] == pytest.approx(expected["forecast"])


def test_history_beyond_what_is_used_changes_nothing(trained):
    (file,) = write_fleet(trained / "long", meters_fleet(1, days=200), None, "kwh").values()
    model = read_model(model_path(trained / "out"))
    whole = Forecaster(model, history_of(model, read_table(file, label="kwh")), "home-01")
    found = load_model(trained / "out").forecast(pd.read_csv(file), "home-01")
    for name, column in whole.latest(0.9)._asdict().items():
        assert found[name] == pytest.approx(column, rel=1e-5)


def test_the_command_a_frame_dicts_and_a_stream_agree(trained, homes, capsys):
    file, plot = trained / "homes/home-02.csv", trained / "plot.svg"
    words = ("--device", "home-02", "--interval", 0.8, "--plot", plot)
    assert run("forecast", trained / "out", file, *words) == 0
    printed, frame = printed_table(capsys), homes["home-02"][:TRAINED_ON]
    assert list(printed) == ["time", "forecast", "lower", "upper"] and len(printed) == 24
    assert "80% interval" in plot.read_text()
    model = load_model(trained / "out")
    for rows in (frame, frame.to_dict("records"), frame.assign(time=pd.to_datetime(frame.time))):
        found = pd.DataFrame(model.forecast(rows, "home-02", 0.8))
        assert found.iloc[:, 1:].to_numpy() == pytest.approx(printed.iloc[:, 1:].to_numpy())
        assert pd.to_datetime(found.time).tolist() == pd.to_datetime(printed.time).tolist()
    stream = model.stream("home-02")
    answers = [stream.push(sample) for sample in frame[:30].to_dict("records")]
    assert answers[0] is None
    wanted = model.forecast(frame[:30], "home-02")["forecast"]
    assert answers[-1]["forecast"] == pytest.approx(wanted)


def test_a_history_of_less_than_a_season_or_without_change_gets_a_forecast(trained, homes):
    model, frame = load_model(trained / "out"), homes["home-01"]
    short = model.forecast(frame[:6])
    assert np.isfinite(short["upper"]).all() and (short["lower"] >= 0).all()
    assert model.forecast(frame[:100].assign(kwh=2.5))["forecast"] == pytest.approx(2.5)


def test_a_new_level_is_followed_and_one_wild_reading_is_not(trained, homes):
    model, frame = load_model(trained / "out"), homes["home-01"][:-24]
    jump = frame.assign(kwh=frame.kwh + 50 * (frame.index >= len(frame) - 48))
    spike = frame.assign(kwh=frame.kwh.mask(frame.index == len(frame) - 1, 1e6))
    for rows, low, high in ((jump, 10, 60), (spike, 0, 3)):
        found = model.forecast(rows, "home-01")
        assert found["time"].tolist() == homes["home-01"].time[-24:].tolist()
        assert low < found["forecast"].mean() < high


def test_a_flat_history_holds_up_nobody(homes, tmp_path, capsys):
    frames = {name: each[:600] for name, each in homes.items()}
    folder = write(tmp_path / "homes", frames | {"empty": frames["home-01"].assign(kwh=0)})
    assert run("simulate", folder, "--label", "kwh", "--forecast", 24, "--out", tmp_path) == 0
    assert "Held back, with too little to learn from: empty." in capsys.readouterr().out
    assert run("forecast", tmp_path, folder / "empty.csv") == 0
    assert (printed_table(capsys).forecast == 0).all()
    alone = write(tmp_path / "alone", {"empty": frames["home-01"].assign(kwh=0)})
    for command in ("simulate", "run"):
        assert run(command, alone, "--label", "kwh", "--forecast", 24, "--out", tmp_path) == 2
        assert "varies enough" in capsys.readouterr().err


def test_the_result_gives_errors_by_horizon(trained):
    result = json.loads((trained / "out/result.json").read_text())
    bands = result["forecast"]["horizons"]
    assert (bands[0]["first"], bands[-1]["last"]) == (1, 24)
    assert all(each["error"] < each["last_value_error"] for each in bands[1:])
    assert result["test_error"] < result["naive_error"] and 0.8 < result["forecast"]["held"] < 0.97


def test_evaluate_adapt_and_inspect(trained, homes, tmp_path, capsys):
    later = write(tmp_path / "later", {name: each[TRAINED_ON:] for name, each in homes.items()})
    assert run("evaluate", trained / "out", later, "--json") == 0
    figures = json.loads(capsys.readouterr().out)
    assert 0.5 * figures["naive_error"] < figures["error"] < 0.9 * figures["naive_error"]
    file = later / "home-03.csv"
    assert run("adapt", trained / "out", file, "--name", "new", "--out", tmp_path / "new.npz") == 0
    capsys.readouterr()
    assert run("forecast", tmp_path / "new.npz", file) == 0 and len(printed_table(capsys)) == 24
    assert run("inspect", file, "--label", "kwh", "--forecast", "1d") == 0
    assert "24 steps of 1 hour" in capsys.readouterr().out


def test_what_a_model_cannot_do_is_refused_with_the_reason(trained, homes, capsys):
    out, frame = trained / "out", homes["home-01"]
    assert run("predict", out, trained / "homes/home-01.csv") == run("export", out) == 2
    assert capsys.readouterr().err.count("`fedmocha forecast`") == 2
    for rows, why in (
        (frame[::24], "1 day apart, and the model's 1 hour"),
        (frame.drop(columns="outdoor"), "lacks 'outdoor'"),
        (frame.drop(columns="kwh"), "lacks the target"),
        (frame.drop(columns="time"), "lacks the clock"),
    ):
        with pytest.raises(InputError, match=why):
            load_model(out).forecast(rows)


@pytest.mark.parametrize(
    "words", [("--epsilon", 1), ("--window", 8), ("--split", "random"), ("--loss", "hinge")]
)
def test_what_a_job_cannot_do_is_refused_with_the_reason(tmp_path, capsys, words):
    assert run("simulate", "meters", "--forecast", 24, "--out", tmp_path, *words) == 2
    assert "cannot be combined" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    ["--model trees", "--model auto", "--compare", "--awake 2m --every 24h", "--lam 0.1"],
)
def test_other_ways_to_train_forecast_too(trained, tmp_path, capsys, words):
    job = ("--label", "kwh", "--forecast", 24, *words.split())
    assert run("simulate", trained / "homes", *job, "--out", tmp_path) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["test_error"] < 0.95 * result["naive_error"]
    capsys.readouterr()
    assert run("forecast", tmp_path, trained / "homes/home-01.csv", "--device", "home-01") == 0
    assert printed_table(capsys).eval("lower <= forecast < upper").all()


def test_a_known_future_is_used_and_asked_for(tmp_path, capsys):
    random, shops = np.random.default_rng(0), {}
    for name in "abc":
        offer = random.random(300) < 0.2
        offer[-7:] = [0, 0, 1, 0, 0, 0, 0]
        sales = 100 + 50 * offer + random.normal(0, 5, 300)
        sales[-7:] = np.nan
        days = pd.date_range("2024-01-01", periods=300)
        shops[name] = pd.DataFrame({"day": days, "offer": 1 * offer, "label": sales})
    folder, columns = write(tmp_path / "shops", shops), tmp_path / "columns.toml"
    columns.write_text("[offer]\nknown = true\n")
    assert run("simulate", folder, "--forecast", "1w", "--columns", columns, "--out", tmp_path) == 0
    capsys.readouterr()
    assert run("forecast", tmp_path, folder / "a.csv", "--device", "a") == 0
    wanted = 100 + 50 * shops["a"].offer[-7:].to_numpy()
    assert printed_table(capsys).forecast.to_numpy() == pytest.approx(wanted, abs=10)
    for lacking in (1, 7):
        with pytest.raises(InputError, match="needs the future of 'offer'"):
            load_model(tmp_path).forecast(shops["a"][:-lacking], "a")


def test_intervals_of_an_ordinary_quantity_follow_each_devices_noise(tmp_path, capsys):
    random, noises = np.random.default_rng(0), {"calm": 0.5, "usual": 1.0, "rough": 2.0}

    def rows(count, noise):
        x = random.normal(size=count)
        return pd.DataFrame({"x": x, "label": 3 * x + random.normal(0, noise, count)})

    folder = write(tmp_path / "fleet", {name: rows(400, each) for name, each in noises.items()})
    assert run("simulate", folder, "--out", tmp_path) == 0
    for name, noise in noises.items():
        new = rows(50, noise)
        capsys.readouterr()
        file = write(tmp_path / "new", {name: new}) / f"{name}.csv"
        assert run("predict", tmp_path, file, "--device", name, "--interval", 0.9) == 0
        printed = printed_table(capsys)
        widths = (printed.upper - printed.lower).to_numpy()
        assert widths == pytest.approx(2 * 1.645 * noise, rel=0.2)
        lower, _ = load_model(tmp_path).predict_interval(new[["x"]], name)
        assert lower == pytest.approx(printed.lower.to_numpy())


@pytest.mark.parametrize("window", ["20", "2s"])
def test_a_stream_of_windows_answers_once_it_has_filled_one(tmp_path, window):
    random, labels = np.random.default_rng(0), np.repeat(["still", "shaken"] * 5, 200)
    rows = pd.DataFrame({"time": pd.date_range("2024-01-01", periods=2_000, freq="100ms")})
    rows["x"] = random.normal(size=2_000) * np.where(labels == "still", 0.1, 3)
    folder = write(tmp_path / "fleet", {"a": rows.assign(label=labels)})
    assert run("simulate", folder, "--window", window, "--out", tmp_path) == 0
    stream = load_model(tmp_path).stream("a")
    answers = [stream.push(sample) for sample in rows[150:260].to_dict("records")]
    assert answers[:50] == [None] * 19 + ["still"] * 31
    assert answers[75:] == ["shaken"] * 35


def test_windows_of_a_quantity_with_a_clock_point_to_forecasts(trained, tmp_path, capsys):
    job = ("--label", "kwh", "--window", 24, "--lam", 0.1)
    assert run("simulate", trained / "homes", *job, "--out", tmp_path) == 0
    assert "--forecast" in capsys.readouterr().out


def forecast_of_fleet(tmp_path, make, steps, *words, known=None):
    """`make(random)` gives one device's rows. Returns the model that three such devices train."""
    frames = {f"d{seed}": make(np.random.default_rng(seed)) for seed in range(3)}
    (tmp_path / "columns.toml").write_text(f"[{known}]\nknown = true\n" if known else "")
    job = ("--forecast", steps, "--columns", tmp_path / "columns.toml", *words)
    assert run("simulate", write(tmp_path / "fleet", frames), *job, "--out", tmp_path / "out") == 0
    return load_model(tmp_path / "out")


def hourly(random, mean, noise, length=1_000):
    times = pd.date_range("2024-01-01", periods=length, freq="h")
    label = mean(times.hour.to_numpy()) + noise(times.hour.to_numpy()) * random.normal(size=length)
    return pd.DataFrame({"time": times, "label": label})


def test_a_daily_peak_is_no_wild_cell_and_a_lone_one_is_reported(tmp_path, capsys):
    def boiler(random):
        rows = hourly(random, lambda hour: 1 + 20 * (hour == 7), lambda _: 0.2)
        return rows.assign(label=rows.label.mask(rows.index == 500, 5_000))

    model = forecast_of_fleet(tmp_path, boiler, 24)
    assert "not learned from: 1 cell in the target" in capsys.readouterr().out
    found = model.forecast(boiler(np.random.default_rng(9))[:960], "d0")
    assert found["forecast"] == pytest.approx(1 + 20 * (np.arange(24) == 7), abs=0.5)


@pytest.mark.parametrize(("effect", "words"), [(400, False), (-95, False), (400, True)])
def test_a_rare_known_event_has_its_whole_effect(tmp_path, effect, words):
    def shop(random):
        days = pd.date_range("2024-01-01", periods=500)
        event = np.isin(np.arange(500), [90, 333, 495])
        sales = 100 + 10 * (days.day_of_week > 4) + effect * event + random.normal(0, 1, 500)
        event = np.where(event, "fair", "usual") if words else event.astype(int)
        return pd.DataFrame({"time": days, "event": event, "label": sales})

    model = forecast_of_fleet(tmp_path, lambda random: shop(random)[:480], 7, known="event")
    rows = shop(np.random.default_rng(9))
    found = model.forecast(rows.assign(label=rows.label.mask(rows.index >= 493)), "d0")
    assert found["forecast"] == pytest.approx(rows.label[493:], abs=8)


def test_hours_have_their_own_widths_and_neither_a_jump_nor_a_gap_is_a_lasting_harm(tmp_path):
    def home(random, length=1_000):
        def mean(hour):
            return 20 + 5 * np.sin(2 * np.pi * hour / 24)

        return hourly(random, mean, lambda hour: np.where(hour >= 16, 2.0, 0.5), length)

    model, rows = forecast_of_fleet(tmp_path, home, 24), home(np.random.default_rng(9), 2_424)
    found = model.forecast(rows[:2_400], "d0")
    widths = found["upper"] - found["lower"]
    assert widths[16:].mean() > 2.5 * widths[:16].mean()
    usual = found["forecast"]

    moved = rows.assign(label=rows.label + 100 * (rows.index >= 2_400 - 72))
    assert model.forecast(moved[:2_400], "d0")["forecast"] == pytest.approx(usual + 100, abs=3)

    found = model.forecast(pd.concat([rows[:900], rows[2_376:2_400]]), "d0")
    assert found["time"].tolist() == rows.time[2_400:].tolist()
    assert found["forecast"] == pytest.approx(usual, abs=2.5)
