"""From a raw stream to windows."""

import numpy as np
import pandas as pd
import pytest

from fedmocha.core.errors import InputError
from fedmocha.device_agent.meter import ClockMeter
from fedmocha.estimators import MultiTaskClassifier
from fedmocha.methods.agents import ordinary_agent
from fedmocha.preprocessing.windows import parse_window, training_windows
from fedmocha.protocol.messages import Hello
from fedmocha.protocol.outline import Welcome
from fedmocha.tables import builder, cells
from fedmocha.tables.device import read_table
from fedmocha.tables.pieces import read_lazily
from support.tables import contents, stream

WELCOME = Welcome(0, 0.0, None, "auto", True, True, window="32")


def saved(tmp_path, frame):
    frame.to_csv(tmp_path / "a.csv", index=False)
    return tmp_path / "a.csv"


@pytest.mark.parametrize("clock", [True, False])
def test_no_window_crosses_a_label_an_unlabelled_row_or_a_gap(tmp_path, clock):
    stretch = np.repeat([1, 2, 0, 3, 4], [64, 48, 1, 32, 40])
    frame = pd.DataFrame({"time": np.arange(185) / 50 + 60 * (stretch == 4), "x": stretch})
    frame["label"] = np.array([None, "a", "b", "b", "b"])[stretch]
    table = read_table(saved(tmp_path, frame if clock else frame[:145].drop(columns="time")))
    windows = training_windows(table, "32", "auto")
    assert windows.column("x:mean").tolist() == [1, 1, 1, 2, 2, 3, 4][: 6 + clock]
    assert "".join(np.asarray(windows.target)) == "aaabbbb"[: 6 + clock]


def test_a_window_in_time_follows_the_clock_in_any_spelling_or_direction(tmp_path):
    frame = stream(600)
    expected = training_windows(read_table(saved(tmp_path, frame)), "32", "auto").column("x:q5")
    moments = pd.Timestamp("2025-03-04") + pd.to_timedelta(frame.time, "s")
    for other in (
        frame[::-1],
        frame.assign(time=moments),
        frame.assign(time=moments.dt.strftime("%H:%M:%S.%f")),
        frame.assign(time=moments.astype("datetime64[ns]").astype(int)),
        frame.assign(time=frame.time * 1000).rename(columns={"time": "uptime_ms"}),
    ):
        windows = training_windows(read_table(saved(tmp_path, other)), "640ms", "auto")
        assert windows.column("x:q5").tolist() == expected.tolist()
    with pytest.raises(InputError, match="needs a clock"):
        training_windows(read_table(saved(tmp_path, frame.drop(columns="time"))), "1s", "auto")


def test_a_slope_is_the_rise_of_the_fitted_line_in_usual_steps(tmp_path):
    frame = stream(200)
    table = read_table(saved(tmp_path, frame))
    lines = [np.polyfit(np.arange(32) / 32, frame.x[i : i + 32], 1) for i in range(0, 169, 16)]
    slopes = training_windows(table, "32", "auto").column("x:slope")
    steps = [np.sqrt(np.mean(np.diff(frame.x[i : i + 32]) ** 2)) for i in range(0, 169, 16)]
    assert np.sinh(slopes) * steps == pytest.approx([line[0] for line in lines], abs=1e-5)
    assert "x:slope" not in training_windows(table, "32", "auto", slopes=False).names


@pytest.mark.parametrize("spec", ["32", "640ms"])
@pytest.mark.parametrize("within", [0, 1e-3])
def test_samples_that_arrive_in_packets_are_one_stream(tmp_path, spec, within):
    frame = stream(1200)
    frame.loc[700:, "time"] += 60
    expected = training_windows(read_table(saved(tmp_path, frame)), spec, "auto")
    place = np.arange(1200) % 10
    stamps = (frame.time - place / 50 + place * within).round(3)
    windows = training_windows(read_table(saved(tmp_path, frame.assign(time=stamps))), spec, "auto")
    assert windows.column("x:q5").tolist() == expected.column("x:q5").tolist()
    assert windows.step == pytest.approx(0.02, rel=0.02)


