"""`fedmocha forecast`: what follows a device's history, with intervals, as CSV."""

import argparse
import csv
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedmocha.cli.data_options import add_column_arguments
from fedmocha.cli.model_options import add_model_argument, model_from, request_for
from fedmocha.core.errors import InputError

if TYPE_CHECKING:
    from fedmocha.data.table import Table
    from fedmocha.models.model import Model

_HORIZONS_DRAWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("file", type=Path, metavar="FILE", help="the history so far")
    parser.add_argument(
        "--device", metavar="NAME", help="whose model to use (default: the fleet's mean model)"
    )
    parser.add_argument(
        "--interval",
        type=float,
        default=0.9,
        metavar="SHARE",
        help="of later values, that are to lie between lower and upper (default: %(default)s)",
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="also draw it, as a .png, .svg or .pdf"
    )
    add_column_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from fedmocha.models.forecasting import forecast, outlook_of
    from fedmocha.tables.device import read_device
    from fedmocha.tables.values import guard

    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot writes a .png, .svg or .pdf, and not {args.plot.name!r}")
    model = model_from(args).of(args.device)
    outlook_of(model), model.weights_of(args.device)  # Before a large file is read.
    request = request_for(args, model)
    table = read_device(args.file, request)
    request.check_declared(args.file)
    found = forecast(model, table, args.device, args.interval)
    if args.device is None and len(model.devices) > 1:
        print("Using the fleet's mean model; --device picks a device's own.", file=sys.stderr)
    if args.plot:
        _plot(args, model, table, found)
    columns = {name: each.tolist() for name, each in found.items()}
    columns["time"] = [guard(x) if isinstance(x, str) else x for x in columns["time"]]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows([list(columns), *zip(*columns.values(), strict=True)])


def _plot(args: argparse.Namespace, model: "Model", table: "Table", found: dict[str, Any]) -> None:
    import numpy as np
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    from fedmocha.models.forecasting import history_of, outlook_of
    from fedmocha.preprocessing.forecasts.past import seasons_of
    from fedmocha.storage.atomic import replacing

    series, outlook = history_of(model, table), outlook_of(model)
    drawn = max(_HORIZONS_DRAWN * outlook.steps, 2 * seasons_of(outlook.step).short)
    past = series.values[series.resumed :][-drawn:]
    steps = series.first + len(series.values) + np.arange(-len(past), outlook.steps)
    times = ((steps * outlook.step + series.phase) * 1e3).astype("datetime64[ms]")
    rcParams["date.converter"] = "concise"
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, ahead = figure.subplots(), times[len(past) :]
    axes.plot(times[: len(past)], past, color="0.3", linewidth=1, label="history")
    axes.plot(
        ahead, found["forecast"], color="C0", marker="." * (len(ahead) < 13), label="forecast"
    )
    band = f"{100 * args.interval:g}% interval"
    axes.fill_between(
        ahead, found["lower"], found["upper"], color="C0", alpha=0.2, lw=0, label=band
    )
    axes.set_ylabel(outlook.target, parse_math=False)
    axes.set_title(args.device or args.file.name, parse_math=False)
    axes.legend(frameon=False, loc="upper left", ncols=3)
    with replacing(args.plot) as file:
        figure.savefig(file, format=args.plot.suffix[1:].lower(), dpi=120)
