"""`fedmocha retrain`."""

import argparse

from fedmocha.cli.connect import CALL_SECONDS, add_connection_arguments, control


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connection_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from fedmocha.protos.v1.control_pb2 import RetrainRequest

    with control(args) as stub:
        waits_for = stub.Retrain(RetrainRequest(), timeout=CALL_SECONDS).waits_for
    if waits_for:
        print(
            f"Retraining waits for {waits_for}. It starts by itself once enough are back, or once "
            "`fedmocha leave-out` has taken out those that are gone for good."
        )
    else:
        print(
            "The fleet is retraining, and keeps its models meanwhile: `fedmocha status` shows how "
            "far."
        )
