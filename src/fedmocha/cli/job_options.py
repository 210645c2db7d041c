"""The job's options as flags and as a `--config` file."""

import argparse
import json
import sys
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from fedmocha.cli.text import for_terminal, with_flags
from fedmocha.coordinator.method import selectable
from fedmocha.core.errors import InputError
from fedmocha.core.job import GROUPS, OPTIONS, Graph, Job
from fedmocha.methods.registry import METHODS, checked, unread_options

_FILES = [name for name, option in OPTIONS.items() if option.kind in (Graph, Mapping)]
_COMMON = ("model", "forecast", "window", "compare", "test_fraction", "positive", "epsilon")
_OF_THE_PAPER = (
    *("method", "gamma", "sigma_prime", "omega_every", "theta", "max_passes", "batch", "step_size"),
    *("eta", "clusters", "l1", "omega_l1"),
)


def _word_or_number(text: str) -> str | float:
    return text if text in ("per-task", "shared") else float(text)


def add_job_arguments(parser: argparse.ArgumentParser, *, privacy: bool = True) -> None:
    """The common ones join the command's own first options. Without `privacy`, its options are
    not shown, but are still read, so that `without_privacy` can say where to turn."""
    hidden = () if privacy else ("epsilon", "delta")
    for name in _COMMON:
        _add_option(parser, name, shown=name not in hidden)
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="a TOML file of the job's options; flags win"
    )
    for kind in GROUPS:
        is_hidden = all(each.name in hidden for each in fields(kind))
        group = parser.add_argument_group(
            kind.__name__.lower(), None if is_hidden else kind.__doc__
        )
        for each in fields(kind):
            if each.name not in (*_COMMON, *_OF_THE_PAPER):
                _add_option(group, each.name, shown=each.name not in hidden)
    text = "For repeating its experiments. The defaults are faster, and as accurate."
    group = parser.add_argument_group("the paper's methods and regularizers", text)
    for name in _OF_THE_PAPER:
        _add_option(group, name)


def add_budget_arguments(parser: argparse.ArgumentParser) -> Any:
    """For one device, which has no other option of a job."""
    group = parser.add_argument_group("privacy")
    text = "this device's budget: it then sends nothing but noisy sums (default: no privacy)"
    group.add_argument("--epsilon", type=float, metavar="X", help=text)
    group.add_argument(
        "--delta", type=float, default=Job.delta, metavar="X", help="(default: 1e-7)"
    )
    return group


def _add_option(group: Any, name: str, *, shown: bool = True) -> None:
    option, flag, default = OPTIONS[name], f"--{name.replace('_', '-')}", getattr(Job, name)
    text = f"{option.help} (default: {default})" if default else option.help
    text = with_flags(text) if shown else argparse.SUPPRESS
    if name == "trend":
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
    elif option.kind is bool:
        group.add_argument(flag, action="store_true", default=None, help=text)
    elif name in _FILES:
        group.add_argument(flag, type=Path, metavar="FILE", help=text)
    elif name == "method":
        group.add_argument(flag, choices=selectable(METHODS), help=text)
    elif option.choices:
        group.add_argument(flag, choices=option.choices, help=text)
    else:
        parse: Any = _word_or_number if option.kind is object else option.kind
        metavar = {int: "N", float: "X"}.get(option.kind, "VALUE")
        group.add_argument(flag, type=parse, metavar=metavar, help=text)


def job_from(args: argparse.Namespace, **defaults: Any) -> Job:
    flags = {name: value for name in OPTIONS if (value := getattr(args, name)) is not None}
    config = _read_config(args.config) if args.config else {}
    values = defaults | config | flags
    if (columns := values.pop("columns", None)) is not None:
        if "columns" not in args:
            raise InputError(
                f"{args.config}: `columns` is read with the rows: give it to each agent"
            )
        args.columns = args.columns or columns
    for name in _FILES:
        if isinstance(path := values.get(name), Path):
            from fedmocha.tables.relations import read_assignment, read_graph

            values[name] = read_graph(path) if name == "graph" else read_assignment(path)
    if (window := values.get("window")) is not None:
        from fedmocha.preprocessing.windows import parse_window

        parse_window(window)
        values["window"] = str(window)
    job = checked(Job(**values))
    # A saved job has every option, and nobody chose those.
    given = flags if config and args.config.suffix == ".json" else config | flags
    for reason in unread_options(job, given):
        print(f"fedmocha: {for_terminal(reason)}", file=sys.stderr)
    return job


def without_privacy(job: Job, command: str) -> Job:
    if job.epsilon:
        raise InputError(
            f"`fedmocha {command}` has no --epsilon: use `run`, `simulate` or real agents"
        )
    return job


def _read_config(path: Path) -> dict[str, Any]:
    """TOML as people write it, or the `job` of a `result.json` saved as a `.json` file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        given = json.loads(text) if path.suffix == ".json" else tomllib.loads(text)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    if not isinstance(given, dict):
        raise InputError(f"{path} must hold options by name")
    values = {key.replace("-", "_"): value for key, value in given.items() if value is not None}
    if unknown := [key for key in values if key not in (*OPTIONS, "columns")]:
        raise InputError(f"{path}: {unknown[0]!r} is not a job option (see --help)")
    for name in (*_FILES, "columns"):
        if isinstance(values.get(name), str):
            values[name] = path.parent / values[name]
    if isinstance(values.get("graph"), dict):
        values["graph"] = Graph.from_json(values["graph"])
    if "positive" in values:
        values["positive"] = str(values["positive"])
    return values
