"""`fedmocha export`: a model as JSON that an app in any language can score."""

import argparse
import json
import sys
from pathlib import Path

from fedmocha.cli.model_options import add_model_argument, model_from
from fedmocha.core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--device", metavar="NAME", help="export this device's model alone")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")


def run(args: argparse.Namespace) -> None:
    from fedmocha.storage.atomic import replacing
    from fedmocha.storage.model_file import model_path
    from fedmocha.storage.model_json import to_json

    model = model_from(args)
    if model.schema.outlook:
        raise InputError(
            "a forecast cannot be exported, since its inputs are made from a whole history: use "
            "`fedmocha forecast`, or `load_model` in Python"
        )
    text = json.dumps(to_json(model, args.device))
    if model.privacy == "finished":
        print(
            "This model is not private: it was fitted to a device's rows without noise. "
            "Only the coordinator's model may be published.",
            file=sys.stderr,
        )
    if args.out is None:
        print(text)
    elif args.out.exists() and args.out.samefile(model_path(args.model)):
        raise InputError(f"--out would replace the model itself, {args.out}: give another")
    else:
        with replacing(args.out) as file:
            file.write(f"{text}\n".encode())
