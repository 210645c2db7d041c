"""A table's rows on a regular grid of time, whose step comes from its clock."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.core.columns import among, without
from fedmocha.core.horizons import DAY, MONTH, MOST_STEPS, parse_horizon, span_text
from fedmocha.core.words import quote
from fedmocha.data.table import Declaration, Table, Text, column_names
from fedmocha.preprocessing.forecasts.readings import believed, unusual_rows
from fedmocha.preprocessing.kinds.dates import AMBIGUOUS, ASK_ORDER
from fedmocha.preprocessing.kinds.moments import start_of_quarter
from fedmocha.preprocessing.kinds.time import read_times, time_columns, when_recorded
from fedmocha.preprocessing.sound_rows import without_wild_times
from fedmocha.protocol.outline import Outlook

_PARTS_OF_SIXTY = (1, 2, 5, 10, 15, 20, 30)
_USUAL_STEPS = np.array(
    [
        *(part * unit for unit in (1, 60) for part in _PARTS_OF_SIXTY),
        *(hours * 3600 for hours in (1, 2, 3, 4, 6, 8, 12)),
        *(days * DAY for days in (1, 2, 7, 14)),
        *(months * MONTH for months in (1, 2, 3, 4, 6, 12)),
    ]
)
_UNEVENNESS = 0.12
_FIRST_STAMPS = 64
# A history may have so many empty steps, and as many again for each row. Older rows are left out.
_LONGEST_GAPS, _EMPTY_STEPS_A_ROW = 100_000, 4


@dataclass(frozen=True)
class Series:
    """From the first labelled row to the last. A step with no reading holds NaN."""

    values: Array
    first: int
    """The number of its first step, counted from 1970."""
    phase: float
    """The seconds from the start of a step to its stamp."""
    others: dict[str, Array]
    """Columns that are known up to the origin."""
    known: dict[str, Array | Text]
    """Columns whose future is known. These go on for a horizon after the last labelled row."""
    last_row: int
    """Of the table, in the last labelled step."""
    disbelieved: int = 0
    """How many of the target's readings were taken for false, and left out."""
    resumed: int = 0
    """The steps before this were earlier than they seem, by the whole weeks of a long gap."""


def outlook_of(table: Table, spec: str) -> Outlook | None:
    """None until two rows have shown the step."""
    table = without_wild_times(table)[0]
    if isinstance(table.target, Text):
        raise table.error("`forecast=` is for a quantity, and its target is words")
    if table.declared_target.known:
        raise table.error("its target is what is to be forecast, and cannot be `known`")
    read = {name: read_times(table, name) for name in _clocks(table)}
    if table.sparse or not read:
        raise table.error(
            "`forecast=` needs a column of dates or times, and dense numbers: give the clock "
            '`kind = "time"` in `columns=`'
        )
    times = when_recorded({name: each[0] for name, each in read.items()})
    if times is None:
        return None
    clock, order = next((name, each[1]) for name, each in read.items() if each[0] is times)
    if order == AMBIGUOUS:
        raise table.error(f"the dates in {quote(clock)} are ambiguous: {ASK_ORDER}")
    step, horizon = step_of(times), parse_horizon(spec)
    steps = horizon.steps or round(horizon.seconds / step)
    if not 0 < steps <= MOST_STEPS:
        raise table.error(
            f"its rows are {span_text(step)} apart, so `forecast={spec}` is {steps:,} of them, and "
            f"it needs 1 to {MOST_STEPS:,}"
        )
    said = table.declared.get(clock, Declaration())
    known = tuple(name for name in table.headings if table.declared.get(name, Declaration()).known)
    return Outlook(steps, step, table.label or "label", clock, order, said.format, known)


def distinct_times(times: Array) -> Array:
    """In order. A log is so already."""
    return times if (times[1:] > times[:-1]).all() else np.unique(times[~np.isnan(times)])


def step_of(times: Array) -> float:
    """The usual time between rows, as the round one that it is near to. Gaps only lengthen some."""
    between = np.diff(distinct_times(times))
    least = np.quantile(between, 0.3, method="lower")
    usual = float(between[(between > least / 3) & (between < 1.75 * least)].mean())
    nearest = _USUAL_STEPS[np.abs(np.log(_USUAL_STEPS / usual)).argmin()]
    return float(nearest if abs(math.log(nearest / usual)) < _UNEVENNESS else f"{usual:.2g}")


def months_in(step: float) -> int:
    """0 unless the step goes by the calendar."""
    return round(step / MONTH) if step > 27 * DAY and round(step / MONTH, 6) % 1 == 0 else 0


def _clocks(table: Table) -> list[str]:
    """Quarters are a clock only here. In other jobs they are a category."""
    firsts = {name: column.levels[0] for name, column in table.text.items() if column.levels}
    return time_columns(table) or [name for name in firsts if start_of_quarter(firsts[name])]


def clock_of(table: Table, outlook: Outlook) -> str:
    if not (clocks := among(table.headings, [outlook.clock]) or _clocks(table)):
        raise table.error(f"it lacks the clock, {quote(outlook.clock)}")
    return clocks[0]


