"""`fedmocha invite`."""

import argparse
import sys
import time

from fedmocha.cli.connect import add_state_argument
from fedmocha.cli.values import seconds, whole_number
from fedmocha.core.errors import InputError
from fedmocha.core.figures import count, duration
from fedmocha.core.limits import MAX_DEVICES

_START_SECONDS = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_state_argument(parser, "the coordinator's state folder")
    parser.add_argument(
        "--uses",
        type=whole_number(1, MAX_DEVICES),
        default=1,
        metavar="N",
        help="how many devices may join with it (default: %(default)s)",
    )
    parser.add_argument(
        "--expires",
        type=seconds,
        default="7d",
        metavar="TIME",
        help="how long it is good for, such as 30m, 12h or 7d (default: %(default)s)",
    )
    parser.add_argument(
        "--operator",
        action="store_true",
        help="for status and control from another machine, until it expires",
    )
    parser.add_argument(
        "--name",
        help="for this device alone, which takes the name over: the way back after losing a state "
        "folder; with --operator, a name to revoke it by",
    )
    parser.add_argument(
        "--advertise", metavar="HOST:PORT", help="the address to carry, in place of the usual one"
    )


def run(args: argparse.Namespace) -> None:
    from fedmocha.coordinator.access.invites import make_invite
    from fedmocha.protos.address import Address
    from fedmocha.protos.invite import OPERATOR_FILE

    if args.uses != 1 and (args.operator or args.name is not None):
        raise InputError("--uses counts devices, and goes with neither --operator nor --name")
    address = None if args.advertise is None else Address.to_dial(args.advertise)
    # Scripts start the coordinator in the background and ask for an invite in the next line.
    give_up_at = time.monotonic() + _START_SECONDS
    while not (args.state / OPERATOR_FILE).exists() and time.monotonic() < give_up_at:
        time.sleep(0.05)
    invite = make_invite(
        args.state,
        args.expires,
        uses=args.uses,
        name=args.name,
        operator=args.operator,
        address=address,
    )
    print(invite.format())
    who = "an operator" if args.operator else count(args.uses, "device")
    note = f"For {who}, at {invite.place}, within {duration(args.expires)}. Keep it secret."
    if invite.addresses[0].is_loopback:
        note += " Only this machine can reach that address: see the coordinator's --listen."
    print(note, file=sys.stderr)
