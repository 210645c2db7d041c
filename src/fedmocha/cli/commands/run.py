"""`fedmocha run`."""

import argparse
from pathlib import Path

from fedmocha.cli.data_options import add_data_arguments, fleet_for
from fedmocha.cli.job_options import add_job_arguments, job_from
from fedmocha.cli.local.launch import add_local_arguments, train_locally
from fedmocha.cli.serving import check_servable
from fedmocha.coordinator.timing import Timing
from fedmocha.core.threads import wake_without_preempting

# Packed devices wait for each other's turns on a core, which is no reason to go on without them.
_PATIENT_DEADLINE = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="for result.json and model.npz"
    )
    add_local_arguments(parser)
    add_job_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from fedmocha.cli.local.shares import Faults

    wake_without_preempting()
    job = check_servable(job_from(args, max_rounds=10_000))
    tables = fleet_for(job, args)
    fleet = {name: (table, Faults()) for name, table in tables.items()}
    timing = Timing(
        first_deadline=_PATIENT_DEADLINE,
        shortest_deadline=_PATIENT_DEADLINE,
        forget_after=args.forget_after,
    )
    return train_locally(fleet, job, timing, args)
