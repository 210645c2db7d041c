"""The MODEL that `predict`, `adapt` and `export` start from."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedmocha.core.model import Model


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="a model.npz, or the folder that holds it"
    )


def model_path(args: argparse.Namespace) -> Path:
    path: Path = args.model
    return path / "model.npz" if path.is_dir() else path


def model_from(args: argparse.Namespace) -> "Model":
    from fedmocha.storage.model_file import read_model

    return read_model(model_path(args))
