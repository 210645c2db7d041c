"""Dates, clocks and durations: how they are read, and what is learned from them."""

from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest
from arro3.core import Array, DataType

from fedmocha.api.predictor import Predictor
from fedmocha.core.errors import InputError
from fedmocha.preprocessing.kinds.time import has_trend, read_times, time_columns
from fedmocha.tables import read_columns
from fedmocha.tables.arrays import table_of
from fedmocha.tables.device import read_table
from support.tables import contents, parquet, run_of, splits_of, workbook

DAYS = pd.date_range("2024-01-05", periods=30)
SECONDS = (DAYS - pd.Timestamp("1970")).total_seconds().to_numpy()


def from_csv(tmp_path, cells, name="date"):
    frame = pd.DataFrame({name: cells, "label": np.arange(len(cells)) % 2})
    frame.to_csv(tmp_path / "a.csv", index=False)
    return read_table(tmp_path / "a.csv")


def sales(days, spelling="%d/%m/%Y", slope=0.0):
    y = 10 * np.sin(2 * np.pi * days.day_of_year / 365.25) + 3 * (days.day_of_week == 5)
    y += slope * (days - pd.Timestamp("2020")).days
    noise = np.random.default_rng(0).normal(size=(2, len(days)))
    return table_of(pd.DataFrame({"day": days.strftime(spelling), "x": noise[0]}), y + noise[1] / 4)


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f+02:00", "%Y/%m/%d", "%Y%m%d"),
        *("%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y %I:%M %p", "%d.%m.%Y", "%d-%m-%Y %H:%M", "%d-%b-%y"),
        *("%B %d, %Y", "%a, %d %b %Y %H:%M:%S GMT", "%Y年%m月%d日"),
    ],
)
def test_spellings_of_a_date(tmp_path, spelling):
    table = from_csv(tmp_path, [day.strftime(spelling) for day in DAYS])
    assert time_columns(table) == ["date"]
    assert read_times(table, "date")[0] == pytest.approx(SECONDS, abs=1e-3)


@pytest.mark.parametrize("ticks", [1, 10**3, 10**6, 10**9])
def test_epoch_clocks(tmp_path, ticks):
    table = from_csv(tmp_path, SECONDS.astype(int) * ticks, "timestamp")
    assert read_times(table, "timestamp")[0] == pytest.approx(SECONDS, abs=1e-3)


def test_typed_dates(tmp_path):
    labels = [0, 1] * 15
    micros = Array((SECONDS * 1e6).astype(int).tolist(), DataType.int64())
    rows = [["at", "label"], *([date(*d.timetuple()[:3]), 1] for d in DAYS)]
    for table in (
        table_of(pd.DataFrame({"at": DAYS}), labels),
        table_of(pd.DataFrame({"at": DAYS.tz_localize("UTC")}), labels),
        read_table(workbook(tmp_path / "a.xlsx", one=rows)),
        *(
            read_table(parquet(tmp_path / "a.parquet", at=micros.cast(kind), label=labels))
            for kind in (DataType.timestamp("us"), DataType.timestamp("us", tz="Europe/Paris"))
        ),
    ):
        assert time_columns(table) == ["at"]
        assert read_times(table, "at")[0] == pytest.approx(SECONDS, abs=3600)


def test_durations_are_seconds(tmp_path):
    cells, seconds = ["00:36:26", "36:26.5", "1 day, 1:00:00"], [2186, 2186.5, 90_000]
    micros = Array([int(each * 1e6) for each in seconds], DataType.int64())
    for table in (
        from_csv(tmp_path, cells, "lap"),
        table_of(pd.DataFrame({"lap": cells}), None),
        table_of(pd.DataFrame({"lap": pd.to_timedelta(seconds, "s")}), None),
        read_table(
            parquet(tmp_path / "a.pq", lap=micros.cast(DataType.duration("us")), label=[1] * 3)
        ),
    ):
        assert table.numbers.ravel().tolist() == seconds


