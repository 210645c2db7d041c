"""Picks the command, and turns its errors into one line and an exit status."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor
from typing import Any, NoReturn

from fedmocha.cli.logs import PlainFormatter
from fedmocha.cli.out_option import check_out
from fedmocha.cli.text import for_terminal
from fedmocha.core.errors import EXIT_DONE, EXIT_FAILED, FedmochaError, InputError
from fedmocha.core.memory import PERHAPS_MEMORY, memory_explained

# Only the chosen command's module is imported, which keeps `--help` and `status` quick.
COMMANDS = {
    "demo": "train a built-in fleet and compare local, global and multi-task models",
    "run": "train DATA with a coordinator and agents on this machine",
    "simulate": "train DATA in one process, on a virtual clock",
    "coordinator": "serve a fleet",
    "invite": "print a string that lets a device or an operator join",
    "agent": "be one device of a fleet",
    "vouch": "tell a private agent which of its rows are new, where it cannot tell",
    "forget": "erase the rows that a device has kept",
    "status": "show how a running fleet is doing",
    "stop": "stop a running coordinator",
    "retrain": "have a running fleet rebuild its schema, tune again and train",
    "leave-out": "take a device out of training and erase its vectors",
    "revoke": "cut a device off for good",
    "inspect": "show how a file is read, and what would leave the device",
    "predict": "score rows with a model",
    "forecast": "forecast what follows a device's history, with intervals",
    "evaluate": "measure a model's error on labelled rows",
    "adapt": "make a model for a device that took no part",
    "export": "write a model as JSON",
    "report": "write a finished run as one HTML page",
    "fleet": "run DATA as throttled containers",
    "study": "repeat the paper's experiments",
    "data": "fetch or split a data set",
}
_EXTRAS = {
    "aiohttp",
    "distributed",
    "docker",
    "joblib",
    "matplotlib",
    "plotly",
    "prometheus_client",
    "yaml",
}
_EXIT_INTERRUPTED = 130


class _ShortUsage(argparse.HelpFormatter):
    """The usage line has only what must be given."""

    def add_usage(
        self, usage: str | None, actions: Iterable[Any], groups: Any, prefix: str | None = None
    ) -> None:
        needed = [each for each in actions if each.required or not each.option_strings]
        others = argparse.Action([], "", nargs="?", metavar="OPTIONS")
        is_only_a_stem = prefix == ""  # Of a subcommand's own line.
        super().add_usage(usage, needed if is_only_a_stem else [*needed, others], (), prefix)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=_ShortUsage, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


class _Version(argparse.Action):
    """Looks the version up only when asked, since that would slow every start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version

        print("fedmocha", version("fedmocha"))
        parser.exit()


def _dispatch(words: list[str]) -> int:
    parser = _Parser(prog="fedmocha", description="Federated multi-task learning.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f"fedmocha.cli.commands.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    args = parser.parse_args(words or ["--help"])
    check_out(words[0], args)
    return args.run_command(args) or EXIT_DONE


def _fail(message: str, status: int) -> int:
    print("fedmocha:", for_terminal(message), file=sys.stderr)
    return status


def main(words: list[str] | None = None) -> int:
    # Devices are the unit of parallelism, and an agent must leave its host's other cores alone.
    for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As standard error does already: a pipe on Windows has no θ, and few of the world's names.
        sys.stdout.reconfigure(errors="backslashreplace")
    # For the warnings of commands that keep no log.
    assert logging.lastResort is not None
    logging.lastResort.setFormatter(PlainFormatter())
    try:
        with memory_explained():
            return _dispatch(sys.argv[1:] if words is None else words)
    except FedmochaError as error:
        return _fail(str(error), error.exit_status)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        advice = "in the checkout, run `pip install '.[all]'`"
        return _fail(f"this command needs the package {error.name}: {advice}", EXIT_FAILED)
    except BrokenExecutor:
        return _fail(f"a worker has died, {PERHAPS_MEMORY}", EXIT_FAILED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILED
    except OSError as error:
        return _fail(str(error), EXIT_FAILED)
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
