"""`fedmocha adapt`: a model for a device that took no part in training."""

import argparse
import sys
from pathlib import Path

from fedmocha.cli.data_options import add_column_arguments
from fedmocha.cli.model_options import add_as_is_argument, add_model_argument, model_from
from fedmocha.core.errors import EXIT_DONE, InputError
from fedmocha.core.limits import check_device_name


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


def run(args: argparse.Namespace) -> int:
    from dataclasses import replace

    from fedmocha.storage.model_file import model_path, write_model
    from fedmocha.tables.device import device_name, read_table

    fleet = model_from(args).as_is if args.as_is else model_from(args)
    name = args.name or (device_name(args.file) if args.file else "fleet")
    check_device_name(name)
    path = args.out if args.out.suffix.lower() == ".npz" else args.out / "model.npz"
    if path.exists() and path.samefile(model_path(args.model)):
        raise InputError(f"--out would replace the fleet's model, {path}: give another")
    if args.file is None:
        mean = fleet.weights_of(None)[None]
        model = replace(fleet, devices=(name,), weights=mean, relationships=None, units={})
    else:
        from fedmocha.core.cleaning import with_targets
        from fedmocha.core.forest import TreeModel
        from fedmocha.core.row_checks import wild_note
        from fedmocha.core.windows import labelled_windows
        from fedmocha.device_agent.meter import ClockMeter
        from fedmocha.device_agent.refine import refine

        table = read_table(
            args.file,
            label=args.label,
            ignore=args.ignore,
            schema=fleet.schema,
            columns=args.columns,
        )
        fleet.check_labels(table)
        if wild := fleet.check_rows(table):
            print(wild_note(wild), file=sys.stderr)
        if window := fleet.schema.window:
            table = labelled_windows(with_targets(table), fleet.schema)
            if not len(table):
                raise table.error(f"no stretch with one label fills a window of {window}")
        if isinstance(fleet, TreeModel):
            from fedmocha.methods.trees.booster import adapt

            model = adapt(fleet, table, name, ClockMeter())
        else:
            model = refine(fleet, table, name, ClockMeter())
    path.parent.mkdir(parents=True, exist_ok=True)
    write_model(path, model)
    print(path)
    return EXIT_DONE
