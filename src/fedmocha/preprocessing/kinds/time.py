"""Times: they order the rows, and give the cycles that the rows span and perhaps a trend."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices
from fedmocha.core.errors import InputError
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.words import key, name_parts, quote
from fedmocha.data.table import Declaration, Table
from fedmocha.preprocessing.counters import in_one_direction, named_clocks
from fedmocha.preprocessing.kinds.dates import (
    AMBIGUOUS,
    ASK_ORDER,
    DAY,
    are_dates,
    seconds_of,
    since_1970,
)
from fedmocha.preprocessing.kinds.part import Part
from fedmocha.preprocessing.ranges import coarse
from fedmocha.protocol.outline import Schema, Summary, TimeColumn

_YEAR = 365.2425 * DAY
# A cycle's period, its most harmonics, the periods that the rows must span, and its ticks.
CYCLES = {
    "day": (DAY, 4, 2.0, 24),
    "week": (7 * DAY, 3, 2.0, 7),
    "month": (_YEAR / 12, 1, 6.0, 6),
    "year": (_YEAR, 12, 1.5, 26),
}
_SHORTEST_TREND = 7 * DAY  # A line through one sitting says nothing of the next.
# How far before and after its rows a time is believed, at the least.
_BELIEVED = np.array([[10 * _YEAR], [20 * _YEAR]])
_BELIEVED_SPANS = 3.0
_UNSHARED = (0.0, 0.0)  # The range in the fleet's copy of a column that one device alone has.


def has_trend(schema: Schema) -> bool:
    """Whether `trend=` makes any difference."""
    return any(each.spread > 0 for each in schema.times)


def gives_inputs(line: TimeColumn) -> bool:
    """Otherwise it only orders the rows."""
    return any(line.harmonics) or line.spread > 0


def time_columns(table: Table, clocks: Sequence[int] = ()) -> list[str]:
    """`clocks` are the positions of numeric columns that behave like one, whatever their names."""
    found = [name for name, said in table.declared.items() if said.kind == "time"]
    free = [name for name in table.text if not table.declared.get(name, Declaration()).kind]
    found += (name for name in free if are_dates(table.text[name]))
    if table.names and not table.sparse:
        for i in sorted({*clocks, *named_clocks(table.names)}):
            name = table.names[i]
            declared = table.declared.get(name, Declaration()).kind
            if not declared and since_1970(name, table.numbers[:, i]) is not None:
                found.append(name)
    return found


def read_times(table: Table, name: str, usual: str = "", zone: str = "") -> tuple[Array, str]:
    said = table.declared.get(name, Declaration())
    try:
        return seconds_of(name, table.column(name), usual, said, zone)
    except InputError as error:
        raise table.error(str(error)) from error


def believed_times(table: Table, line: TimeColumn) -> tuple[Array, str]:
    """As a model reads them: in its zone, and with NaN for any outside its range."""
    times, order = read_times(table, line.name, line.order, line.zone)
    if line.range:
        times = np.where((times < line.range[0]) | (times > line.range[1]), np.nan, times)
    return times, order


def when_recorded(times: Mapping[str, Array]) -> Array | None:
    """Of several times, the one that the file follows, or else the first."""
    fit = [
        each
        for name, each in times.items()
        if not {"birth", "dob", "born", "birthday", "birthdate"} & set(name_parts(name).split())
        and np.isnan(each).mean() < 0.5
        and np.nanmin(each) < np.nanmax(each)
    ]
    return next(filter(in_one_direction, fit), fit[0]) if fit else None


def outline_times(name: str, times: Array, order: str, *, trend: bool) -> TimeColumn:
    """`trend` allows one however short the span."""
    times = times[~np.isnan(times)]
    if len(np.unique(times)) < FEWEST_ROWS:
        return idle_line(name, order)
    span, harmonics = float(np.ptp(times)), []
    for period, most, repeats, ticks in CYCLES.values():
        seen = len(np.unique(times % period // (period / ticks)))
        harmonics.append(min(most, seen // 2) if span >= repeats * period else 0)
    line = TimeColumn(name, tuple(harmonics), 0.0, 0.0, order)
    if span >= _SHORTEST_TREND or trend:
        # The mean of evenly spaced times is one of them, and two exact spreads would give another.
        grain = 2.0 ** np.floor(np.log2(span / 16))
        centre = float((times.mean() // grain + 0.5) * grain)
        spread = float(2 ** (round(4 * np.log2(times.std())) / 4))
        line = replace(line, centre=centre, spread=spread)
    if not gives_inputs(line):
        return line
    ends = coarse(times.mean(keepdims=True), np.maximum(_BELIEVED, _BELIEVED_SPANS * span))
    return replace(line, range=tuple(ends.ravel().tolist()))


def idle_line(name: str, order: str) -> TimeColumn:
    """For a time that is only to order the rows."""
    return TimeColumn(name, (0,) * len(CYCLES), 0.0, 0.0, order)


def stand_in_line(line: TimeColumn) -> TimeColumn:
    """For a column that one device alone has: its inputs, without that device's figures."""
    return replace(line, centre=0.0, spread=float(line.spread > 0), zone="", range=_UNSHARED)


