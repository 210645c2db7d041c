"""`fedmocha report`: a run's folder as one HTML file."""

import argparse
from pathlib import Path

from fedmocha.core.errors import InputError
from fedmocha.methods.registry import METHODS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        metavar="DIR",
        type=Path,
        help="the --out of `run` or `simulate`, or a coordinator's --state",
    )
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help="where to write it (default: DIR/report.html)"
    )


def run(args: argparse.Namespace) -> None:
    from fedmocha.coordinator.watch.report import report
    from fedmocha.coordinator.watch.saved import read_run
    from fedmocha.storage.atomic import replacing

    path: Path = args.out or args.folder / "report.html"
    # The suffix also keeps a slip from overwriting the model or the result.
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must name a file that ends in .html, not {path}")
    page = report(read_run(METHODS, args.folder))
    with replacing(path) as file:
        file.write(page.encode())
    print(path)
