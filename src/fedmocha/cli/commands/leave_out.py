"""`fedmocha leave-out`."""

import argparse

from fedmocha.cli.connect import CALL_SECONDS, add_connection_arguments, control
from fedmocha.core.limits import check_device_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the device")
    parser.add_argument("--undo", action="store_true", help="let it take part again")
    add_connection_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from fedmocha.protos.v1.control_pb2 import LeaveOutRequest

    check_device_name(args.name)
    with control(args) as stub:
        stub.LeaveOut(LeaveOutRequest(name=args.name, undo=args.undo), timeout=CALL_SECONDS)
    outcome = "may take part again" if args.undo else "is left out, and its vectors are erased"
    print(f"{args.name} {outcome}.")
