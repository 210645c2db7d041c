"""`fedmocha adapt`: a model for a device that took no part in training."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedmocha.cli.data_options import add_column_arguments
from fedmocha.cli.model_options import (
    add_as_is_argument,
    add_model_argument,
    model_from,
    request_for,
)
from fedmocha.core.errors import InputError
from fedmocha.core.limits import check_device_name

if TYPE_CHECKING:
    from fedmocha.data.table import Table
    from fedmocha.models.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "file",
        type=Path,
        nargs="?",
        metavar="FILE",
        help="the device's labelled rows; without any it gets the fleet's mean model",
    )
    parser.add_argument("--out", type=Path, required=True, help="an .npz, or a folder for one")
    parser.add_argument("--name", help="the device's name (default: FILE's stem)")
    add_as_is_argument(parser)
    add_column_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from fedmocha.models.forecasting import history_of
    from fedmocha.preprocessing.forecasts.training import training_rows
    from fedmocha.storage.model_file import model_path, write_model
    from fedmocha.tables.device import device_name, read_device, read_table

    fleet = model_from(args).as_is if args.as_is else model_from(args)
    fleet = replace(fleet.generations()[0], basis=None)
    name = args.name or (device_name(args.file) if args.file else "fleet")
    check_device_name(name)
    path = args.out if args.out.suffix.lower() == ".npz" else args.out / "model.npz"
    if path.exists() and path.samefile(model_path(args.model)):
        raise InputError(f"--out would replace the fleet's model, {path}: give another")
    if args.file is None:
        model = _mean_model(fleet, name)
    elif outlook := fleet.schema.outlook:
        history = read_device(args.file, request_for(args, fleet))
        history_of(fleet, history)  # Refuses another step, or missing columns.
        rows = training_rows(history, str(outlook.steps), outlook)
        model = _adapted(fleet, rows, name) if len(rows) else _mean_model(fleet, name)
    else:
        table = read_table(
            args.file,
            label=args.label,
            ignore=args.ignore,
            schema=fleet.schema,
            columns=args.columns,
        )
        model = _adapted(fleet, _sound_rows(fleet, table, args.as_is), name)
        if (model.weights[0] == fleet.weights_of(None)).all():
            print("These rows tell too little yet, so this is the fleet's model.", file=sys.stderr)
    model = replace(model, spreads={"": fleet.spreads[""]} if "" in fleet.spreads else {})
    path.parent.mkdir(parents=True, exist_ok=True)
    write_model(path, model)
    print(path)


def _mean_model(fleet: "Model", name: str) -> "Model":
    mean = fleet.weights_of(None)[None]
    return replace(fleet, devices=(name,), weights=mean, relationships=None, scaling={})


def _sound_rows(fleet: "Model", table: "Table", as_is: bool) -> "Table":
    """The rows or windows to learn from, as a member would have them."""
    from fedmocha.models.row_checks import wild_note
    from fedmocha.preprocessing.cleaning import with_targets
    from fedmocha.preprocessing.sound_rows import without_wild_rows
    from fedmocha.preprocessing.windows import labelled_windows

    fleet.check_labels(table)
    if wild := fleet.check_rows(table):
        print(wild_note(wild), file=sys.stderr)
    if not fleet.schema.window:
        return (with_targets if as_is else without_wild_rows)(table, fleet.target_kind)
    windows = labelled_windows(with_targets(table, fleet.target_kind), fleet.schema)
    if not len(windows):
        raise table.error(f"no stretch with one label fills a window of {fleet.schema.window}")
    return windows


def _adapted(fleet: "Model", table: "Table", name: str) -> "Model":
    import numpy as np

    from fedmocha.device_agent.meter import ClockMeter
    from fedmocha.device_agent.refine import refine
    from fedmocha.models.forest import TreeModel

    if isinstance(table.target, np.ndarray) and (table.target < 0).any():
        fleet = replace(fleet, schema=replace(fleet.schema, never_negative=False))
    if isinstance(fleet, TreeModel):
        from fedmocha.methods.trees.booster import adapt

        return adapt(fleet, table, name, ClockMeter())
    if fleet.privacy:
        from fedmocha.methods.private.finish import finished

        return finished(_mean_model(fleet, name), table)
    return refine(fleet, table, name, ClockMeter())
