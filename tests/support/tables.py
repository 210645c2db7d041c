"""Small tables and schemas for tests."""

import numpy as np
import pandas as pd
import xlsxwriter
from arro3.core import Array, DataType
from arro3.core import Table as ArrowTable
from arro3.io import write_parquet

from fedmocha.core.job import Job
from fedmocha.device_agent.dataset import Dataset
from fedmocha.preprocessing.batches import TableBatch
from fedmocha.preprocessing.cover import NO_COVER
from fedmocha.preprocessing.schema import agree, check_match
from fedmocha.preprocessing.summary import summarize
from fedmocha.preprocessing.wellformed import check_schema, check_summary
from fedmocha.protocol.outline import Welcome
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.tables.arrays import table_of


def labelled(labels):
    """A table of one dull column with these labels."""
    return table_of(np.arange(len(labels))[:, None], labels)


def summary_of(table, *, positive=None, target="auto", which=None):
    welcome = Welcome(0, 0.0, positive, target, True, True, salt=1)
    (summary,) = summarize(TableBatch([table]), [which], welcome, [None], NO_COVER, [{}])
    check_summary(summary)
    return summary


def run_of(fleet, **options):
    return simulate(fleet, Job(**options), World.instant())


def trained(fleet, **options):
    return run_of(fleet, **options).result()


def splits_of(table, name="a", **welcome):
    terms = {"positive": None, "target": "auto", "wants_summary": True, "wants_spreads": True}
    return Dataset(table, Welcome(0, 0.0, **terms | welcome), 0, name).splits


def schema_of(*tables, positive=None, target="auto"):
    """What a coordinator would agree on, had these devices joined in this order."""
    summaries = [summary_of(table, positive=positive, target=target) for table in tables]
    for summary in summaries:
        check_match(summaries[0], summary, target)
    schema = agree({f"{i:03}": summary for i, summary in enumerate(summaries)}, target).schema
    check_schema(schema)
    return schema


def contents(table):
    """Everything in a table, in a form that ignores the order and letter case of columns."""
    numbers = np.where(np.isnan(table.numbers), None, table.numbers)
    columns = dict(zip(table.names, numbers.T, strict=True)) | table.text
    return {name.lower(): np.asarray(column).tolist() for name, column in columns.items()} | {
        "target": np.asarray(table.target).tolist()
    }


def workbook(path, **sheets):
    """Each sheet's rows, starting at C2."""
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number + 1, 2, row)
    return path


def parquet(path, metadata=None, **columns):
    """Columns are Arrow arrays, or lists whose first cell gives the type."""
    types = {str: DataType.string(), float: DataType.float64(), int: DataType.int64()}
    types[bool] = DataType.bool()
    arrays = {
        name: Array(cells, types[type(cells[0])]) if isinstance(cells, list) else cells
        for name, cells in columns.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    table = ArrowTable.from_pydict(arrays, metadata=metadata)
    write_parquet(table, path, key_value_metadata=metadata)
    return path


def stream(rows, seed=0):
    """At 50 Hz, in bouts of 200 rows that differ only in how fast they swing."""
    at, noise = np.arange(rows), np.random.default_rng(seed).normal(size=(2, rows)) / 4
    running = at // 200 % 2
    x, y = (np.sin(at * (0.3 + running)) + noise).round(3)
    return pd.DataFrame(
        {"time": at / 50, "x": x, "y": y, "label": np.array(["sit", "run"])[running]}
    )


def diary(rows, seed=0):
    """A column of every kind, each of which tells something of the label."""
    random = np.random.default_rng(seed)
    days = pd.date_range("2024-01-01", periods=rows)
    mood, filler = random.integers(2, size=rows), ["the", "day", "was", "so", "and", "long", "wet"]
    notes = [" ".join([*random.choice(filler, 5), ["Awful!", "lovely"][each]]) for each in mood]
    frame = pd.DataFrame({"date": days, "note": notes, "x": random.normal(size=rows)})
    frame["place"] = random.choice(["home", "work"], rows)
    frame["vector"] = list(random.normal(size=(rows, 3)).round(3))
    frame["label"] = 3 * mood + 2 * (days.day_of_week == 6) + frame.x + (frame.place == "home")
    frame["label"] += [each[1] for each in frame.vector]
    return frame