def test_a_cell_that_is_no_date_is_named(tmp_path):
    table = from_csv(tmp_path, ["13/01/2024", "14/01/2024", "15/01/2024", "01/16/2024"])
    with pytest.raises(InputError, match=r"a\.csv: column 'date': '01/16/2024' is not a date"):
        read_times(table, "date")


def test_ambiguous_dates_are_settled_by_the_fleet_or_the_user_or_refused():
    firsts = sales(pd.date_range("2020-01-01", periods=12, freq="MS"))
    with pytest.raises(InputError, match=r"'day' are ambiguous.*day_first"):
        run_of({"a": firsts}, lam=0.1)
    clear = sales(pd.date_range("2020-01-01", periods=40))
    assert run_of({"a": firsts, "b": clear}, lam=0.1).model().schema.times[0].order == "day"
    frame = pd.DataFrame({"day": np.asarray(firsts.text["day"])})
    told = table_of(frame, firsts.target, columns={"day": {"day_first": True}})
    assert np.ptp(read_times(told, "day")[0]) == 335 * 86_400


def test_cycles_and_a_trend_carry_over_to_later_rows():
    past, later = pd.date_range("2020-01-01", "2021-12-31"), pd.date_range("2022-02-01", periods=9)
    fleet, new = {name: sales(past, slope=0.02) for name in "ab"}, sales(later, slope=0.02)
    errors = {}
    for trend in (False, True):
        model = run_of(fleet, lam=1e-4, trend=trend).model()
        errors[trend] = np.abs(model.scores(new, "a")[0] - new.target).mean()
    assert has_trend(model.schema) and errors[True] < 0.5 < 5 < errors[False]
    assert model.transform.typical_length == pytest.approx(
        (model.transform.rows(fleet["a"], None).matrix[:, :-1] ** 2).sum(axis=1).mean(), rel=0.01
    )
    # One row cannot show its order, so the model's holds.
    assert model.scores(sales(later[2:3]), "a")[0, 0] == pytest.approx(new.target[2], abs=1)


def test_the_newest_rows_are_the_test_wherever_they_stand_in_the_file():
    days = DAYS.repeat(3)[np.random.default_rng(0).permutation(90)]
    train, test = splits_of(sales(days)).hold_out(0.25, 0)
    assert days[train].max() < days[test].min() and 20 < len(test) < 26


def since_1970(*moment):
    return (datetime(*moment) - datetime(1970, 1, 1)).total_seconds()


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-01-31_22-30-15", "2024_01_31_22_30_15", "20240131_223015", "20240131T223015Z"),
        *("2024-01-31 22:30:15 +0000 UTC", "2024-01-31 22.30.15", "2024-01-31 22:30:15,000"),
        *("2024-01-31T22:30:15+01:00[Europe/Paris]", "31/Jan/2024:22:30:15 -0500"),
        *("Wed Jan 31 22:30:15 CET 2024", "Wednesday, January 31st, 2024 at 10:30:15 p.m."),
        *("31. Januar 2024 22:30:15", "31 janv. 2024 22:30:15", "31 de enero de 2024 22:30:15"),
        *("Wed Jan 31 2024 22:30:15 GMT+0100 (Central European Time)", "2024. 1. 31. 22:30:15"),
    ],
)
def test_a_time_is_read_wholly(tmp_path, cell):
    table = from_csv(tmp_path, [cell] * 2)
    assert time_columns(table) == ["date"]
    assert read_times(table, "date")[0][0] == since_1970(2024, 1, 31, 22, 30, 15)


