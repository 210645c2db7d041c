"""What `run` and `demo` do once they have their rows and their job."""

import argparse
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TYPE_CHECKING

from fedmocha.cli.logs import add_log_arguments, set_up_logs
from fedmocha.cli.serving import add_serving_arguments, page_addresses
from fedmocha.cli.values import whole_number
from fedmocha.coordinator.timing import Timing
from fedmocha.core.errors import EXIT_STOPPED_SHORT, FedmochaError
from fedmocha.core.job import Job
from fedmocha.core.threads import cores

if TYPE_CHECKING:
    from fedmocha.cli.local.shares import Share

_MOST_PROCESSES = 256


def add_local_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("serving")
    group.add_argument(
        "--processes",
        type=whole_number(1, _MOST_PROCESSES),
        default=min(cores(), _MOST_PROCESSES),
        metavar="N",
        help="workers to pack the agents into (default: the cores, %(default)s)",
    )
    group.add_argument(
        "--listen",
        default="127.0.0.1:0",
        metavar="HOST:PORT",
        help="where the coordinator listens; port 0 picks a free one (default: %(default)s)",
    )
    add_serving_arguments(group, page="off", forget_after="30s")
    add_log_arguments(parser)


def _deal(fleet: "Share", hands: int) -> "list[Share]":
    """Largest first and round the table, so that the workers have about the same to do."""
    names = sorted(fleet, key=lambda name: -len(fleet[name][0]))
    return [{name: fleet[name] for name in names[hand::hands]} for hand in range(hands)]


def train_locally(fleet: "Share", job: Job, timing: Timing, args: argparse.Namespace) -> int:
    """Prints the result, and returns the exit status."""
    import asyncio

    from fedmocha.cli.local.workers import started
    from fedmocha.protos.address import Address
    from fedmocha.storage.folder import holding

    set_up_logs(args)
    if args.log_level == "info":
        # Every device would report its arrival.
        logging.getLogger("fedmocha.coordinator.serve.training").setLevel(logging.WARNING)
    listen, page, out = Address.parse(args.listen), page_addresses(args), args.out
    shares = _deal(fleet, min(args.processes, len(fleet)))
    with ExitStack() as stack:
        if out is not None:
            stack.enter_context(holding(out, private=False))
        # Its threads wait on the workers, so it must be shut down after they are.
        threads = stack.enter_context(ThreadPoolExecutor(len(shares)))
        workers = stack.enter_context(started(len(shares)))

        # Imported while the workers import their own.
        from fedmocha.cli.local.host import host
        from fedmocha.cli.progress import RoundProgress
        from fedmocha.cli.summary import print_result
        from fedmocha.coordinator.serve.session import Display
        from fedmocha.coordinator.watch.words import with_words

        with RoundProgress() as bar:
            assigned = dict(zip(workers, shares, strict=True))
            display = Display(page, bar.show)
            coordinator = asyncio.run(host(assigned, threads, job, timing, listen, out, display))
        schema = coordinator.members.schema
        if out is not None and coordinator.phase == "finished" and schema and schema.free_text:
            with_words(coordinator.outputs(), [table for table, _ in fleet.values()]).write(out)
    finished = coordinator.phase == "finished"
    if not finished and (out is None or coordinator.model() is None):
        raise FedmochaError("stopped before there was a model to write")
    print_result(coordinator.result())
    return coordinator.exit_status if finished else EXIT_STOPPED_SHORT
