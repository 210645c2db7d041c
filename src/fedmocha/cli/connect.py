"""How a command is told which coordinator to talk to."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedmocha.core.errors import FedmochaError, InputError

if TYPE_CHECKING:
    from fedmocha.protos.invite import Invite
    from fedmocha.protos.v1.control_pb2_grpc import ControlStub

INVITE_VARIABLE = "FEDMOCHA_INVITE"
STATE_VARIABLE = "FEDMOCHA_STATE"
CALL_SECONDS = 60.0


def add_invite_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("finding the coordinator")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--join",
        metavar="INVITE",
        help=f"what `fedmocha invite` printed (default: ${INVITE_VARIABLE})",
    )
    source.add_argument("--join-file", metavar="FILE", type=Path, help="a file with the invite")
    source.add_argument(
        "--insecure", action="store_true", help="plain gRPC to --coordinator, with no invite"
    )
    group.add_argument(
        "--coordinator", metavar="HOST:PORT", help="its address, in place of the invite's"
    )


def add_state_argument(parser: argparse.ArgumentParser, help: str, *, needed: bool = True) -> None:
    default = os.environ.get(STATE_VARIABLE) or None
    parser.add_argument(
        "--state",
        metavar="DIR",
        type=Path,
        default=default,
        required=needed and default is None,
        help=f"{help} (default: ${STATE_VARIABLE})",
    )


def add_connection_arguments(parser: argparse.ArgumentParser) -> None:
    """The options by which an operator's command finds its coordinator."""
    add_state_argument(parser, "the coordinator's state folder", needed=False)
    add_invite_arguments(parser)


def given_invite(args: argparse.Namespace) -> "Invite | None":
    """The invite that the options or the environment give, at its own address."""
    from fedmocha.protos.address import Address
    from fedmocha.protos.invite import Invite

    if args.insecure:
        if args.coordinator is None:
            raise InputError("--insecure needs --coordinator HOST:PORT")
        return Invite((Address.to_dial(args.coordinator),))
    if args.join_file is not None:
        return Invite.read(args.join_file)
    if args.join is not None:
        return Invite.parse(args.join)
    return Invite.parse(text) if (text := os.environ.get(INVITE_VARIABLE)) else None


def redirected(invite: "Invite", args: argparse.Namespace) -> "Invite":
    from fedmocha.protos.address import Address

    if args.coordinator is None:
        return invite
    return replace(invite, addresses=(Address.to_dial(args.coordinator),))


def uses_state(args: argparse.Namespace) -> bool:
    return args.state is not None and not (args.join or args.join_file or args.insecure)


def operator_invite(args: argparse.Namespace) -> "Invite":
    from fedmocha.protos.invite import Invite

    if uses_state(args):
        return redirected(Invite.of_operator(args.state), args)
    invite = given_invite(args)
    if invite is None:
        raise InputError(
            "say which coordinator: --state DIR on its own machine, --join with an operator's "
            "invite, or --insecure --coordinator HOST:PORT"
        )
    if not (invite.operator or invite.insecure):
        raise InputError(
            "that invite is for a device: an operator's comes from `fedmocha invite --operator`"
        )
    return redirected(invite, args)


@contextmanager
def control(args: argparse.Namespace) -> Iterator["ControlStub"]:
    """A stub with the operator's credential. A call that fails on it ends in one clear line."""
    import grpc

    from fedmocha.protos.channel import explain, open_channel
    from fedmocha.protos.v1.control_pb2_grpc import ControlStub

    invite = operator_invite(args)
    try:
        with open_channel(invite) as channel:
            yield ControlStub(channel)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.ABORTED:  # It was reached, and says how far it got.
            raise FedmochaError(error.details()) from error
        raise explain(error, invite) from error
