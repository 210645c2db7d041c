"""Under private training's declarations, no row has any bearing on how another is read."""

import csv
import json
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from fedmocha.data.row_hashes import row_hashes
from fedmocha.data.table import Text
from fedmocha.preprocessing.kinds.dates import seconds_of
from fedmocha.tables.arrays import as_rows, table_of
from fedmocha.tables.declarations import private_columns
from fedmocha.tables.device import read_rows, read_table
from fedmocha.tables.layout import Request
from support.tables import parquet, workbook

COLUMNS = private_columns(
    {
        "x": {"range": [0, 9], "missing": ["-99", "lost"]},
        "ward": {"values": ["Yes", "07", "true", "NA"]},
        "date": {"kind": "time"},
        "first": {"day_first": True},
        "formed": {"format": "%d%m%Y"},
        "time": {"kind": "time"},
        "label": {"values": ["a", "B"]},
    }
)
WRITTEN = [
    *("", "NA", "1", "7", "007", "2.5", "-99", "lost", "inf", "-1e999", "1e30", "5_1", "١٢", "12%"),
    *("Yes", "yes", "YES.", "True", "a", "b", "A", "unknown", "total", "=?", "[0.5]", "é", "1:30"),
    *("0", "1700000000", "1700000000.25", "1700000000123", "1700000000123456789", "4294967295"),
    *("2024-01-31", "2024-01-31T10:30:00+09:00", "01/02/2024", "13/02/2024", "02/13/2024"),
    *("Jan-22", "20240131", "20241399", "45000", "1022024", "01022024", "9999-12-31 24:00"),
]
TYPED = [None, True, 0, 7, 2.5, 1_700_000_000, 1_700_000_000_123, 1e300]
OBJECTS = [10**400, Decimal("sNaN"), 1j, b"\xff", [1, 2], {"k": 1}, date(2024, 1, 31), pd.NaT]


def as_csv(path, rows):
    with (path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([COLUMNS, *rows])
    return read_rows(path / "a.csv", Request(columns=COLUMNS))[0]


def as_json_lines(path, rows):
    lines = (json.dumps(dict(zip(COLUMNS, row, strict=True))) for row in rows)
    (path / "a.jsonl").write_text("\n".join(lines))
    return read_rows(path / "a.jsonl", Request(columns=COLUMNS))[0]


def as_parquet(path, rows):
    columns = dict(zip(COLUMNS, map(list, zip(*rows, strict=True)), strict=True))
    return read_rows(parquet(path / "a.parquet", **columns), Request(columns=COLUMNS))[0]


def as_workbook(path, rows):
    return read_rows(workbook(path / "a.xlsx", s=[COLUMNS, *rows]), Request(columns=COLUMNS))[0]


def as_dicts(_, rows):
    dicts = [dict(zip(COLUMNS, row[:-1], strict=False)) for row in rows]
    return table_of(as_rows(dicts), [row[-1] for row in rows], columns=COLUMNS)


def meaning(table, row):
    """All that private training takes from one row."""
    cells = {name: table.column(name) for name in (*table.names, *table.text)}
    for name, said in table.declared.items():
        if said.kind == "time":
            cells[name] = seconds_of(name, cells[name], said=said)[0]
    levels = [each.levels for each in (*cells.values(), table.target) if isinstance(each, Text)]
    read = [(name, str(np.asarray(column)[row])) for name, column in cells.items()]
    return table.names, levels, read, np.asarray(table.target)[row], row_hashes(table)[row]


@pytest.mark.parametrize(
    ("route", "pool", "count"),
    [
        (as_csv, WRITTEN, 150),
        (as_parquet, WRITTEN, 60),
        (as_workbook, WRITTEN + TYPED, 20),
        (as_json_lines, WRITTEN + TYPED, 100),
        (as_dicts, WRITTEN + TYPED + OBJECTS, 150),
    ],
)
def test_a_row_is_read_the_same_alone_and_among_any_others(tmp_path, route, pool, count):
    picks = np.random.default_rng(0).integers(len(pool), size=(count, len(COLUMNS)))
    rows = [[pool[i] for i in row] for row in picks]
    together = route(tmp_path, rows)
    assert len(together) == count
    for i, row in enumerate(rows):
        assert meaning(route(tmp_path, [row]), 0) == meaning(together, i), row


def seconds(*moment):
    return (datetime(*moment) - datetime(1970, 1, 1)).total_seconds()


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ({"kind": "time"}, [np.nan, np.nan, np.nan]),
        ({"day_first": True}, [seconds(2024, 2, 1), seconds(2024, 2, 13), np.nan]),
        ({"day_first": False}, [seconds(2024, 1, 2), np.nan, seconds(2024, 2, 13)]),
        ({"format": "%d/%m/%Y"}, [seconds(2024, 2, 1), seconds(2024, 2, 13), np.nan]),
    ],
)
def test_only_a_declaration_says_whether_the_day_comes_first(said, expected):
    frame = pd.DataFrame({"at": ["01/02/2024", "13/02/2024", "02/13/2024", "2024-03-04"]})
    table = table_of(frame, None, columns=private_columns({"at": said}))
    read = seconds_of("at", table.column("at"), said=table.declared["at"])[0]
    np.testing.assert_array_equal(read, [*expected, seconds(2024, 3, 4)])


def test_each_cell_of_an_epoch_clock_has_its_own_unit():
    frame = pd.DataFrame({"at": [0, 0, 0, 0, 0, 1.7e9, 1.7e12, 1.7e15, 1.7e18, 1e30]})
    table = table_of(frame, None, columns=private_columns({"at": {"kind": "time"}}))
    read = seconds_of("at", table.column("at"), said=table.declared["at"])[0]
    np.testing.assert_array_equal(read, [0] * 5 + [1.7e9] * 4 + [np.nan])


def test_a_row_that_does_not_fit_is_passed_over_and_an_undeclared_target_is_words(tmp_path, caplog):
    rows = f'x,label\n1,4\n2\n"1,250",oops\n3,4,5\n{"long" * 40_000},4\nTotal,4\n'
    (tmp_path / "a.csv").write_text(rows)
    table = read_table(tmp_path / "a.csv", columns=private_columns({"x": {"range": [0, 9]}}))
    np.testing.assert_array_equal(table.numbers.ravel(), [1, 1250, np.nan, np.nan])
    assert np.asarray(table.target).tolist() == ["4", "oops", "4", "4"]
    assert "rows '3', '5'" in caplog.text
