"""`fedmocha agent`."""

import argparse
import logging
import math
import signal
import sys
from contextlib import suppress
from pathlib import Path

from fedmocha.cli.connect import add_invite_arguments, add_state_argument, given_invite
from fedmocha.cli.data_options import add_column_arguments
from fedmocha.cli.job_options import add_budget_arguments
from fedmocha.cli.logs import add_log_arguments, set_up_logs
from fedmocha.cli.values import seconds, whole_number
from fedmocha.core.errors import EXIT_DONE
from fedmocha.core.threads import wake_without_preempting

_LOW_PRIORITY = 10
_KEYWORDS = (
    *("name", "file", "label", "ignore", "columns", "positive", "min_rows", "max_rows"),
    *("max_memory", "max_work", "give_up_after", "coordinator", "insecure", "epsilon", "delta"),
    "window",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        type=Path,
        metavar="FILE",
        help="this device's rows: a file, a folder or a quoted pattern, followed as it grows, "
        "changes or is rotated",
    )
    add_state_argument(parser, "where to keep the credential, the state and model.npz")
    parser.add_argument("--name", help="the device's name (default: FILE's stem)")
    add_column_arguments(parser)
    parser.add_argument("--positive", metavar="VALUE", help="learn this label against the others")
    parser.add_argument(
        "--min-rows",
        type=whole_number(0, 10**12),
        default=10,
        metavar="N",
        help="with fewer rows, send nothing derived from them (default: %(default)s)",
    )
    parser.add_argument(
        "--max-rows",
        type=whole_number(1, 10**12),
        metavar="N",
        help="learn from only the last so many rows (default: all)",
    )
    parser.add_argument(
        "--max-memory",
        type=whole_number(1, 10**9),
        metavar="MIB",
        help="the most for the whole agent, which drops its oldest rows to keep to it "
        "(default: half of this machine's or container's, and 128 at least)",
    )
    parser.add_argument(
        "--max-work",
        type=seconds,
        default="10m",
        metavar="TIME",
        help="the most to spend on one round, whatever its deadline (default: %(default)s)",
    )
    parser.add_argument(
        "--give-up-after",
        type=seconds,
        default=math.inf,
        metavar="TIME",
        help="exit once the coordinator has been out of reach for this long (default: never)",
    )
    parser.add_argument(
        "--once",
        action="store_true",
        help="do the work that is useful now, take the newest model and exit; for a timer",
    )
    parser.add_argument(
        "--normal-priority", action="store_true", help="do not give way to other programs"
    )
    add_budget_arguments(parser).add_argument(
        "--window",
        metavar="TIME",
        help="protect each slot of the clock of this length, as the job has it (default: each row)",
    )
    add_invite_arguments(parser)
    add_log_arguments(parser)


def _give_way() -> None:
    """Before any thread starts, since on Linux each has a priority of its own."""
    import psutil

    wake_without_preempting()
    process = psutil.Process()
    if sys.platform == "win32":
        process.nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        process.nice(max(process.nice(), _LOW_PRIORITY))


def run(args: argparse.Namespace) -> int:
    set_up_logs(args)
    if not args.normal_priority:
        _give_way()

    from fedmocha.api.device import Device
    from fedmocha.api.room import count_whole_process
    from fedmocha.device_agent.link.credential import FLEET_FILE
    from fedmocha.device_agent.link.relay import do_without_relay
    from fedmocha.device_agent.link.state import MODEL_FILE

    do_without_relay()
    count_whole_process()
    # An enrolled device needs its invite no more, so the file may have been cleared away.
    if args.join_file and not args.join_file.exists() and (args.state / FLEET_FILE).exists():
        args.join_file = None
    options = {name: getattr(args, name) for name in _KEYWORDS}
    with Device(args.state, given_invite(args), **options) as device:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: device.stop())
        reason = device.sync() if args.once else None
        while reason is None:
            # A signal that lands on one of gRPC's threads is handled only when this one wakes.
            with suppress(TimeoutError):
                reason = device.wait(0.5)
    if args.once:
        held = f"its model is {args.state / MODEL_FILE}" if device.model else "it has no model yet"
        reason = f"{reason}; {held}"
    logging.getLogger(__name__).info("%s", reason)
    return EXIT_DONE