def test_short_recordings_far_apart_are_no_packets(tmp_path):
    frame, recording = stream(1200), np.arange(1200) // 20
    erratic = np.cumsum(10 ** np.random.default_rng(0).uniform(0, 4, 60))[recording]
    for spec, pauses in (("640ms", 60 * recording), ("32", erratic)):
        table = read_table(saved(tmp_path, frame.assign(time=frame.time + pauses)))
        assert not len(training_windows(table, spec, "auto"))


@pytest.mark.parametrize("spec", ["0", "3", "1.5", "-8", "0s", "two", "1000000", "nan"])
def test_what_is_no_window(spec):
    with pytest.raises(InputError, match="`window=` must be"):
        parse_window(spec)


def test_a_rows_score_lies_between_those_of_the_windows_that_hold_it():
    rows, later = stream(2400), stream(1205, seed=1)
    model = MultiTaskClassifier(window=32, lam=0.01)
    model.fit(rows.drop(columns="label"), rows.label, devices=np.arange(2400) // 1200)
    later.loc[1200:, "time"] += 60
    X, devices = later.drop(columns="label"), np.zeros(1205, int)
    with pytest.warns(UserWarning, match="no prediction for 5 rows"):
        scores = model.decision_function(X, devices=devices)
        predicted = model.predict(X, devices=devices)
    alone = [model.decision_function(X[i : i + 32], devices[:32])[0] for i in (0, 16, 32)]
    assert scores[:49] == pytest.approx(np.interp(np.arange(49), [16, 32, 48], alone))
    assert np.isnan(scores[1200:]).all()
    assert np.mean(predicted == later.label) > 0.93


def test_too_few_windows_hold_a_device_back(tmp_path):
    for rows in (20, 100):
        agent = ordinary_agent("a", read_table(saved(tmp_path, stream(rows))), 0, min_rows=10)
        assert not agent.hello().held_back
        (hello,) = agent.receive(WELCOME, ClockMeter())
        assert isinstance(hello, Hello) and hello.held_back
        assert agent.receive(WELCOME, ClockMeter()) == []
    with pytest.raises(InputError, match="shorter `window=`"):
        ordinary_agent("a", read_table(saved(tmp_path, stream(20))), 0).receive(
            WELCOME, ClockMeter()
        )


def test_a_long_file_is_held_only_as_its_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "PIECE_ROWS", 1000)
    monkeypatch.setattr(cells, "_PLAIN_CELLS", 4000)
    frame = stream(12_000)
    frame.loc[:5000, "label"] = None
    lazy = read_lazily(path := saved(tmp_path, frame))
    whole = read_table(path)
    assert len(lazy) < len(whole) and contents(lazy.whole(None)) == contents(whole)
    (pieces,), (once,) = (
        ordinary_agent("a", t, 0).receive(WELCOME, ClockMeter()) for t in (lazy, whole)
    )
    assert 0.95 * once.rows <= pieces.rows <= once.rows and pieces.unlabelled_rows == 5001
    assert pieces.names == once.names and pieces.means == pytest.approx(once.means, abs=0.1)
    frame.loc[11_999, "x"] = 9
    assert read_lazily(saved(tmp_path, frame)).digest != lazy.digest


@pytest.mark.parametrize(
    "odd", ["", ",,,", "1,NA,2,sit", '1,"2",3,"sit"', "time,x,y,label", "1,2,,"]
)
def test_a_long_csv_is_read_as_a_short_one_is(tmp_path, monkeypatch, odd):
    monkeypatch.setattr(cells, "_PLAIN_CELLS", 400)
    lines = stream(600).to_csv(index=False).splitlines()
    path = tmp_path / "a.csv"
    path.write_text("\n".join([*lines[:400], odd, *lines[400:]]))
    expected = contents(read_table(path))
    monkeypatch.setattr(cells, "_LEAST_PLAIN", 0)
    assert contents(read_table(path)) == expected
    path.write_text("\n".join([*lines[:400], odd, "1,oops,2,sit", *lines[400:]]))
    with pytest.raises(InputError, match="row 402, column 'x'"):
        read_table(path)
