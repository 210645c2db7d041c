"""`fedmocha inspect --epsilon`: every message of a private device, or a draft of its columns."""

import math
from collections.abc import Iterator

import numpy as np

from fedmocha.core.figures import count
from fedmocha.core.words import in_order
from fedmocha.data.table import Table, column_names
from fedmocha.methods.private.budget import (
    FIRST_GRADIENT,
    GRADIENTS,
    STEPS,
    Budget,
    Sum,
    score_sum,
    sums_of,
)
from fedmocha.preprocessing.cleaning import clean, level_counts
from fedmocha.preprocessing.kinds.dates import AMBIGUOUS
from fedmocha.preprocessing.kinds.text import free_text_columns, with_free_text_declared
from fedmocha.preprocessing.kinds.time import read_times, time_columns
from fedmocha.preprocessing.summary import as_labels, class_codes
from fedmocha.protocol.outline import Summary

_TERMS = {
    "count": "1",
    "centre": "the row, at length 1",
    "target": "the positive and negative parts of its target, within ±1",
    "scale": "the row's positive and negative parts",
    "moment": "the row's outer product",
    "gradient": "its gradient, at length 1 or less",
    "score": "how the released model does on it",
}


def messages(name: str, summary: Summary, budget: Budget) -> Iterator[str]:
    unit = f"window of {summary.window}" if summary.window else "row"
    yield f"What would leave this device, with ε {budget.epsilon:g} and δ {budget.delta:g} a {unit}"
    yield f"  Hello: the name {name!r}, and that it is private"
    yield "  Summary, from --columns alone:"
    names = column_names(summary.names, len(summary.means))
    for column, middle, half in zip(names, summary.means, summary.spreads, strict=True):
        yield f"    {column!r}: {middle - half:g} to {middle + half:g}"
    yield from (f"    {each.name!r}: {', '.join(map(repr, each.values))}" for each in summary.text)
    middle, half = summary.target_mean or 0.0, summary.target_spread or 0.0
    target = ", ".join(map(repr, summary.classes)) or f"{middle - half:g} to {middle + half:g}"
    yield f"    the target: {target}"
    yield f"  {STEPS} replies, each with the budget and how much is spent, and sums over the rows:"
    weights = len(names) + sum(len(each.values) for each in summary.text) + 1
    outputs = len(summary.classes) if len(summary.classes) > 2 else 1
    regression = not summary.classes
    for step in range(FIRST_GRADIENT + 1):
        for each in sums_of(step, weights, outputs, regression=regression):
            if step < FIRST_GRADIENT:
                yield _sum_line(str(step + 1), each, budget)
            else:
                yield _sum_line(f"{step + 1} to {STEPS}", each, budget, GRADIENTS)
    yield _sum_line(str(STEPS), score_sum(outputs, regression=regression), budget)
    yield "  EvaluateResult: that it has the fleet's model"
    yield "No exact count or score is sent, nor its working time, and its own model stays here."


def _sum_line(rounds: str, each: Sum, budget: Budget, times: int = 1) -> str:
    noise = (2 * budget.rho * each.share) ** -0.5
    return (
        f"    {rounds}: of {_TERMS[each.kind]}; {count(each.size, 'number')} with noise of "
        f"deviation {noise:.3g}; {times * each.share:.0%} of the budget"
    )


def draft(table: Table, label: str, ignored: list[str], *, stream: bool) -> Iterator[str]:
    yield "# This is drafted from the rows, so it tells of them, and it would be sent as it is."
    yield "# Set each range and list to what the column could hold, from what anyone may know."
    yield "# Rows of a class that is not listed go unused, so list those of other devices too."
    table = with_free_text_declared({"": table})[""]
    classes = class_codes(table, "auto")
    cleaned = clean(table, classes, stream=stream)
    names = [*column_names(table.names, table.numbers.shape[1]), *table.text]
    ticking = [i for i, kind in cleaned.counters.items() if kind == "clock"]
    clocks = [*time_columns(table, ticking), *(names[i] for i in ticking if stream)]
    unused = {*ignored, *free_text_columns(table), *(each.name for each in cleaned.left_out)}
    for name in dict.fromkeys([label, *names, *ignored, *table.grouped_by]):
        yield f"\n[{_string(name)}]"
        column = cleaned.table.column(name) if name != label else table.target
        if name in clocks:
            yield 'kind = "time"'
            if order := read_times(table, name)[1]:
                doubt = "  # The dates do not show which it is." * (order == AMBIGUOUS)
                yield f"day_first = {'false' if order == 'month' else 'true'}{doubt}"
        elif name in unused or name in table.grouped_by:
            yield 'kind = "ignore"'
        elif name in table.text or (name == label and classes is not None):
            values = in_order(level_counts(as_labels(column)))
            yield f"values = [{', '.join(map(_string, values))}]"
        else:
            yield "range = [{:.12g}, {:.12g}]".format(*_round_range(np.asarray(column)))
            if codes := [f'"{code.value:g}"' for code in cleaned.sentinels if code.name == name]:
                yield f"missing = [{', '.join(codes)}]"


def _string(text: str) -> str:
    """In TOML, and safe to show on a terminal."""
    escaped = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text)
    return f'"{"".join(escaped)}"'


def _round_range(cells: np.ndarray) -> tuple[float, float]:
    cells = cells[~np.isnan(cells)]
    low, high = (float(cells.min()), float(cells.max())) if len(cells) else (0.0, 1.0)
    step = 10.0 ** math.floor(math.log10(high - low or abs(high) or 1))
    return math.floor(low / step) * step, max(
        math.ceil(high / step), math.floor(low / step) + 1
    ) * step
