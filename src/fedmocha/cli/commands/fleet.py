"""`fedmocha fleet`: any data set as throttled containers, one a device."""

import argparse
import json
import math
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from fedmocha.cli.data_options import add_data_arguments, fleet_from
from fedmocha.cli.job_options import add_job_arguments, job_from, without_privacy
from fedmocha.cli.logs import add_log_arguments, set_up_logs
from fedmocha.cli.serving import check_servable
from fedmocha.cli.text import printable
from fedmocha.cli.values import seconds, whole_number
from fedmocha.core.errors import EXIT_DONE, EXIT_STOPPED_SHORT, InputError
from fedmocha.fleet import plan, profiles

if TYPE_CHECKING:
    from fedmocha.fleet.control import ContainerStatus, Fleet

_FAULTS = {
    "pause": "freeze a device",
    "resume": "thaw a paused device",
    "kill": "end a device at once, as if its battery had run out",
    "start": "start a killed device again",
    "partition": "drop all of a device's packets",
    "heal": "end a device's partition",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def action(name: str, text: str, act: object) -> argparse.ArgumentParser:
        each = actions.add_parser(name, help=text, description=text, allow_abbrev=False)
        each.add_argument("--name", default="default", help="the fleet (default: %(default)s)")
        each.set_defaults(act=act, verb=name)
        return each

    _add_up_arguments(action("up", "start DATA as one container a device", _up))
    action("down", "remove the fleet's containers, network and volumes, results included", _down)
    ps = action("ps", "list the containers", _ps)
    ps.add_argument("--json", action="store_true", help="as one JSON list")
    status = action("status", "show the coordinator's `fedmocha status`", _status)
    status.add_argument("--json", action="store_true", help="as one JSON object")
    wait = action("wait", "wait until training has finished, and show the result", _wait)
    wait.add_argument("--out", type=Path, metavar="DIR", help="copy the result and the model here")
    wait.add_argument("--timeout", type=seconds, default=math.inf, metavar="TIME", help="as 5m")
    logs = action("logs", "show a device's log, or the coordinator's", _logs)
    logs.add_argument("device", nargs="?", metavar="DEVICE")
    logs.add_argument("--follow", action="store_true", help="keep on until Ctrl-C")
    for name, text in _FAULTS.items():
        action(name, text, _fault).add_argument(
            "device", metavar="DEVICE", help="its own name, or its service's in `fleet ps`"
        )
    compose = actions.add_parser("compose", help="print the checkout's docker-compose.yml")
    compose.set_defaults(act=None)


def _add_up_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument(
        "--profiles",
        metavar="MIX",
        help="such as phone=20,wearable=10; those with no count share the rest (default: all)",
    )
    parser.add_argument(
        "--profile-file",
        type=Path,
        default=profiles.BUILT_IN,
        metavar="FILE",
        help="profiles of your own, written as in deploy/profiles.toml",
    )
    parser.add_argument(
        "--page-port",
        type=whole_number(1024, 65535),
        default=plan.PAGE_PORT,
        metavar="PORT",
        help="of the live page, on 127.0.0.1 (default: %(default)s)",
    )
    parser.add_argument(
        "--no-wait", action="store_true", help="return before the devices have connected"
    )
    image = parser.add_mutually_exclusive_group()
    image.add_argument("--image", metavar="NAME", help="use this image, and build none")
    image.add_argument(
        "--source",
        type=Path,
        metavar="DIR",
        help="the checkout to build from (default: the one that fedmocha was installed from)",
    )
    add_job_arguments(parser, privacy=False)
    add_log_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.act is None:
        from fedmocha.fleet.compose import compose_file

        print(compose_file(), end="")
        return EXIT_DONE

    from fedmocha.fleet.control import Fleet
    from fedmocha.fleet.engine import connect

    profiles.check_name(args.name, "fleet")
    with connect() as client:
        return args.act(Fleet(client, args.name), args) or EXIT_DONE


def _up(fleet: "Fleet", args: argparse.Namespace) -> None:
    from fedmocha.fleet import engine, files
    from fedmocha.fleet.create import start_fleet
    from fedmocha.simulation.fleet import check_start

    set_up_logs(args)
    job = check_servable(without_privacy(job_from(args), "fleet"))
    known = profiles.read_profiles(args.profile_file)
    fleet.check_absent()
    tables = fleet_from(args)
    check_start(tables, job)  # The coordinator would wait for better rows, and none will come.
    chosen = profiles.assign(args.profiles, len(tables), known)
    shaping = os.environ.get("FEDMOCHA_SHAPING", "on")
    services = plan.describe(
        fleet.name,
        dict(zip(tables, chosen, strict=True)),
        files.JOB_ARGUMENTS,
        page_port=str(args.page_port),
        shaping=shaping,
        built_in_rows=False,
    )
    if args.image is None:
        engine.build_image(fleet.client, args.source or engine.checkout())
    by_service = dict(zip(plan.service_names(chosen), tables.values(), strict=True))
    inputs = files.inputs(job, by_service)
    start_fleet(fleet, args.image or plan.IMAGE, services, inputs, await_devices=not args.no_wait)
    if not args.no_wait:
        _print_members(fleet.members())
    _warn_if_unthrottled(fleet, [shaping])
    print(f"Live page: {printable(fleet.page_link())}")


def _down(fleet: "Fleet", args: argparse.Namespace) -> None:
    removed = fleet.remove()
    print(f"Removed the fleet {fleet.name}" if removed else f"There is no fleet {fleet.name}")


def _ps(fleet: "Fleet", args: argparse.Namespace) -> None:
    members = fleet.members()
    if args.json:
        print(json.dumps([asdict(each) for each in members]))
    else:
        _print_members(members)
    _warn_if_unthrottled(fleet, [each.shaping for each in members])


def _print_members(members: "list[ContainerStatus]") -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*asdict(members[0]), box=None, pad_edge=False, header_style="dim")
    for member in members:
        table.add_row(*(Text(printable(cell or "-")) for cell in asdict(member).values()))
    Console().print(table)


