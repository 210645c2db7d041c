"""`fedmocha export`: a model as JSON that an app in any language can score."""

import argparse
import json
from pathlib import Path

from fedmocha.cli.model_options import add_model_argument, model_from
from fedmocha.core.errors import EXIT_DONE, InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--device", metavar="NAME", help="export this device's model alone")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")


def run(args: argparse.Namespace) -> int:
    from fedmocha.storage.atomic import replacing
    from fedmocha.storage.model_file import model_path
    from fedmocha.storage.model_json import to_json

    text = json.dumps(to_json(model_from(args), args.device))
    if args.out is None:
        print(text)
    elif args.out.exists() and args.out.samefile(model_path(args.model)):
        raise InputError(f"--out would replace the model itself, {args.out}: give another")
    else:
        with replacing(args.out) as file:
            file.write(f"{text}\n".encode())
    return EXIT_DONE