@pytest.mark.parametrize(
    ("cell", "moment"),
    [
        ("2024-02-29 24:00:00", (2024, 3, 1)),
        ("31/12/2024 24:00", (2025, 1, 1)),
        ("2024-01-31_10-15", (2024, 1, 31, 10, 15)),
        ("1/31/24 12:05 AM", (2024, 1, 31, 0, 5)),
        ("4. März 2024 02:00", (2024, 3, 4, 2)),
        ("2024/1/31 9:5:7", (2024, 1, 31, 9, 5, 7)),
        ("March 2024", (2024, 3, 1)),
    ],
)
def test_times_that_are_easily_misread(tmp_path, cell, moment):
    assert read_times(from_csv(tmp_path, [cell] * 2), "date")[0][0] == since_1970(*moment)


@pytest.mark.parametrize(
    "cell", ["Jan-22", "2024-01-31 24:30", "2024-01-31 10:15 ish", "4 marca 2024", "2024-02-30"]
)
def test_what_cannot_be_read_wholly_is_refused(tmp_path, cell):
    table = from_csv(tmp_path, [cell] * 2)
    assert time_columns(table) == ["date"]
    with pytest.raises(InputError, match=r"is not a date.*`format`"):
        read_times(table, "date")


@pytest.mark.parametrize(
    ("form", "cells"),
    [
        ("%b-%y", ["Feb-22", "Mar-22"]),
        ("%d%m%Y", [1022022, 1032022]),
        ("%m.%Y", ["02.2022", "03.2022"]),
    ],
)
def test_a_declared_format(tmp_path, form, cells):
    frame, columns = pd.DataFrame({"date": cells, "label": 1}), {"date": {"format": form}}
    frame.to_csv(tmp_path / "a.csv", index=False)
    for table in (
        read_table(tmp_path / "a.csv", columns=columns),
        table_of(frame, None, columns=columns),
    ):
        expected = [since_1970(2022, 2, 1), since_1970(2022, 3, 1)]
        assert read_times(table, "date")[0].tolist() == expected


def test_a_model_keeps_the_format_of_a_date_that_has_its_time_apart(tmp_path):
    at = pd.date_range("2020-03-01", periods=60, freq="3h")
    frame = pd.DataFrame({"date": at.strftime("%y%m.%d"), "time": at.strftime("%H:%M")})
    model = run_of(
        {"a": table_of(frame, daily(at)[1], columns={"date": {"format": "%y%m.%d"}})}, lam=1e-5
    ).model()
    (tmp_path / "a.csv").write_text("date,time\n2003.10,12:00\n")
    table = read_table(tmp_path / "a.csv", need_target=False, schema=model.schema)
    assert read_times(table, "date + time")[0].tolist() == [since_1970(2020, 3, 10, 12)]


def test_a_model_keeps_the_format(tmp_path):
    days = pd.date_range("2020-01-01", periods=60)
    frame = pd.DataFrame({"day": days.strftime("%y%m%d")})
    table = table_of(
        frame,
        3.0 * (days.day_of_week == 5) + days.day / 1000,
        columns={"day": {"format": "%y%m%d"}},
    )
    model = run_of({"a": table}, lam=1e-5).model()
    (tmp_path / "a.csv").write_text("day\n200307\n200308\n")
    read = read_table(tmp_path / "a.csv", need_target=False, schema=model.schema)
    assert model.scores(read, "a")[0] == pytest.approx([3, 0], abs=0.1)
    for cells in ([200307, 200308], pd.date_range("2020-03-07", periods=2)):
        answers = Predictor(model).predict(pd.DataFrame({"day": cells}), "a")
        assert answers == pytest.approx([3, 0], abs=0.1)


@pytest.mark.parametrize("wild", [0, 4294967295])
@pytest.mark.parametrize("sound", [SECONDS, SECONDS * 1e3, SECONDS * 1e9, DAYS.strftime("%F")])
def test_one_wild_cell_does_not_change_how_a_clock_is_read(tmp_path, sound, wild):
    table = from_csv(tmp_path, [wild, *sound], "timestamp")
    assert read_times(table, "timestamp")[0][1:] == pytest.approx(SECONDS, abs=1e-3)