def own_line(fleets: TimeColumn, sent: TimeColumn) -> TimeColumn:
    """The fleet's column as the device that `sent` its own is to read it."""
    if fleets.range == _UNSHARED:
        if not fleets.spread:
            return replace(fleets, zone=sent.zone, range=sent.range)
        own = replace(sent, name=fleets.name, harmonics=fleets.harmonics, order=fleets.order)
        return own if sent.spread else fleets
    line = replace(fleets, zone=sent.zone)
    # A device that joins late may have rows of other years altogether.
    if line.range and sent.range and not line.range[0] < sum(sent.range) / 2 < line.range[1]:
        return replace(line, range=_span_of([line, sent]))
    return line


def _span_of(lines: Sequence[TimeColumn]) -> tuple[float, ...]:
    ends = [end for each in lines for end in each.range]
    return (min(ends), max(ends)) if ends else ()


def pool_times(summaries: Mapping[str, Summary]) -> list[TimeColumn]:
    """A cycle or a trend is used if the devices with half of the rows span it."""
    columns: dict[str, list[tuple[TimeColumn, int]]] = defaultdict(list)
    for summary in summaries.values():
        for each in summary.times:
            columns[key(each.name)].append((each, summary.rows))
    stream = any(summary.window for summary in summaries.values())
    lines = []
    for sent in columns.values():
        line = _pooled(*zip(*sent, strict=True), stream=stream)
        unshared = len(sent) == 1 < len(summaries) and gives_inputs(line)
        lines.append(stand_in_line(line) if unshared else line)
    return lines


def _pooled(sent: Sequence[TimeColumn], rows: Sequence[int], *, stream: bool) -> TimeColumn:
    name, shares = sent[0].name, np.array(rows) / sum(rows)
    orders = {each.order for each in sent} - {""}
    if AMBIGUOUS in orders and len(orders) != 2:
        if stream:  # Its windows need only the steps between rows.
            return idle_line(name, "")
        raise InputError(f"the dates in {quote(name)} are ambiguous: {ASK_ORDER}")
    orders.discard(AMBIGUOUS)
    harmonics = tuple(
        max(n for n in {0, *own.tolist()} if shares[own >= n].sum() >= 0.5)
        for own in np.array([each.harmonics for each in sent]).T
    )
    centres, spreads = np.array([(each.centre, each.spread) for each in sent]).T
    centre = spread = 0.0
    if (shares := shares * (spreads > 0)).sum() >= 0.5:
        centre = float(np.average(centres, weights=shares))
        spread = float(np.average(spreads**2 + (centres - centre) ** 2, weights=shares)) ** 0.5
    formats = {each.format for each in sent} - {""}
    line = TimeColumn(
        name,
        harmonics,
        centre,
        spread,
        order=orders.pop() if len(orders) == 1 else "",
        format=formats.pop() if len(formats) == 1 else "",
    )
    if not gives_inputs(line):
        return line
    # Where the devices' zones differ, each has its own, and the fleet goes by the wall clock.
    zones = {each.zone for each in sent}
    return replace(line, zone=zones.pop() if len(zones) == 1 else "", range=_span_of(sent))


def describe_times(line: TimeColumn) -> str:
    cycles = [cycle for cycle, count in zip(CYCLES, line.harmonics, strict=True) if count]
    uses = [f"{line.order} first"] if line.order in ("day", "month") else []
    if cycles:
        uses.append(f"cycles of the {', '.join(cycles)}")
    if line.spread > 0:
        uses.append("may give a trend")
    return "; ".join(uses) or "orders the rows"


class TimePart(Part):
    """A cosine and a sine for each harmonic, and then the trend. An empty cell is 0 in all."""

    def __init__(self, line: TimeColumn, *, trend: bool) -> None:
        self._line, self._trend = line, trend and line.spread > 0
        self._read: tuple[Table, Array] | None = None
        self._waves = [
            (f"{cycle}{k}", period / k, wave)
            for (cycle, (period, *_)), count in zip(CYCLES.items(), line.harmonics, strict=True)
            for k in range(1, count + 1)
            for wave in ("cos", "sin")
        ]
        self.size = len(self._waves) + self._trend
        self.variance = self.length = len(self._waves) / 2 + self._trend

    def names(self) -> list[str]:
        names = [f"{cycle}.{wave}" for cycle, _, wave in self._waves] + ["trend"] * self._trend
        return [f"{self._line.name}:{name}" for name in names]

    def export(self) -> list[dict[str, Any]]:
        line = self._line
        inputs: list[dict[str, Any]] = [{"wave": w, "period": p} for _, p, w in self._waves]
        inputs += [{"centre": line.centre, "spread": line.spread}] * self._trend
        guards = {"zones": line.zone.split(), "range": list(line.range)}
        common = {"column": line.name} | {name: each for name, each in guards.items() if each}
        return [common | each for each in inputs]

    def write(self, table: Table, rows: Indices | slice, out: Floats) -> None:
        line, read = self._line, self._read
        # A column's dates are read as a whole, and once for all of its blocks.
        if read is None or read[0] is not table:
            times, order = believed_times(table, line)
            if order == AMBIGUOUS:
                raise table.error(f"the dates in {quote(line.name)} are ambiguous: {ASK_ORDER}")
            self._read = read = table, times
        times = read[1][rows]
        for i, (_, period, wave) in enumerate(self._waves):
            out[:, i] = getattr(np, wave)(2 * np.pi * (times % period / period))
        if self._trend:
            out[:, -1] = (times - line.centre) / line.spread
        out[np.isnan(times)] = 0
