"""`fedmocha retrain`."""

import argparse

from fedmocha.cli.connect import CALL_SECONDS, add_connection_arguments, control


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connection_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from fedmocha.protos.v1.control_pb2 import RetrainRequest

    with control(args) as stub:
        stub.Retrain(RetrainRequest(), timeout=CALL_SECONDS)
    print(
        "The fleet is retraining, and keeps its models meanwhile: `fedmocha status` shows how far."
    )
