"""`fedmocha agent`."""

import argparse
import logging
import math
import secrets
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fedmocha.cli.connect import add_invite_arguments, add_state_argument, given_invite, redirected
from fedmocha.cli.data_options import add_column_arguments
from fedmocha.cli.logs import add_log_arguments, set_up_logs
from fedmocha.cli.values import seconds, whole_number
from fedmocha.core.errors import EXIT_DONE, InputError
from fedmocha.core.limits import check_device_name

if TYPE_CHECKING:
    from fedmocha.protos.invite import Invite

_LOW_PRIORITY = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="this device's rows; read again when it changes"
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
        "--max-memory",
        type=whole_number(1, 10**9),
        metavar="MIB",
        help="refuse a job that needs more (default: half of this machine's)",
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
        "--normal-priority", action="store_true", help="do not give way to other programs"
    )
    add_invite_arguments(parser)
    add_log_arguments(parser)


def _give_way() -> None:
    """Before any thread starts, since on Linux each has a priority of its own."""
    import psutil

    process = psutil.Process()
    if sys.platform == "win32":
        process.nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        process.nice(max(process.nice(), _LOW_PRIORITY))


def _max_memory(args: argparse.Namespace) -> float:
    import psutil

    return float(args.max_memory * 2**20 if args.max_memory else psutil.virtual_memory().total / 2)


def _invite(args: argparse.Namespace) -> "Invite":
    from fedmocha.device_agent.link.credential import FLEET_FILE, remembered

    # An enrolled device needs its invite no more, so the file may have been cleared away.
    if args.join_file and not args.join_file.exists() and (args.state / FLEET_FILE).exists():
        args.join_file = None
    invite = given_invite(args) or remembered(args.state)
    if invite.operator:
        raise InputError("that invite is an operator's: a device's is made without --operator")
    if invite.insecure and not args.insecure:
        raise InputError("that invite has no TLS: to go without, say so with --insecure")
    return redirected(invite, args)


def run(args: argparse.Namespace) -> int:
    import asyncio

    set_up_logs(args)
    if not args.normal_priority:
        _give_way()

    from fedmocha.device_agent.link.source import Source
    from fedmocha.storage.folder import holding
    from fedmocha.tables import read_columns
    from fedmocha.tables.device import device_name
    from fedmocha.tables.pieces import read_lazily

    name = device_name(args.file) if args.name is None else args.name
    columns = read_columns(args.columns)
    read = partial(read_lazily, label=args.label, ignore=args.ignore, columns=columns)
    source = Source(args.file, read)
    tables = [source.read()]
    check_device_name(name)
    invite = _invite(args)
    with holding(args.state):
        from fedmocha.device_agent.link.daemon import Daemon, saved_state
        from fedmocha.device_agent.link.link import check_parting
        from fedmocha.device_agent.machine import Agent
        from fedmocha.device_agent.solver import warm_up

        # Popped, so that these rows are freed once the file changes.
        agent = Agent(
            name,
            tables.pop(),
            secrets.randbits(31),
            positive=args.positive,
            min_rows=args.min_rows,
            max_memory=_max_memory(args),
            saved=saved_state(args.state),
        )
        warm_up()
        daemon = Daemon(agent, source, invite, args.state, args.max_work)
        goodbye = asyncio.run(daemon.serve(args.give_up_after))
    if goodbye is not None:
        check_parting(goodbye)
    logging.getLogger(__name__).info("%s", goodbye.reason if goodbye else "stopped")
    return EXIT_DONE
