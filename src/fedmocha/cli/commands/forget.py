"""`fedmocha forget`."""

import argparse

from fedmocha.cli.connect import add_state_argument
from fedmocha.core.errors import EXIT_DONE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_state_argument(parser, "the agent's state folder, whether or not the agent is running")


def run(args: argparse.Namespace) -> int:
    from fedmocha.api.forgetting import forget

    forget(args.state)
    print(
        "The kept rows are erased. The device goes on with what its FILE holds now, and keeps its "
        "model until the fleet sends the next."
    )
    return EXIT_DONE