def _warn_if_unthrottled(fleet: "Fleet", ways: list[str | None]) -> None:
    if "off" in ways:
        print("Warning: links are not shaped, since FEDMOCHA_SHAPING was off", file=sys.stderr)
    if missing := " or ".join(fleet.missing_limits()):
        print(
            f"Warning: the devices have no {missing} limit, since Docker cannot enforce one on "
            "this host: `docker info` says what it lacks",
            file=sys.stderr,
        )


def _status(fleet: "Fleet", args: argparse.Namespace) -> None:
    from fedmocha.fleet.control import execute

    options = ["--json"] if args.json else []
    print(execute(fleet.coordinator(), ["fedmocha", "status", *options]), end="")


def _wait(fleet: "Fleet", args: argparse.Namespace) -> int:
    from fedmocha.cli.summary import print_result
    from fedmocha.fleet.files import copy_results

    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    result = fleet.wait(args.timeout)
    if args.out:
        copy_results(fleet.coordinator(), args.out)
    if result is None:
        print("fedmocha: the time is up, and the fleet trains on", file=sys.stderr)
        return EXIT_STOPPED_SHORT
    print_result(result)
    return EXIT_DONE if result["converged"] else EXIT_STOPPED_SHORT


def _logs(fleet: "Fleet", args: argparse.Namespace) -> None:
    container = fleet.coordinator() if args.device is None else fleet.find(args.device)
    for chunk in container.logs(stream=True, follow=args.follow):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def _fault(fleet: "Fleet", args: argparse.Namespace) -> None:
    from fedmocha.fleet.control import set_cut

    container = fleet.find(args.device)
    needs, act = {
        "pause": (["running"], container.pause),
        "resume": (["paused"], container.unpause),
        "kill": (["running", "paused"], container.kill),
        "start": (["exited"], container.start),
        "partition": (["running"], lambda: set_cut(container, True)),
        "heal": (["running"], lambda: set_cut(container, False)),
    }[args.verb]
    if container.status not in needs:
        raise InputError(f"cannot {args.verb} {args.device}: its state is {container.status}")
    act()
