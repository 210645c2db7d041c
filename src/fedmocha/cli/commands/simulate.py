"""`fedmocha simulate`."""

import argparse
import signal
import threading
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fedmocha.cli.dask_option import dask_client
from fedmocha.cli.data_options import add_data_arguments, fleet_from
from fedmocha.cli.job_options import add_job_arguments, job_from
from fedmocha.core.errors import FedmochaError
from fedmocha.core.job import Option
from fedmocha.simulation.world import NETWORKS, World

if TYPE_CHECKING:
    from fedmocha.coordinator.machine import Coordinator
    from fedmocha.data.table import Table
    from fedmocha.simulation.fleet import Watch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="where the results go"
    )
    parser.add_argument(
        "--dask",
        metavar="ADDRESS",
        help="keep the devices on this Dask scheduler's workers, which read DATA themselves",
    )
    world = parser.add_argument_group("world")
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
    add_job_arguments(parser)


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
    )


def run(args: argparse.Namespace) -> int:
    job = job_from(args)
    if args.dask is None:
        tables = fleet_from(args, private=bool(job.epsilon))
        from fedmocha.simulation.agents import seldom_collecting
        from fedmocha.simulation.fleet import simulate

        with seldom_collecting(len(tables)):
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
            return _train(args, partial(simulate_devices, devices, job, world))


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
    if outputs.model is None and coordinator.phase != "finished":
        raise FedmochaError("stopped before there was a model to write")
    print_result(outputs.result)
    return coordinator.exit_status
