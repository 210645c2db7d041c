"""`fedmocha simulate`."""

import argparse
import gc
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fedmocha.cli.dask_option import dask_client
from fedmocha.cli.data_options import add_data_arguments, fleet_for
from fedmocha.cli.job_options import add_job_arguments, job_from
from fedmocha.cli.values import seconds, whole_number
from fedmocha.core.errors import EXIT_DONE, FedmochaError, InputError
from fedmocha.core.job import Option
from fedmocha.simulation.world import NETWORKS, Sleep, World

if TYPE_CHECKING:
    from fedmocha.coordinator.machine import Coordinator
    from fedmocha.data.table import Table
    from fedmocha.simulation.fleet import Watch

_MOST_PERIODS = 100_000
_OBJECTS_A_DEVICE = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="where the results go"
    )
    world = parser.add_argument_group("world")
    world.add_argument(
        "--dask",
        metavar="ADDRESS",
        help="keep the devices on this Dask scheduler's workers, which read DATA themselves",
    )
    world.add_argument("--network", choices=NETWORKS, default="wifi", help="(default: wifi)")
    for flag, metavar, default, text in (
        ("--drop", "P", 0.0, "chance that a result is lost"),
        ("--slow", "SHARE", 0.0, "share of the devices that are slower than the others"),
        ("--slowdown", "X", 20.0, "how many times slower those are (default: 20)"),
        ("--variability", "SHARE", 0.0, "most of its speed that a device loses in a round"),
        ("--gflops", "X", World.speed / 1e9, "a device's speed (default: 1)"),
    ):
        world.add_argument(flag, type=float, default=default, metavar=metavar, help=text)
    world.add_argument(
        "--true-theta", action="store_true", help="report each device's true θ, not its bound"
    )
    sleep = parser.add_argument_group("devices that sleep")
    sleep.add_argument("--awake", type=seconds, metavar="TIME", help="each is connected this long")
    sleep.add_argument(
        "--every", type=seconds, metavar="TIME", help="in each such period, at a phase of its own"
    )
    sleep.add_argument(
        "--periods",
        type=whole_number(1, _MOST_PERIODS),
        metavar="N",
        help="end after so many at most, with the models that the devices then hold "
        f"(default: {Sleep.periods})",
    )
    add_job_arguments(parser)


def _sleep(args: argparse.Namespace) -> Sleep | None:
    if not (args.awake or args.every or args.periods):
        return None
    if not (args.awake and args.every):
        raise InputError("to simulate sleep, give both times: --awake 2m --every 24h")
    if args.awake >= args.every:
        raise InputError("--awake must be shorter than --every: leave both out for no sleep")
    if args.dask:
        raise InputError("--awake cannot be combined with --dask, whose devices keep no models")
    return Sleep(args.awake, args.every, args.periods or Sleep.periods)


def _world(args: argparse.Namespace, names: list[str]) -> World:
    for name in ("drop", "slow", "variability"):
        Option(float, "", least=0, below=1).check(name, getattr(args, name))
    for name in ("slowdown", "gflops"):
        Option(float, "", above=0).check(name, getattr(args, name))
    # Spread evenly over the fleet, so that the slow ones are not all of one kind.
    slow = [name for i, name in enumerate(names) if int((i + 1) * args.slow) > int(i * args.slow)]
    return World(
        link=NETWORKS[args.network],
        speed=args.gflops * 1e9,
        slowdown=dict.fromkeys(slow, args.slowdown),
        variability=args.variability,
        drop=args.drop,
        true_theta=args.true_theta,
        sleep=_sleep(args),
    )


def run(args: argparse.Namespace) -> int:
    job = job_from(args)
    _sleep(args)  # Before any rows are read.
    if args.dask is None:
        tables = fleet_for(job, args)
        from fedmocha.simulation.fleet import simulate

        with _seldom_collecting(len(tables)):
            world = _world(args, list(tables))
            return _train(args, partial(simulate, tables, job, world), tables.values())
    with dask_client(args.dask) as client:
        from fedmocha.simulation.cluster import on_cluster
        from fedmocha.simulation.fleet import simulate_devices
        from fedmocha.tables.declarations import read_columns
        from fedmocha.tables.fleet import FleetSource

        reading = args.label, args.ignore, args.device_column, read_columns(args.columns)
        source = FleetSource(args.data.absolute(), *reading)
        with on_cluster(client, source, job, true_theta=args.true_theta) as devices:
            world = _world(args, devices.names)
            with _seldom_collecting(len(devices.names)):
                return _train(args, partial(simulate_devices, devices, job, world))


@contextmanager
def _seldom_collecting(devices: int) -> Iterator[None]:
    """Each device has objects that live long, and the collector would search them many times. Only
    the command does this, since the process is its own."""
    usual = gc.get_threshold()
    gc.set_threshold(max(usual[0], _OBJECTS_A_DEVICE * devices))
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _train(
    args: argparse.Namespace,
    simulate: "Callable[[Watch], Coordinator]",
    tables: "Collection[Table]" = (),
) -> int:
    from fedmocha.cli.progress import RoundProgress
    from fedmocha.cli.summary import print_result
    from fedmocha.coordinator.results.folder import ResultFolder
    from fedmocha.coordinator.watch.words import with_words
    from fedmocha.storage.folder import holding

    interrupted = threading.Event()

    def interrupt(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, before)  # A second one does not wait for the round's end.

    def watch(coordinator: "Coordinator") -> bool:
        if coordinator.round == 1:  # From here on there may be a model worth keeping.
            signal.signal(signal.SIGINT, interrupt)
        bar.show(coordinator)
        return interrupted.is_set()

    before = signal.getsignal(signal.SIGINT)
    with holding(args.out, private=False):
        try:
            with RoundProgress() as bar:
                coordinator = simulate(watch)
            outputs = with_words(coordinator.outputs(), tables)
            outputs.result["simulated"] = True
            ResultFolder(args.out).update(outputs)
        finally:
            signal.signal(signal.SIGINT, before)
    has_run_out = bool(args.awake) and coordinator.phase != "finished" and not interrupted.is_set()
    if outputs.model is None and coordinator.phase != "finished" and not has_run_out:
        raise FedmochaError("stopped before there was a model to write")
    print_result(outputs.result)
    return EXIT_DONE if args.periods and not interrupted.is_set() else coordinator.exit_status
