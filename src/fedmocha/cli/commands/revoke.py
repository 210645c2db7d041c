"""`fedmocha revoke`."""

import argparse
import sys
from contextlib import suppress

from fedmocha.cli.connect import CALL_SECONDS, add_connection_arguments, control, uses_state
from fedmocha.core.errors import EXIT_DONE
from fedmocha.core.figures import count
from fedmocha.core.limits import check_device_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument(
        "name", nargs="?", metavar="NAME", help="a device, or the --name of an operator's invite"
    )
    target.add_argument(
        "--invites",
        action="store_true",
        help="cancel every invite instead, operators' too; devices that have joined stay",
    )
    add_connection_arguments(parser)


def _revoke(args: argparse.Namespace) -> int:
    from fedmocha.coordinator.access.office import registry_in, revoke
    from fedmocha.protos.v1.control_pb2 import RevokeRequest
    from fedmocha.storage.folder import FolderInUse, holding

    if uses_state(args):
        # If the folder can be had, no coordinator is running; the next one sees to the rest.
        with suppress(FolderInUse), registry_in(args.state) as registry, holding(args.state, 0):
            return revoke(registry, args.state, args.name, "this machine")
    request = RevokeRequest(all_invites=True) if args.invites else RevokeRequest(name=args.name)
    with control(args) as stub:
        return stub.Revoke(request, timeout=CALL_SECONDS).open_invites


def run(args: argparse.Namespace) -> int:
    if not args.invites:
        check_device_name(args.name)
    still_open = _revoke(args)
    print("Cancelled every invite." if args.invites else f"Revoked {args.name}.")
    if still_open:
        print(
            f"Whoever holds an open invite can still join under a new name, and the fleet has "
            f"{count(still_open, 'such invite')}: `fedmocha revoke --invites` cancels them.",
            file=sys.stderr,
        )
    return EXIT_DONE
