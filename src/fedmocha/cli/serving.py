"""What the commands that serve a fleet over gRPC have in common."""

import argparse
from typing import TYPE_CHECKING, Any

from fedmocha.cli.values import seconds
from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.methods.registry import METHODS

if TYPE_CHECKING:
    from fedmocha.protos.address import Address

_USUAL_PAGE_PORT = 7448
_BY_RHYTHM = "five of its own absences, or else a week; with --exit-when-done, 1h"


def add_serving_arguments(parser: Any, *, page: str, forget_after: str | None) -> None:
    parser.add_argument(
        "--page",
        default=page,
        metavar="HOST:PORT",
        help=f"where to serve the live page; `on` is 127.0.0.1:{_USUAL_PAGE_PORT} or else a free "
        "port, and `off` is nowhere (default: %(default)s)",
    )
    parser.add_argument(
        "--forget-after",
        type=seconds,
        default=forget_after,
        metavar="TIME",
        help="set aside a device that is silent for this long (default: "
        f"{forget_after or _BY_RHYTHM})",
    )


def page_addresses(args: argparse.Namespace) -> "tuple[Address, ...]":
    from fedmocha.protos.address import Address

    if args.page == "on":
        return Address("127.0.0.1", _USUAL_PAGE_PORT), Address("127.0.0.1", 0)
    return () if args.page == "off" else (Address.parse(args.page),)


def check_servable(job: Job) -> Job:
    if METHODS[job.method].simulated_only:
        raise InputError(f"{job.method} is a baseline that only `fedmocha simulate` runs")
    return job
