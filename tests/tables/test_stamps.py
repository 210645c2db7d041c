"""A long clock is held in one array, and reads just as its cells would one by one."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from fedmocha.core.errors import InputError
from fedmocha.data.row_hashes import row_hashes
from fedmocha.data.stamps import Stamps
from fedmocha.preprocessing.kinds.time import read_times
from fedmocha.preprocessing.summary import fingerprint
from fedmocha.storage.packed_table import pack, unpack
from fedmocha.tables.arrays import table_of
from fedmocha.tables.device import read_table
from fedmocha.tables.pieces import joined

ISO = "%Y-%m-%d %H:%M:%S"


def log(form=ISO, rows=3_000):
    times = pd.date_range("2024-02-20", periods=rows, freq="17min", tz="Europe/Paris")
    return pd.DataFrame({"time": times.strftime(form), "x": 1.5, "label": np.arange(rows) % 7.0})


def both_ways(frame, path):
    frame.to_csv(path, index=False)
    with patch("fedmocha.tables.builder.clock_pattern", return_value=b""):
        as_words = read_table(path)
    return read_table(path), as_words


def assert_same(table, other):
    clock, others = table.text["time"], other.text["time"]
    assert tuple(clock.levels) == tuple(others.levels) and (clock.codes == others.codes).all()
    np.testing.assert_array_equal(read_times(table, "time")[0], read_times(other, "time")[0])
    assert (row_hashes(table) == row_hashes(other)).all()


@pytest.mark.parametrize(
    "form", [ISO, "%Y-%m-%dT%H:%M", "%Y-%m-%dT%H:%M:%S.%f%z", "%d/%m/%Y %H:%M", "%d %b %Y %I:%M %p"]
)
@pytest.mark.parametrize("is_tidy", [True, False])
def test_stamps_are_the_words_that_they_stand_for(tmp_path, form, is_tidy):
    frame = log(form)
    if not is_tidy:
        frame = frame.sample(4_000, replace=True, random_state=0, ignore_index=True)
        frame.loc[::97, "time"] = ""
    table, as_words = both_ways(frame, tmp_path / "log.csv")
    assert isinstance(table.text["time"].levels, Stamps)
    assert_same(table, as_words)
    assert fingerprint(table, b"salt") == fingerprint(as_words, b"salt")
    assert_same(unpack(*pack(table)), as_words)
    assert_same(table_of(frame[["time", "x"]], frame.label), as_words)
    assert_same(joined([table.take(slice(2_992)), as_words.take(slice(2_992, None))]), table)


@pytest.mark.parametrize("cell", ["NA", "2024-03-01 7:00:00", "2024-03-01 24:00:00"])
def test_an_odd_cell_late_in_the_file_is_read_as_ever(tmp_path, cell):
    frame = log()
    frame.loc[2_900, "time"] = cell
    assert_same(*both_ways(frame, tmp_path / "log.csv"))


def test_a_stamp_that_is_no_date_is_named(tmp_path):
    frame = log()
    frame.loc[2_900, "time"] = "2024-02-31 10:00:00"
    with pytest.raises(InputError, match="'2024-02-31 10:00:00' is not a date"):
        read_times(both_ways(frame, tmp_path / "log.csv")[0], "time")


def test_a_frames_own_times_read_as_their_spellings_do():
    frame = log()
    frame.loc[5, "time"] = ""
    typed = frame.assign(time=pd.to_datetime(frame.time))
    times = [read_times(table_of(x[["time"]], x.label), "time")[0] for x in (frame, typed)]
    np.testing.assert_array_equal(*times)
