"""`fedmocha study`."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from fedmocha.cli.dask_option import dask_client
from fedmocha.cli.data_options import add_data_arguments, fleet_from
from fedmocha.cli.job_options import add_job_arguments, job_from, without_privacy
from fedmocha.cli.values import whole_number

_STUDIES = {
    "accuracy": "test error of global, local and multi-task models, each cross-validated",
    "skew": "the same, with from 3 to all of its training rows a device",
    "networks": "every method's progress on Wi-Fi, LTE and 3G",
    "stragglers": "the same, with uneven data and with uneven devices",
    "drops": "progress as more results are lost",
}
# The studies of speed solve one problem, with Ω fixed as in the paper's figures.
_SPEED_DEFAULTS = {"regularizer": "mean", "lam": 0.05, "max_rounds": 400}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "study",
        choices=_STUDIES,
        metavar="STUDY",
        help="; ".join(f"{name}: {text}" for name, text in _STUDIES.items()),
    )
    add_data_arguments(parser)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("study"),
        metavar="DIR",
        help="where STUDY.csv and STUDY.png go (default: study)",
    )
    parser.add_argument(
        "--splits",
        type=whole_number(1, 1000),
        default=10,
        metavar="N",
        help="accuracy, skew: random splits to average over (default: 10)",
    )
    parser.add_argument(
        "--processes",
        type=whole_number(1, 1024),
        metavar="N",
        help="cases to run at once (default: the cores)",
    )
    parser.add_argument("--dask", metavar="ADDRESS", help="run the cases on this Dask scheduler")
    add_job_arguments(parser, privacy=False)
    defaults = " ".join(f"--{k.replace('_', '-')} {v}" for k, v in _SPEED_DEFAULTS.items())
    parser.epilog = f"For networks, stragglers and drops the defaults are {defaults}."


def run(args: argparse.Namespace) -> None:
    job = job_from(args, **({} if args.study in ("accuracy", "skew") else _SPEED_DEFAULTS))
    job = without_privacy(job, "study")
    tables = fleet_from(args)

    from joblib import parallel_config
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

    from fedmocha.studies.accuracy import accuracy, skew
    from fedmocha.studies.speed import drops, networks, stragglers
    from fedmocha.studies.study import Study

    studies = {each.__name__: each for each in (accuracy, skew, networks, stragglers, drops)}
    args.out.mkdir(parents=True, exist_ok=True)
    console = Console(stderr=True)
    columns = (SpinnerColumn(), "cases", MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("", total=0)

    def progress(finished: int, submitted: int) -> None:
        total = (bar.tasks[0].total or 0) + submitted
        bar.update(task, advance=finished, total=total)
        if finished and bar.disable:
            console.print(f"{bar.tasks[0].completed:.0f} of {total:.0f} cases")

    study = Study(tables, job, args.splits, args.processes or -1, progress)
    with ExitStack() as stack:
        if args.dask is not None:
            stack.enter_context(dask_client(args.dask))
            stack.enter_context(parallel_config("dask"))
        with bar:
            findings = studies[args.study](study)
    findings.write(args.out, args.study)
    print(findings.caption, "", *_aligned(findings.summary), sep="\n")
    console.out(f"Wrote {args.out / args.study}.csv and .png", highlight=False)


def _aligned(rows: Sequence[Mapping[str, str]]) -> Iterator[str]:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(map(str.ljust, line, widths)).rstrip()
