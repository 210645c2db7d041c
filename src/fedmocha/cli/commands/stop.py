"""`fedmocha stop`."""

import argparse

from fedmocha.cli.connect import CALL_SECONDS, add_connection_arguments, control, uses_state


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--agents",
        action="store_true",
        help="end the connected agents too, which otherwise wait for the coordinator's return",
    )
    add_connection_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from fedmocha.protos.v1.control_pb2 import StopRequest
    from fedmocha.storage.folder import holding

    with control(args) as stub:
        stub.Stop(StopRequest(agents_too=args.agents), timeout=CALL_SECONDS)
    if uses_state(args):
        # So that the next command may start a coordinator on the folder, or copy it.
        with holding(args.state, CALL_SECONDS):
            pass
    print("The coordinator has saved its state and stopped.")
