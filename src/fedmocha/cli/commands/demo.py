"""`fedmocha demo`."""

import argparse
import sys
from pathlib import Path

from fedmocha.cli.local.launch import add_local_arguments, train_locally
from fedmocha.coordinator.timing import Timing
from fedmocha.core.job import Job

_JOB = Job(scale="standard", test_fraction=0.5, compare=True, max_rounds=10_000)
_SLOW, _DROPPING = 2, 3
_DELAY, _DROP = 0.04, 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="keep result.json and model.npz there"
    )
    add_local_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from fedmocha.cli.local.shares import Faults
    from fedmocha.simulation.synthetic import demo_fleet

    tables = demo_fleet()
    faults = iter([Faults(delay=_DELAY)] * _SLOW + [Faults(drop=_DROP)] * _DROPPING)
    fleet = {name: (table, next(faults, Faults())) for name, table in tables.items()}
    print(
        f"Training {len(fleet)} built-in devices over gRPC with TLS. {_SLOW} of them are slow, "
        f"and {_DROPPING} lose {_DROP:.0%} of their results.",
        file=sys.stderr,
    )
    timing = Timing(shortest_deadline=_DELAY / 2, resend_after=0.0, forget_after=args.forget_after)
    return train_locally(fleet, _JOB, timing, args)
