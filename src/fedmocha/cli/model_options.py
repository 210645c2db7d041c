"""The MODEL that `predict`, `forecast`, `evaluate`, `adapt` and `export` start from."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedmocha.models.model import Model
    from fedmocha.tables.layout import Request


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="a model.npz, or the folder that holds it"
    )


def add_as_is_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--as-is",
        action="store_true",
        help="take the rows as they are, even cells far out of range, a column that seems to be in "
        "other units, or a stream at another rate",
    )


def model_from(args: argparse.Namespace) -> "Model":
    from fedmocha.storage.model_file import model_path, read_model

    return read_model(model_path(args.model))


def scoring_model_from(args: argparse.Namespace) -> "Model":
    """As `--as-is` and `--device` ask. An unknown name is refused before a large file is read."""
    model = model_from(args)
    model = (model.as_is if args.as_is else model).of(args.device)
    model.weights_of(args.device)
    return model


def request_for(args: argparse.Namespace, model: "Model") -> "Request":
    """How to read rows for it, those without a label included. A forecast's columns are not its
    model's, which are made from them."""
    from fedmocha.data.table import Declaration
    from fedmocha.tables.declarations import read_columns
    from fedmocha.tables.layout import Request

    columns, label, schema = read_columns(args.columns), args.label, model.schema
    if outlook := schema.outlook:
        label = label or outlook.target
        if outlook.format:
            columns.setdefault(outlook.clock, Declaration("time", format=outlook.format))
    device_column, kinds = getattr(args, "device_column", None), None if outlook else schema
    return Request(label, args.ignore, device_column, True, kinds, columns, unlabelled=True)
