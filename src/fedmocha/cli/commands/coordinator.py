"""`fedmocha coordinator`."""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from fedmocha.cli.connect import add_state_argument
from fedmocha.cli.job_options import add_job_arguments, job_from
from fedmocha.cli.logs import add_log_arguments, set_up_logs
from fedmocha.cli.serving import add_serving_arguments, check_servable, page_addresses
from fedmocha.cli.values import whole_number
from fedmocha.core.errors import EXIT_DONE, InputError
from fedmocha.core.limits import MAX_DEVICES
from fedmocha.core.threads import wake_without_preempting
from fedmocha.methods.registry import METHODS

if TYPE_CHECKING:
    from fedmocha.coordinator.serve.service import Settings

_HOUR = 3600.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_state_argument(parser, "where to keep the state, the keys, result.json and model.npz")
    parser.add_argument(
        "--devices",
        type=whole_number(1, MAX_DEVICES),
        required=True,
        metavar="N",
        help="start training once this many devices have joined",
    )
    parser.add_argument(
        "--listen",
        default="127.0.0.1:7447",
        metavar="HOST:PORT",
        help="0.0.0.0 is every network; port 0 picks a free one (default: %(default)s)",
    )
    parser.add_argument(
        "--advertise",
        metavar="HOST:PORT",
        help="the address that invites carry, such as a name or a forwarded port",
    )
    parser.add_argument(
        "--exit-when-done", action="store_true", help="end, with the agents, when training does"
    )
    parser.add_argument(
        "--retrain",
        action="store_true",
        help="if the job differs from the one in --state, keep the devices and start over",
    )
    add_serving_arguments(parser, page="on", forget_after=None)
    tls = parser.add_argument_group("TLS (default: an authority of the fleet's own)")
    for flag, text in (
        ("--certificate", "your own certificate, then its chain, in PEM; read again when renewed"),
        ("--key", "its private key"),
        ("--authority", "the authority that signed it, unless that is a public one"),
    ):
        tls.add_argument(flag, type=Path, metavar="FILE", help=text)
    tls.add_argument(
        "--insecure", action="store_true", help="no TLS and no invites: for trusted test networks"
    )
    add_job_arguments(parser)
    add_log_arguments(parser)


def _settings(args: argparse.Namespace) -> "Settings":
    from fedmocha.coordinator.access.own_certificate import OwnCertificate
    from fedmocha.coordinator.serve.service import Settings
    from fedmocha.protos.address import Address

    advertise = None if args.advertise is None else Address.to_dial(args.advertise)
    certificate = None
    if args.certificate or args.key or args.authority:
        if args.insecure or not (args.certificate and args.key):
            raise InputError(
                "your own certificate needs --certificate and --key, and no --insecure"
            )
        certificate = OwnCertificate(args.certificate, args.key, args.authority, advertise)
    return Settings(
        args.state,
        Address.parse(args.listen),
        args.devices,
        advertise,
        args.insecure,
        certificate,
        args.retrain,
        args.exit_when_done,
    )


def run(args: argparse.Namespace) -> int:
    import asyncio

    set_up_logs(args)
    wake_without_preempting()
    from fedmocha.coordinator.serve.service import stored_options

    job = check_servable(job_from(args, **{} if args.retrain else stored_options(args.state)))
    settings = _settings(args)

    from fedmocha.cli.progress import RoundProgress
    from fedmocha.cli.summary import print_result
    from fedmocha.coordinator.serve.progress_log import ProgressLog
    from fedmocha.coordinator.serve.service import serve
    from fedmocha.coordinator.serve.session import Display
    from fedmocha.coordinator.timing import Timing

    timing = Timing(forget_after=args.forget_after or (_HOUR if args.exit_when_done else None))
    with ExitStack() as stack:
        # A bar suits a run that someone watches to its end, and a log suits a service.
        watched = settings.exit_when_done and sys.stderr.isatty()
        progress = stack.enter_context(RoundProgress()).show if watched else ProgressLog().notice
        display = Display(page_addresses(args), progress)
        coordinator = asyncio.run(serve(METHODS, settings, job, timing, display))
    if not (settings.exit_when_done and coordinator.phase == "finished"):
        return EXIT_DONE
    print_result(coordinator.result())
    return coordinator.exit_status