def times_of(table: Table, outlook: Outlook) -> Array:
    clock = clock_of(table, outlook)
    if outlook.format and clock not in table.declared:
        table = replace(table, declared={clock: Declaration("time", format=outlook.format)})
    times, order = read_times(without_wild_times(table)[0], clock, outlook.order)
    if order == AMBIGUOUS:
        raise table.error(f"the dates in {quote(clock)} are ambiguous: {ASK_ORDER}")
    return times


def series_of(table: Table, outlook: Outlook, times: Array) -> Series | None:
    """None if no row has both a time and a label. Readings of one step are averaged, such as those
    of the hour that the clocks repeat in autumn."""
    in_order = np.argsort(times, kind="stable").astype(np.int32)
    foretold = unusual_rows(map(table.column, outlook.known), len(table))
    target = believed(table.target, in_order, table.declared_target, foretold)
    if not (labelled := ~np.isnan(times + target)).any():
        return None
    last_row = int(np.where(np.isnan(table.target + times), -np.inf, times).argmax())
    numbers, phase = _step_numbers(times, labelled, outlook.step)
    resumed = _shorten_gaps(numbers, in_order[labelled[in_order]], outlook.step)
    places, first = _places(numbers, labelled, last_row)
    length = int(places[last_row]) + 1

    def gridded(name: str, length: int) -> Any:
        if isinstance(column := table.column(name), Text):
            return _gridded_words(column, places, length)
        said = table.declared.get(name, Declaration())
        return _gridded(believed(column, in_order, said, foretold), places, length)

    readings = column_names(table.names, table.numbers.shape[1])
    others = without(readings, [*_clocks(table), outlook.clock, *outlook.known])
    return Series(
        _gridded(target, places, length),
        first,
        phase,
        {name: gridded(name, length) for name in others},
        {name: gridded(name, length + outlook.steps) for name in outlook.known},
        last_row,
        int(np.isnan(target).sum() - np.isnan(table.target).sum()),
        int(max(resumed - first, 0)),
    )


def _shorten_gaps(numbers: Array, labelled_rows: Indices, step: float) -> float:
    """Move rows on by the whole weeks of the gaps after them, so that a device which was off for a
    month still knows its days. Returns the number of the step that ended the last such gap."""
    if step >= DAY:  # Those have years as a season.
        return -math.inf
    week, ordered = 7 * round(DAY / step), numbers[labelled_rows]
    gaps = np.flatnonzero(np.diff(ordered) > week)
    if not len(gaps):
        return -math.inf
    ends, skipped = ordered[gaps + 1], (ordered[gaps + 1] - ordered[gaps] - 1) // week * week
    begun, ended = ordered[gaps].searchsorted(numbers), ends.searchsorted(numbers, "right")
    numbers += np.append(skipped[::-1].cumsum()[::-1], 0)[ended]
    numbers[begun > ended] = np.nan  # Rows within a gap, which have no label.
    return float(ends[-1])


def _places(numbers: Array, labelled: Mask, last_row: int) -> tuple[Indices, int]:
    """Each row's place in the series, which is negative if it has none; and `first`."""
    last = numbers[last_row]
    oldest = last - _LONGEST_GAPS - _EMPTY_STEPS_A_ROW * labelled.sum()
    first = int(numbers.min(where=labelled & (numbers > oldest), initial=last))
    numbers -= first
    return np.fmax(numbers, -1, out=numbers).astype(np.intp), first


def _step_numbers(times: Array, labelled: Mask, step: float) -> tuple[Array, float]:
    """The first stamps set the phase, so that later ones move no row."""
    if months := months_in(step):
        stamps = np.nan_to_num(times).astype(np.int64).astype("datetime64[s]")
        numbers = stamps.astype("datetime64[M]").astype(np.int64) // months
        return np.where(np.isnan(times), np.nan, numbers), 0.0
    angles = 2 * np.pi * (np.sort(times[labelled])[:_FIRST_STAMPS] % step / step)
    phase = float(np.angle(np.exp(1j * angles).sum()) / (2 * np.pi) * step)
    grain = 10.0 ** min(math.floor(math.log10(step)) - 1, 0) if step < 600 else 60.0
    phase = round(phase / grain) * grain % step
    return np.round((times - phase) / step), phase


def _gridded(values: Array, places: Indices, length: int) -> Array:
    inside = (places >= 0) & (places < length) & ~np.isnan(values)
    if not inside.all():
        places, values = places[inside], values[inside]
    totals = np.bincount(places, values, length).astype(np.float64, copy=False)
    with np.errstate(invalid="ignore"):
        totals /= np.bincount(places, minlength=length)
    return totals


def _gridded_words(column: Text, places: Indices, length: int) -> Text:
    codes, inside = np.full(length, -1), (places >= 0) & (places < length)
    codes[places[inside]] = column.codes[inside]
    return Text(column.levels, codes)
