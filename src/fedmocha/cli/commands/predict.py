"""`fedmocha predict`: a model's answer for each row of a file, as CSV."""

import argparse
import csv
import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedmocha.cli.data_options import add_column_arguments
from fedmocha.cli.model_options import add_as_is_argument, add_model_argument, scoring_model_from
from fedmocha.core.errors import InputError

if TYPE_CHECKING:
    from fedmocha.core.arrays import Array, Indices
    from fedmocha.data.table import Table
    from fedmocha.models.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="a table with the model's columns, in any order"
    )
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument(
        "--device", metavar="NAME", help="whose model to use (default: the fleet's mean model)"
    )
    whose.add_argument(
        "--device-column", metavar="COLUMN", help="score each row with the device that it names"
    )
    parser.add_argument(
        "--interval",
        type=float,
        metavar="SHARE",
        help="for a quantity, add the `lower` and `upper` that this share of values lie between",
    )
    add_as_is_argument(parser)
    add_column_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from fedmocha.core.words import listing
    from fedmocha.models.row_checks import wild_note
    from fedmocha.preprocessing.transform import FORECASTS_ONLY
    from fedmocha.tables import read_columns
    from fedmocha.tables.device import read_rows
    from fedmocha.tables.fleet import rows_by_device
    from fedmocha.tables.layout import Request

    model = scoring_model_from(args)
    if model.schema.outlook:
        raise InputError(FORECASTS_ONLY)
    columns = read_columns(args.columns)
    request = Request(args.label, args.ignore, args.device_column, False, model.schema, columns)
    table, owners = read_rows(args.file, request)
    request.check_declared(args.file)
    groups = rows_by_device(owners) if args.device_column else {}
    if args.device_column:
        wild = model.check_rows_by_device(table, groups)
        scores = model.scores_by_device(table, groups)
        if strangers := [name for name in groups if name not in model.positions]:
            print(f"Using the fleet's mean model for {listing(strangers)}.", file=sys.stderr)
    else:
        wild = model.check_rows(table, args.device)
        scores = model.scores(table, args.device)
        if args.device is None and len(model.devices) > 1:
            print("Using the fleet's mean model; --device picks a device's own.", file=sys.stderr)
    answers = _columns(model, scores)
    if args.interval is not None:
        answers["lower"], answers["upper"] = _intervals(model, scores[0], groups, args).tolist()
    if wild:
        print(wild_note(wild), file=sys.stderr)
    _report_gaps(model, table)
    _write(answers, _unanswered(model, scores))


def _intervals(
    model: "Model", predicted: "Array", groups: "dict[str, Indices]", args: argparse.Namespace
) -> "Array":
    ends = model.interval(predicted, args.device, args.interval)
    for name, rows in groups.items():
        own = name if name in model.positions else None
        ends[:, rows] = model.interval(predicted[rows], own, args.interval)
    return ends


def _report_gaps(model: "Model", table: "Table") -> None:
    """Say what the model had to do without."""
    import numpy as np

    from fedmocha.core.columns import without
    from fedmocha.core.words import key, listing, quote

    if empty := np.isnan(table.numbers.data if table.sparse else table.numbers).sum():
        print(f"Empty cells filled with the fleet's mean: {empty:,}.", file=sys.stderr)
    known = {key(column.name): column.values for column in model.schema.text}
    for name, column in table.text.items():
        if key(name) in known and (new := without(column.levels, known[key(name)])):
            print(f"New to the model in {quote(name)}, so unused: {listing(new)}.", file=sys.stderr)


def _unanswered(model: "Model", scores: "Array") -> list[bool]:
    """Whether each row is left without an answer, and a word on how many are."""
    import numpy as np

    empty = np.isnan(scores[0])
    if empty.any():
        print(
            f"Rows left empty, in stretches too short for a window of {model.schema.window}: "
            f"{empty.sum():,}.",
            file=sys.stderr,
        )
    return list(empty.tolist())


def _columns(model: "Model", scores: "Array") -> dict[str, list[Any]]:
    from fedmocha.tables.values import guard

    classes = [guard(label) for label in model.schema.classes]
    if not classes:
        return {"prediction": scores[0].tolist()}
    columns = {"prediction": [classes[choice] for choice in model.choices(scores).tolist()]}
    if len(scores) == 1:
        columns["score"] = scores[0].tolist()
    else:
        columns |= zip((f"score_{label}" for label in classes), scores.tolist(), strict=True)
    if model.has_probabilities:
        chances = model.probabilities(scores).tolist()
        columns |= zip((f"probability_{label}" for label in classes), chances, strict=True)
    return columns


def _write(columns: dict[str, list[Any]], empty: list[bool]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    lines, blank = zip(*columns.values(), strict=True), ("",) * len(columns)
    writer.writerows(blank if skip else line for line, skip in zip(lines, empty, strict=True))
