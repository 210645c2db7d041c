"""`fedmocha evaluate`: a stored model's error on labelled rows."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedmocha.cli.data_options import add_column_arguments
from fedmocha.cli.model_options import (
    add_as_is_argument,
    add_model_argument,
    request_for,
    scoring_model_from,
)
from fedmocha.cli.text import MOST_DEVICES_LISTED, aligned, for_terminal
from fedmocha.core.figures import beside_naive, count, error_text, found_text

if TYPE_CHECKING:
    from fedmocha.data.table import Table
    from fedmocha.models.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "data",
        type=Path,
        metavar="DATA",
        help="labelled rows that the model has not seen: one device's table, or a fleet as "
        "`run` takes it",
    )
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument(
        "--device",
        metavar="NAME",
        help="whose model scores one table (default: the only one, or that of the file's name)",
    )
    whose.add_argument(
        "--device-column", metavar="COLUMN", help="the column that says whose each row is"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_as_is_argument(parser)
    add_column_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from fedmocha.core.words import listing
    from fedmocha.models.evaluation import evaluate, of_the_fleet
    from fedmocha.models.row_checks import wild_note

    model = scoring_model_from(args)
    tables = _tables(args, model)
    wild: Counter[str] = Counter()
    devices = {}
    for name, table in tables.items():
        own = name if name in model.positions else None
        wild += model.check_rows(table, own)
        devices[name] = evaluate(model, table, own, as_is=args.as_is)
    figures = of_the_fleet(model, devices)
    notes = [wild_note(wild)] if wild else []
    if strangers := [name for name in tables if name not in model.positions]:
        notes.append(f"Using the fleet's mean model for {listing(strangers)}.")
    for note in (*notes, *_rows_apart(figures)):
        print(for_terminal(note), file=sys.stderr)
    forecasts = model.schema.outlook is not None
    print(json.dumps(figures) if args.json else "\n".join(_lines(figures, forecasts)))


def _tables(args: argparse.Namespace, model: "Model") -> "dict[str, Table]":
    """By device, and with their unlabelled rows."""
    from fedmocha.tables.device import device_name, read_device, read_rows
    from fedmocha.tables.fleet import is_folder_of_devices, read_folder, rows_by_device, split_table

    path, request = args.data, request_for(args, model)
    if args.device:
        tables = {args.device: read_device(path, request)}
    elif is_folder_of_devices(path, args.device_column):
        tables = read_folder(path, request)
    else:
        table, owners = read_rows(path, request)
        name = model.devices[0] if len(model.devices) == 1 else device_name(path)
        tables = {name: table} if owners is None else split_table(table, rows_by_device(owners))
    request.check_declared(path)
    return tables


def _rows_apart(figures: Mapping[str, Any]) -> list[str]:
    reasons = {
        "unknown_labels": "Rows counted as wrong, for a label that the model lacks",
        "wild_targets": "Rows left out, for a target that is wild or stands for a missing one",
        "unanswered": "Rows left out, in stretches too short for a window",
    }
    return [f"{reason}: {figures[name]:,}." for name, reason in reasons.items() if figures[name]]


def _lines(figures: Mapping[str, Any], forecasts: bool) -> list[str]:
    from fedmocha.core.words import quote

    classes, devices = figures["classes"], [each for each in figures["devices"] if each["rows"]]
    measure = "error" if classes else "RMSE"
    rows = count(figures["rows"], "forecast" if forecasts else "row")
    scope = f"On {rows} of {count(len(devices), 'device')}"
    error, naive = figures["error"], figures["naive_error"]
    lines = [f"{scope}: {beside_naive(error, naive, measure, forecasts=forecasts)}."]
    if figures["positives"]:
        lines.append(found_text(figures["found"], figures["positives"], quote(classes[1])))
    if figures["auc"] is not None:
        lines.append(f"Balanced error {figures['balanced_error']:.2%}, AUC {figures['auc']:.4f}.")
    if figures["log_loss"] is not None:
        lines.append(f"Log loss {figures['log_loss']:.4g}.")
    if 1 < len(devices) <= MOST_DEVICES_LISTED:
        table = [["Device", "Rows", "Error" if classes else measure, "Naive"]]
        for each in devices:
            errors = (error_text(each[name], measure) for name in ("error", "naive_error"))
            table.append([each["name"], f"{each['rows']:,}", *errors])
        lines += ["", *aligned(table)]
    return list(map(for_terminal, lines))
