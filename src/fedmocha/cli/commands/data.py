"""`fedmocha data`: fetch the paper's data set, or write DATA as one file a device."""

import argparse
import sys
from pathlib import Path

from fedmocha.cli.data_options import add_data_arguments, fleet_from
from fedmocha.core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    fetch = actions.add_parser("fetch", help="download a public data set", allow_abbrev=False)
    fetch.add_argument("name", choices=["har"], help="har: activity from 30 people's phones, 60 MB")
    fetch.add_argument(
        "--out", type=Path, default=Path(), help="an .npz, or a folder for one (default: har.npz)"
    )
    fetch.add_argument("--url", help="a mirror of UCI's archive")
    fetch.set_defaults(action=_fetch)
    split = actions.add_parser("split", help="write one file a device", allow_abbrev=False)
    add_data_arguments(split)
    split.add_argument("--out", type=Path, required=True, metavar="DIR", help="new or empty")
    split.add_argument(
        "--format", choices=["csv", "svm", "npz"], help="default: csv, or svm for sparse rows"
    )
    split.set_defaults(action=_split)


def run(args: argparse.Namespace) -> None:
    args.action(args)


def _fetch(args: argparse.Namespace) -> None:
    import numpy as np

    from fedmocha.storage.atomic import replacing
    from fedmocha.tables import har

    path = args.out if args.out.suffix.lower() == ".npz" else args.out / f"{args.name}.npz"
    if path.exists():
        raise InputError(f"{path} is already there: remove it, or give another --out")
    url = args.url or har.URL
    print(f"Downloading {url}", file=sys.stderr)
    arrays = har.fetch_har(url)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        np.savez(file, **arrays)
    print(f"Please cite: {har.CREDIT}", file=sys.stderr)
    print(path)


def _split(args: argparse.Namespace) -> None:
    from fedmocha.tables.writers import write_fleet

    # The files are for agents, which learn from free text only where they are told to.
    tables = fleet_from(args, free_text=False)
    label = args.label or next(iter(tables.values())).label or "label"
    paths = write_fleet(args.out, tables, args.format, label)
    for name, path in paths.items():
        if path.stem != name:
            print(f"The device {name!r} is written as {path.name!r}", file=sys.stderr)
    print(f"Wrote {len(paths):,} devices to {args.out}")
