"""`fedmocha revoke`."""

import argparse
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fedmocha.cli.connect import CALL_SECONDS, add_connection_arguments, control, uses_state
from fedmocha.core.errors import FedmochaError
from fedmocha.core.figures import count
from fedmocha.core.limits import check_device_name
from fedmocha.methods.registry import METHODS

if TYPE_CHECKING:
    from fedmocha.coordinator.access.registry import Revocation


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


def _revoke(args: argparse.Namespace) -> "Revocation":
    from fedmocha.coordinator.access.registry import REGISTRY_FILE, Revocation
    from fedmocha.protos.v1.control_pb2 import RevokeRequest
    from fedmocha.storage.folder import FolderInUse, holding

    if uses_state(args) and (args.state / REGISTRY_FILE).exists():
        # If the folder can be had, no coordinator is running.
        with suppress(FolderInUse), holding(args.state, 0):
            return _revoke_in(args.state, args.name)
    request = RevokeRequest(all_invites=True) if args.invites else RevokeRequest(name=args.name)
    with control(args) as stub:
        answer = stub.Revoke(request, timeout=CALL_SECONDS)
    return Revocation(answer.device, answer.ended_invites, answer.open_invites)


def _revoke_in(state: Path, name: str | None) -> "Revocation":
    from fedmocha.coordinator.access.invites import not_erased, registry_in, revoke

    with registry_in(state) as registry:
        done = revoke(registry, state, name, "this machine")
        revoked = registry.revoked()
    if name is not None and done.device:
        from fedmocha.coordinator.serve.service import erase_while_stopped

        try:
            erase_while_stopped(METHODS, state, revoked)
        except (FedmochaError, OSError) as error:
            raise not_erased(name, error) from error
    return done


def run(args: argparse.Namespace) -> None:
    if not args.invites:
        check_device_name(args.name)
    done = _revoke(args)
    if args.invites:
        print("Cancelled every invite.")
    else:
        print(f"Revoked {args.name}.{' Its vectors are erased.' if done.device else ''}")
    if done.ended_invites:
        print(
            f"Ended {count(done.ended_invites, 'open invite')} that it may hold. Devices that have "
            "joined stay, and those yet to join need a new one.",
            file=sys.stderr,
        )
    if done.open_invites:
        print(
            f"Whoever holds an open invite can still join under a new name, and the fleet has "
            f"{count(done.open_invites, 'such invite')}: `fedmocha revoke --invites` cancels them.",
            file=sys.stderr,
        )
