"""`fedmocha inspect`: how an agent would read a file, and what it would send."""

import argparse
import io
import sys
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedmocha.cli.data_options import add_column_arguments
from fedmocha.cli.job_options import add_budget_arguments
from fedmocha.cli.text import for_terminal
from fedmocha.cli.values import whole_number
from fedmocha.core.errors import EXIT_DONE
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.methods.registry import checked

if TYPE_CHECKING:
    from fedmocha.data.table import Table
    from fedmocha.protocol.outline import Outlook, Summary

_WHY = {
    "counter": "left out if the fleet agrees: it only counts",
    "clock": "left out if the fleet agrees: it is a clock",
    "identifiers": "left out, and no value is sent: identifiers or free text",
    "nearly empty": "read as empty: its mean would give a cell away",
    "group": "group: keeps rows together, and no value is sent",
}
_LATER = """
In each round: a weighted sum of the training rows' features, their losses, and the time taken.
For each model: its error, log loss and the like on these rows. No row or prediction is sent."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="one device's rows")
    parser.add_argument("--name", help="the device's name (default: FILE's stem)")
    add_column_arguments(parser)
    parser.add_argument("--window", default="", help="as the job gives it, such as 128 or 2.5s")
    parser.add_argument("--forecast", default="", help="as the job gives it, such as 24 or 24h")
    parser.add_argument("--positive", metavar="VALUE", help="as for `agent`")
    parser.add_argument(
        "--min-rows", type=whole_number(0, 10**12), default=10, metavar="N", help="as for `agent`"
    )
    add_budget_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from fedmocha.core.job import Job
    from fedmocha.device_agent.meter import ClockMeter
    from fedmocha.methods.agents import ordinary_agent
    from fedmocha.preprocessing.windows import parse_window
    from fedmocha.protocol.messages import PROTOCOL_VERSION, Hello, Uplink
    from fedmocha.protocol.outline import Summary, Welcome
    from fedmocha.tables.device import device_name
    from fedmocha.tables.pieces import read_lazily

    if args.window:
        parse_window(args.window)
    if args.forecast:
        Job(forecast=args.forecast, window=args.window or None, epsilon=args.epsilon)
    if args.epsilon is not None:
        return _privately(args)
    table = read_lazily(args.file, label=args.label, ignore=args.ignore, columns=args.columns)
    name = args.name or device_name(args.file)
    sent: list[Uplink] = []
    # Alone, it leaves in clear the values that it would seal, so that they can be shown.
    agent = ordinary_agent(
        name,
        table,
        0,
        positive=args.positive,
        min_rows=args.min_rows,
        alone=True,
        observe=sent.append,
    )
    agent.hello()
    welcome = Welcome(
        0,
        0.0,
        None,
        "auto",
        True,
        True,
        salt=1,
        window=args.window,
        forecast=args.forecast,
        wants_sketch=True,
    )
    agent.receive(welcome, ClockMeter())
    hello = [each for each in sent if isinstance(each, Hello)][-1]
    lines = [
        "What would leave this device",
        f"  name: {hello.name!r}; protocol: {PROTOCOL_VERSION}; held_back: {hello.held_back}",
        "  data_version: a salted hash, which changes with the rows",
    ]
    if isinstance(summary := sent[-1], Summary):
        lines = [*_reading(table, summary, args), "", *lines, *_values(table, summary)]
        lines += _LATER.splitlines()
    else:
        rows = "rows whose history varies" if args.forecast else "rows"
        lines.append(f"Nothing else, since it has fewer than {args.min_rows} {rows} (--min-rows).")
    print("\n".join(map(for_terminal, lines)))
    return EXIT_DONE


def _privately(args: argparse.Namespace) -> int:
    from fedmocha.cli.private_inspection import draft, messages
    from fedmocha.core.job import Job
    from fedmocha.methods.private.budget import Budget
    from fedmocha.methods.private.declared import Declared
    from fedmocha.tables.declarations import private_columns
    from fedmocha.tables.device import device_name, read_table

    checked(Job(epsilon=args.epsilon, delta=args.delta, window=args.window or None))
    columns = private_columns(args.columns)
    table = read_table(args.file, label=args.label, ignore=args.ignore, columns=columns)
    if args.columns is None:
        print(
            "This is a draft for --columns: save it, check it, and inspect again.", file=sys.stderr
        )
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        print("\n".join(draft(table, args.label or "label", args.ignore, stream=bool(args.window))))
        return EXIT_DONE
    summary = Declared(table, args.window, args.positive).summary()
    name = args.name or device_name(args.file)
    print("\n".join(map(for_terminal, messages(name, summary, Budget(args.epsilon, args.delta)))))
    return EXIT_DONE


def _reading(table: "Table", summary: "Summary", args: argparse.Namespace) -> Iterator[str]:
    from fedmocha.data.table import column_names
    from fedmocha.preprocessing.kinds.dates import AMBIGUOUS, ASK_ORDER
    from fedmocha.preprocessing.kinds.text import free_text_columns, with_free_text_declared
    from fedmocha.preprocessing.kinds.time import describe_times
    from fedmocha.preprocessing.kinds.vector import element_of
    from fedmocha.preprocessing.notes import hint_notes, wild_note
    from fedmocha.preprocessing.schema import numeric_sources
    from fedmocha.tables import read_columns

    kinds = dict.fromkeys(
        column_names(table.names, table.numbers.shape[1]), "left out: it only counts or identifies"
    )
    for name in numeric_sources(summary):
        kinds[name] = "number, cut into windows" if summary.window else "number"
        if element := element_of(name):
            del kinds[name]
            kinds[element[0]] = f"vector of {element[1] + 1:,}"
    kinds |= {each.name: "category" for each in summary.text}
    kinds |= {each.name: _WHY[each.reason] for each in summary.left_out}
    for name in free_text_columns(with_free_text_declared({"": table})[""]):
        kinds[name] = 'left out, and no value is sent: free text, unless its kind is "text"'
    kinds |= {each.name: "text: hashed" for each in summary.free_text}
    for line in summary.times:
        doubt = f"; ambiguous, unless other devices' dates settle it: {ASK_ORDER}"
        kinds[line.name] = f"time: {describe_times(line)}{doubt * (line.order == AMBIGUOUS)}"
    if outlook := summary.outlook:
        kinds = _kinds_in_a_forecast(table, outlook)
    ignored = [name for name, said in read_columns(args.columns).items() if said.kind == "ignore"]
    kinds |= dict.fromkeys([*args.ignore, *ignored], "ignored") | {
        args.label or "label": "the target"
    }
    unit = "windows" if summary.window else "forecasts to learn from" if outlook else "rows"
    yield f"{table.source}: {summary.rows:,} {unit}; {summary.unlabelled_rows:,} rows have no label"
    width = min(max(map(len, kinds)), 40)
    yield from (f"  {name:{width}}  {kind}" for name, kind in kinds.items())
    notes = [wild_note(summary)] if summary.wild else []
    yield from (f"Note: {note}." for note in notes + hint_notes(summary))


def _kinds_in_a_forecast(table: "Table", outlook: "Outlook") -> dict[str, str]:
    from fedmocha.core.figures import count
    from fedmocha.core.horizons import span_text

    kinds = dict.fromkeys(table.headings, "number, known up to the origin")
    kinds |= dict.fromkeys(table.text, "left out: words count only if their future is `known`")
    kinds |= dict.fromkeys(outlook.known, "its future is known")
    ahead = f"{count(outlook.steps, 'step')} of {span_text(outlook.step)}"
    return kinds | {outlook.clock: f"the clock: it forecasts {ahead}"}


def _values(table: "Table", summary: "Summary") -> Iterator[str]:
    """Every field of the summary."""
    from fedmocha.data.table import Declaration, column_names
    from fedmocha.preprocessing.schema import numeric_sources
    from fedmocha.protocol.outline import UNBOUNDED

    names = column_names(summary.names, len(summary.means))
    empty = summary.empty_cells or (0,) * len(names)
    for name, *each in zip(names, summary.means, summary.spreads, empty, strict=True):
        yield "  {!r}: mean {!s}, standard deviation {!s}, empty cells {}".format(name, *each)
    for column in summary.text:
        listed = table.declared.get(column.name, Declaration()).values
        how = "in clear" if listed else "sealed, and readable where another device has it too"
        values = f"{how}: {', '.join(map(repr, column.values))}" if column.values else "no value"
        yield f"  {column.name!r}: {values}"
    for words in summary.free_text:
        counts = " ".join(f"{b}:{n}" for b, n in zip(words.buckets, words.counts, strict=True))
        yield f"  {words.name!r}: of {words.rows:,} texts, how many have each hash: {counts}"
    class_rows = zip(summary.classes, summary.class_counts, strict=True)
    rare = tuple(label for label, rows in class_rows if rows < FEWEST_ROWS)
    if rare and not summary.classes_declared and summary.positive is None:
        yield f"  of the classes, too rare to be sent in clear: {_shown(rare)}"
    if summary.sketch.size:
        yield "  sketch, only for --scale rank and --model auto, of five rows or more a point:"
        for name, points in zip(names, summary.sketch.reshape(len(names), -1), strict=True):
            yield f"    {name!r}: {' '.join(map(str, points))}"
    yield "  ranges, coarse, outside which a model takes a cell for an empty one:"
    ranged = [*map(repr, numeric_sources(summary)), "the target"]
    for name, low, high in zip(ranged, *summary.ranges.reshape(2, -1).tolist(), strict=True):
        bounded = low < high and high - low < 2 * UNBOUNDED
        yield f"    {name}: {f'{low:.8g} to {high:.8g}' if bounded else 'none'}"
    shown = ("names", "means", "spreads", "empty_cells", "text", "free_text", "sketch", "ranges")
    for field in fields(summary):
        if field.name not in shown:
            value: Any = getattr(summary, field.name)
            if value not in (None, (), ""):
                yield f"  {field.name}: {_shown(value)}"


def _shown(value: Any) -> str:
    return ", ".join(map(repr, value)) if isinstance(value, tuple) else repr(value)
