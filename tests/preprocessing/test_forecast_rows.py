"""From a history to the rows that a forecast is learned from, and to its intervals."""

import numpy as np
import pandas as pd
import pytest

from fedmocha.core.errors import InputError
from fedmocha.core.horizons import DAY, MONTH, parse_horizon
from fedmocha.preprocessing.forecasts.errors import margins
from fedmocha.preprocessing.forecasts.features import (
    ACTUAL,
    BASELINE,
    LAST_SEASON,
    LAST_VALUE,
    SCALE,
    STEPS_AHEAD,
)
from fedmocha.preprocessing.forecasts.series import outlook_of, series_of, times_of
from fedmocha.preprocessing.forecasts.stamps import next_stamps
from fedmocha.preprocessing.forecasts.training import training_rows
from fedmocha.tables.device import read_table


def history(length=500, step="h", seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "time": pd.date_range("2023-01-01", periods=length, freq=step),
            "weather": random.normal(size=length),
            "label": 10 + np.sin(np.arange(length)) + random.normal(size=length),
        }
    )


@pytest.fixture
def read(tmp_path):
    def through_a_file(frame, columns=""):
        frame.to_csv(tmp_path / "rows.csv", index=False)
        (tmp_path / "columns.toml").write_text(columns)
        return read_table(
            tmp_path / "rows.csv", columns=tmp_path / "columns.toml" if columns else None
        )

    return through_a_file


def origins_of(rows):
    return rows.groups - rows.origins[:, STEPS_AHEAD].astype(int)


def by_trial(rows):
    """Each row's features and its basis, by its origin and its target's step."""
    trials = zip(origins_of(rows), rows.groups, strict=True)
    return dict(zip(trials, np.c_[rows.numbers, rows.origins[:, :ACTUAL]].tolist(), strict=True))