@pytest.mark.parametrize(
    ("day", "hour"),
    [("%F", "%T"), ("%d/%m/%Y", "%H:%M"), ("%Y%m%d", "%I:%M %p"), ("%d.%m.%Y", "%H.%M.%S")],
)
def test_a_date_and_its_time_of_day_are_one_column(tmp_path, day, hour):
    at = pd.date_range("2024-03-11", periods=60, freq="130min")
    wave = np.cos(2 * np.pi * (at.hour + at.minute / 60) / 24)
    frame = pd.DataFrame({"Date": at.strftime(day), "Time": at.strftime(hour), "label": wave})
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    table = read_table(path)
    expected = (at - pd.Timestamp("1970")).total_seconds().tolist()
    assert read_times(table, "Date + Time")[0].tolist() == expected
    model = run_of({"a": table}, lam=1e-5).model()
    scored = read_table(path, need_target=False, schema=model.schema)
    assert model.scores(scored, "a")[0] == pytest.approx(wave, abs=0.05)
    for rows in (pd.read_csv(path), pd.DataFrame({"Date": at.normalize(), "Time": at.time})):
        assert Predictor(model).predict(rows, "a") == pytest.approx(wave, abs=0.05)


def test_a_duration_beside_a_date_stays_a_number(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "date,time,lap_time,label\n2024-01-31,19:30,1:05,0\n2024-02-01,36:26,1:10,1\n"
    )
    cells = contents(read_table(path))
    assert (cells["time"], cells["lap_time"]) == ([1170, 2186], [65, 70])


def daily(at):
    """Rows whose label follows the clock on the wall."""
    return pd.DataFrame({"at": at}), np.cos(2 * np.pi * at.hour.to_numpy() / 24)


def test_the_same_instants_predict_the_same_in_any_zone():
    starts = {"Asia/Tokyo": "2024-01-08", "Europe/Paris": "2024-01-08", "US/Eastern": "2024-03-04"}
    spans = {z: pd.date_range(start, periods=120, freq="3h", tz=z) for z, start in starts.items()}
    fleet = {zone.replace("/", "-"): table_of(*daily(at)) for zone, at in spans.items()}
    model = Predictor(run_of(fleet, lam=1e-5, trend=False).model())
    for device, (zone, at) in zip(fleet, spans.items(), strict=True):
        # Paris was seen in winter alone, and its clocks have since gone forward.
        summer = pd.date_range("2024-07-01", periods=8, freq="3h", tz=zone)
        for times in (at, summer):
            rows, truth = daily(times)
            assert model.predict(rows, device) == pytest.approx(truth, abs=0.05)
        for times in (at,) if zone == "Europe/Paris" else (at, summer):
            epochs = (times - pd.Timestamp("1970", tz="UTC")).total_seconds()
            for cells in (
                times.tz_convert("UTC"),
                times.tz_convert("Asia/Kolkata"),
                times.tz_localize(None),
                epochs,
            ):
                answers = model.predict(pd.DataFrame({"at": cells}), device)
                assert answers == pytest.approx(daily(times)[1], abs=0.05)


def test_a_times_range_is_two_dates(tmp_path):
    (path := tmp_path / "columns.toml").write_text(
        '[at]\nkind = "time"\nrange = [1970-01-02, "2024-01-31 12:00"]\n'
    )
    assert read_columns(path)["at"].range == (86_400, since_1970(2024, 1, 31, 12))
    with pytest.raises(InputError, match="`range` is two times"):
        read_columns({"at": {"kind": "time", "range": ["then", "now"]}})


def test_a_spreadsheets_count_of_days_is_a_date_where_the_model_has_one():
    at = pd.date_range("2024-01-08", periods=120, freq="3h")
    rows, truth = daily(at)
    model = Predictor(run_of({"a": table_of(rows, truth)}, lam=1e-5).model())
    counts = (at - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
    assert model.predict(pd.DataFrame({"at": counts}), "a") == pytest.approx(truth, abs=0.05)
