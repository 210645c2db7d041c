"""Dates, clocks and durations: how they are read, and what is learned from them."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from arro3.core import Array, DataType

from fedmocha.core.errors import InputError
from fedmocha.core.kinds.time import has_trend, read_times, time_columns
from fedmocha.tables.arrays import table_of
from fedmocha.tables.device import read_table
from support.tables import parquet, run_of, splits_of, workbook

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