@pytest.mark.parametrize(("step", "length"), [("h", 400), ("D", 420), ("W", 130), ("MS", 60)])
def test_later_rows_change_no_feature_and_no_scale(read, step, length):
    frame, random = history(length, step), np.random.default_rng(1)
    frame.loc[random.choice(np.arange(1, length - 1), length // 10), ["weather", "label"]] = np.nan
    whole = by_trial(training_rows(read(frame), "6"))
    for cut in random.integers(length // 2, length - 8, 12):
        changed = frame.copy()
        changed.loc[cut + 1 :, ["weather", "label"]] = 4 - 2 * frame[["weather", "label"]]
        after = by_trial(training_rows(read(changed), "6"))
        earlier = [trial for trial in whole if trial[0] <= cut and trial in after]
        assert len(earlier) > 0.9 * sum(origin <= cut for origin, _ in whole) > 0
        assert [after[trial] for trial in earlier] == [whole[trial] for trial in earlier]
        assert after != whole


def test_later_rows_change_no_feature_beside_a_known_column_or_after_a_jump(read):
    frame, columns = history(), "[weather]\nknown = true\n"
    frame["label"] += 2 * frame.weather + 30 * (frame.index >= 250)
    whole = by_trial(training_rows(read(frame, columns), "6"))
    for cut in (249, 250, 251, 252, 260, 400):
        changed = frame.assign(label=frame.label.mask(frame.index > cut, 1.2 * frame.label))
        after = by_trial(training_rows(read(changed, columns), "6"))
        earlier = [trial for trial in whole if trial[0] <= cut]
        assert [after[trial] for trial in earlier] == [whole[trial] for trial in earlier]


def test_a_known_column_is_read_at_the_target(read):
    frame, columns = history(), "[weather]\nknown = true\n"
    changed = frame.assign(weather=frame.weather + 3 * (frame.index == 400))
    before, after = (training_rows(read(each, columns), "24") for each in (frame, changed))
    differs = (before.numbers != after.numbers).any(axis=1) & (origins_of(before) < 400)
    assert before.groups[differs].tolist() == [400]


def test_rows_give_back_the_readings(read):
    frame = history()
    rows, y = training_rows(read(frame), "12h"), frame.label.to_numpy()
    readings = (rows.origins[:, [BASELINE]] + rows.origins[:, [SCALE]] * rows.origins).T
    assert readings[ACTUAL] == pytest.approx(y[rows.groups])
    assert readings[LAST_VALUE] == pytest.approx(y[origins_of(rows)])
    assert readings[LAST_SEASON] == pytest.approx(y[rows.groups - 24])
    assert rows.target == pytest.approx(rows.origins[:, ACTUAL].clip(-3, 3))
    assert set(rows.origins[:, STEPS_AHEAD]) == set(range(1, 13))


@pytest.mark.parametrize(
    ("step", "period", "slope"), [("h", 24, 0), ("h", 168, 0), ("h", 24, 0.05), ("MS", 12, 0.5)]
)
def test_the_baseline_finds_the_season_that_a_series_repeats(read, step, period, slope):
    frame = history(6 * period + 400 * (step == "h"), step)
    pattern = np.random.default_rng(4).normal(size=period)
    frame["label"] = 20 + np.resize(pattern, len(frame)) + slope * np.arange(len(frame))
    rows = training_rows(read(frame), "10")
    # The first trials of a season came before the level of that season was known.
    latest = rows.groups >= len(frame) - period // 2
    assert rows.origins[latest, BASELINE] == pytest.approx(
        frame.label[rows.groups[latest]], abs=0.02
    )


def test_order_jitter_repeats_and_units_change_nothing(read):
    frame, random = history(), np.random.default_rng(2)
    jitter = pd.to_timedelta(random.integers(-20, 20, len(frame)), unit="s")
    clean = training_rows(read(frame), "24")
    for other in (
        frame[::-1],
        frame.assign(time=frame.time + jitter),
        pd.concat([frame, frame[100:140]]),
        frame.assign(label=1_000 * frame.label + 7),
    ):
        rows = training_rows(read(other), "24")
        assert rows.numbers == pytest.approx(clean.numbers, abs=1e-3)
        assert rows.target == pytest.approx(clean.target, abs=1e-3)


def test_a_wild_reading_is_a_gap(read):
    frame = history().drop(columns="weather")
    wild, gap = (frame.assign(label=frame.label.mask(frame.index == 300, x)) for x in (1e9, np.nan))
    assert by_trial(training_rows(read(wild), "24")) == by_trial(training_rows(read(gap), "24"))


@pytest.mark.parametrize(
    ("step", "seconds"),
    [("min", 60), ("15min", 900), ("B", DAY), ("W", 7 * DAY), ("ME", MONTH), ("QS", 3 * MONTH)],
)
def test_the_step_comes_from_a_clock_with_gaps(read, step, seconds):
    frame = history(200, step).sample(frac=0.75, random_state=0).sort_index()
    assert outlook_of(read(frame), "4").step == seconds


@pytest.mark.parametrize(
    ("step", "form"),
    [
        ("h", "%Y-%m-%dT%H:%M:%SZ"),
        ("h", "%d/%m/%Y %H:%M"),
        ("30min", "%m/%d/%Y %I:%M %p"),
        ("h", "%a, %d %b %Y %H:%M:%S GMT"),
        ("D", "%d.%m.%Y"),
        ("W", "%d-%m-%Y"),
        ("W", "%d %b %Y"),
        ("MS", "%Y-%m"),
        ("ME", "%Y-%m-%d"),
        ("QS", "%Y/%m/%d"),
        ("MS", "%m/%d/%Y"),
        ("QS", "%d/%m/%Y"),
    ],
)
def test_times_come_back_as_the_file_wrote_them(read, step, form):
    frame = history(800 if step in ("h", "30min") else 80, step)
    frame["time"] = frame.time.dt.strftime(form)
    table = read(frame[:-5])
    outlook = outlook_of(table, "5")
    series = series_of(table, outlook, times := times_of(table, outlook))
    assert next_stamps(table, times, series, outlook).tolist() == frame.time[-5:].tolist()


@pytest.mark.parametrize("form", ["%YQ%q", "%Y-Q%q", "Q%q %Y"])
def test_quarters_are_a_clock(read, form):
    frame = history(40, "QS")
    frame["time"] = frame.time.dt.to_period("Q").dt.strftime(form)
    outlook = outlook_of(table := read(frame[:-4]), "1y")
    series = series_of(table, outlook, times := times_of(table, outlook))
    assert next_stamps(table, times, series, outlook).tolist() == frame.time[-4:].tolist()


def test_the_target_cannot_be_known(read):
    with pytest.raises(InputError, match="cannot be `known`"):
        outlook_of(read(history(), "[label]\nknown = true\n"), "24")


def test_horizons_are_steps_or_times():
    assert parse_horizon("24") == (24, 0) and parse_horizon("1.5h") == (0, 5_400)
    for bad in ("0", "-1", "2.5", "soon", "24 parsecs", "99999999"):
        with pytest.raises(InputError, match="must be 1 to"):
            parse_horizon(bad)


def test_margins_are_the_errors_quantiles_by_horizon_or_else_the_fleets():
    random = np.random.default_rng(3)
    ahead = random.integers(1, 5, 40_000)
    low, high = margins(random.normal(size=len(ahead)) * ahead, ahead, 4, 0.9, 100.0)
    assert high == pytest.approx(1.645 * np.arange(1, 5), rel=0.08)
    assert low == pytest.approx(-high, rel=0.05)
    assert margins(np.empty(0), np.empty(0), 4, 0.9, 2.0)[1] == pytest.approx(3.29, abs=0.01)
    few = margins(np.array([0.1, -0.1]), np.array([1, 2]), 4, 0.9, 2.0)[1]
    assert ((few > 2) & (few < 3.29)).all()
