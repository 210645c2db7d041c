"""`fedmocha status`: ask a running coordinator how its fleet is doing."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fedmocha.cli.connect import add_connection_arguments, operator_invite
from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.limits import is_printable

if TYPE_CHECKING:
    from fedmocha.protos.client import Client
    from fedmocha.protos.v1.status_pb2 import FleetStatus

_REFRESH_SECONDS = 1.0
_USUAL_ROWS = 30
_MOST_ROWS = 1_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connection_arguments(parser)
    parser.add_argument("--json", action="store_true", help="one JSON object, with every device")
    parser.add_argument("--watch", action="store_true", help="refresh each second until Ctrl-C")
    parser.add_argument("--link", action="store_true", help="print the live page's link instead")
    parser.add_argument(
        "--limit",
        metavar="N",
        type=int,
        help=f"list only the N worst devices (default: {_USUAL_ROWS}; with --json, all)",
    )
    parser.add_argument(
        "--match", metavar="TEXT", default="", help="list only devices whose names contain this"
    )


def run(args: argparse.Namespace) -> None:
    if args.limit is not None and not 0 <= args.limit <= _MOST_ROWS:
        raise InputError(f"--limit must be from 0 to {_MOST_ROWS}; --json alone lists every device")
    if not is_printable(args.match):
        raise InputError("--match has a character that no device's name can hold")
    if args.link:
        from fedmocha.protos.client import Client

        with Client(operator_invite(args)) as client:
            print(client.link())
    elif args.json:
        from fedmocha.protos.plain import plain

        for update in _updates(args):
            if isinstance(update, FedmochaError):
                print(f"fedmocha: {update}", file=sys.stderr)
            else:
                print(json.dumps(plain(update)), flush=True)
    else:
        from fedmocha.cli.status_view import show

        show(_updates(args), args.watch)


def _updates(args: argparse.Namespace) -> Iterator["FleetStatus | FedmochaError"]:
    """One status, or with --watch no end of them. A watch outlasts the coordinator's restarts."""
    from fedmocha.protos.client import Client

    reached = False
    while True:
        try:
            with Client(operator_invite(args)) as client:
                while True:
                    yield _ask(client, args)
                    if not args.watch:
                        return
                    reached = True
                    time.sleep(_REFRESH_SECONDS)
        except FedmochaError as error:
            if not reached:
                raise
            yield error
            time.sleep(_REFRESH_SECONDS)


def _ask(client: "Client", args: argparse.Namespace) -> "FleetStatus":
    if args.limit is not None or not args.json:
        return client.status(_USUAL_ROWS if args.limit is None else args.limit, match=args.match)
    status = client.status(_MOST_ROWS, match=args.match)
    if len(status.devices) < status.matching_devices:
        match = args.match.casefold()
        del status.devices[:]
        status.devices.extend(each for each in client.devices() if match in each.name.casefold())
    return status
