"""The log of a long-running command, on standard error: plain lines, or one JSON object each."""

import argparse
import json
import logging
import sys
from contextlib import suppress
from datetime import UTC, datetime

from fedmocha.cli.text import for_terminal, with_flags
from fedmocha.core.memory import OUT_OF_MEMORY, is_out_of_memory

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def add_log_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("logging")
    group.add_argument(
        "--log-level",
        choices=("debug", "info", "warning", "error"),
        default="info",
        help="the least serious events to log (default: %(default)s)",
    )
    group.add_argument("--log-json", action="store_true", help="log one JSON object a line")


def set_up_logs(args: argparse.Namespace) -> None:
    handler = _StandardError()
    handler.setFormatter(
        _JsonFormatter()
        if args.log_json
        else PlainFormatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")
    )
    # Libraries are heard only when something is wrong: their detail can hold credentials.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("fedmocha").setLevel(args.log_level.upper())


class _StandardError(logging.Handler):
    """Looks the stream up for each line, because a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        # Libraries log what they catch from us, and a traceback is no help with memory.
        if record.exc_info and is_out_of_memory(record.exc_info[1]):
            record.msg, record.args, record.exc_info = OUT_OF_MEMORY, None, None
        # A full disk or a closed pipe costs the line, not the service.
        with suppress(OSError):
            print(self.format(record), file=sys.stderr, flush=True)


class PlainFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # A peer's text must not forge a line or drive the terminal.
        return for_terminal(super().formatMessage(record))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": with_flags(record.getMessage()),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        extra = {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
        return json.dumps(entry | extra, default=str)
