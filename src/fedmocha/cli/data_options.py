"""The options that name DATA and its columns."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from fedmocha.core.errors import InputError

if TYPE_CHECKING:
    from fedmocha.core.job import Job
    from fedmocha.data.table import Table

_BUILT_IN = ("demo", "meters")


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        type=Path,
        metavar="DATA",
        help="a folder with one table or subfolder a device, one table with --device-column, "
        "an .npz or a .mat; `demo` and `meters` are built-in fleets",
    )
    add_column_arguments(parser)
    parser.add_argument(
        "--device-column", metavar="COLUMN", help="the column that says whose each row is"
    )


def add_column_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--label", metavar="COLUMN", help="the target (default: the column called `label`)"
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="COLUMN",
        help="leave this column out; may be repeated",
    )
    parser.add_argument(
        "--columns",
        type=Path,
        metavar="FILE",
        help="TOML that gives columns' kinds (number, category, text, time, vector, group, "
        "ignore), their values, range or format, the cells that mean missing, and the encoding",
    )


def fleet_for(job: "Job", args: argparse.Namespace) -> "dict[str, Table]":
    """No more rows will come to these devices, so one of them must have enough."""
    tables = fleet_from(args, private=bool(job.epsilon))
    if job.forecast:
        from fedmocha.preprocessing.forecasts.training import training_rows

        if not any(len(training_rows(each, job.forecast)) for each in tables.values()):
            raise InputError("no device's history is long enough, and varies enough, to learn from")
    return tables


def fleet_from(
    args: argparse.Namespace, *, free_text: bool = True, private: bool = False
) -> "dict[str, Table]":
    if str(args.data) in _BUILT_IN and not args.data.exists():
        from fedmocha.simulation.synthetic import demo_fleet, meters_fleet

        if args.columns:
            raise InputError("--columns is for your own files, not for the built-in fleet")
        if str(args.data) == "demo":
            return demo_fleet()
        if args.label not in (None, "kwh") or args.ignore:
            raise InputError("the built-in `meters` take `--label kwh`, and no --ignore")
        return meters_fleet()
    from fedmocha.tables.declarations import private_columns
    from fedmocha.tables.fleet import read_fleet

    return read_fleet(
        args.data,
        label=args.label,
        ignore=args.ignore,
        device_column=args.device_column,
        columns=private_columns(args.columns) if private else args.columns,
        free_text=free_text and not private,
    )
