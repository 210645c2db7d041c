"""`fedmocha vouch`."""

import argparse

from fedmocha.cli.connect import add_state_argument
from fedmocha.cli.values import whole_number
from fedmocha.core.errors import EXIT_DONE


def _rows(text: str) -> int | str:
    return text if text == "all" else whole_number(0, 10**12)(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "last",
        type=_rows,
        metavar="N",
        help="how many of the device's last labelled rows, or windows, have never been spent: a "
        "number, or `all` for any that the ledger does not know. The others count as spent",
    )
    add_state_argument(parser, "the private agent's state folder")


def run(args: argparse.Namespace) -> int:
    from fedmocha.methods.private.vouching import give_word

    give_word(args.state, args.last)
    print(
        "The agent applies this to the rows that it has when it next runs or looks at them, and "
        "logs how many are new. They join the fleet's next batch."
    )
    return EXIT_DONE
