"""From a raw stream to windows of it, which overlap by half, and their features."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.core.cleaning import clean, with_targets
from fedmocha.core.columns import among, positions, without
from fedmocha.core.errors import InputError
from fedmocha.core.kinds.time import read_times, time_columns, when_recorded
from fedmocha.core.outline import Schema
from fedmocha.core.summary import as_labels, class_codes
from fedmocha.core.table import Declaration, Table, column_names
from fedmocha.core.words import key, quote

_SPEC = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?(ms|s|m|min|h|d)?")
_SECONDS = {"ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_FEWEST_ROWS, _MOST_ROWS = 4, 65_536
_GAP = 5.0  # Usual steps.
_QUANTILES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_BANDS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32])  # Cycles in 128 rows, or in 2.56 s.
_STATISTICS = (
    *("mean", "q5", "q25", "median", "q75", "q95"),
    *("log_sd", "skew", "log_step_sd", "step_skew"),
    *(f"log_band{i}" for i in range(len(_BANDS))),
)
_RELATIONS = ("correlation", "lead")
_MOST_CORRELATED = 12  # Channels.
_FLOOR = 1e-12  # Of a variance.
_BLOCK_CELLS = 2**16


class Window(NamedTuple):
    """One of the two is 0."""

    rows: int
    seconds: float

    @property
    def bands(self) -> list[int]:
        """Where each band of the spectrum starts, in cycles a window."""
        return list((_BANDS * max(self.rows / 128, self.seconds / 2.56, 1)).astype(int).tolist())


def parse_window(spec: str | int) -> Window:
    if found := _SPEC.fullmatch(str(spec).strip()):
        if found[2] and float(found[1]) > 0:
            return Window(0, float(found[1]) * _SECONDS[found[2]])
        if found[1].isdigit() and _FEWEST_ROWS <= int(found[1]) <= _MOST_ROWS:
            return Window(int(found[1]), 0.0)
    raise InputError(
        f"`window=` must be {_FEWEST_ROWS} to {_MOST_ROWS:,} rows, or a time such as 500ms, 2.5s "
        f"or 1h, not {quote(str(spec))}"
    )


def channels_of(names: Sequence[str]) -> list[str]:
    """The stream's columns that these features are of."""
    return [name.removesuffix(":mean") for name in names if name.endswith(":mean")]


def training_windows(table: Table, spec: str, target: str, *, short: bool = False) -> Table:
    """Those within one label, of which there may be none. A quantity is averaged over each.
    With `short`, a stretch of too few rows gives a window too."""
    table = with_targets(table)
    classes = class_codes(table, target)
    counters = (cleaned := clean(table, classes, stream=True)).counters
    clocks = [i for i, kind in counters.items() if kind == "clock"]
    names = column_names(table.names, table.numbers.shape[1])
    times = time_columns(table, clocks) or [names[i] for i in clocks]
    channels = without(names, [*times, *(each.name for each in cleaned.left_out)])
    table = replace(cleaned.table, text=table.text, sentinels=cleaned.sentinels)
    return _cut(table, spec, channels, times, classes, short=short)[0]


def model_windows(table: Table, schema: Schema, *, training: bool) -> tuple[Table, Indices]:
    """A model's windows and, if they are only to be scored, the one nearest to each row."""
    names = column_names(table.names, table.numbers.shape[1])
    if codes := [each for each in schema.sentinels if among(names, [each.name])]:
        table = replace(table, numbers=table.numbers.copy())
        for each in codes:
            column = table.numbers[:, positions((each.name,), names)[0]]
            column[column == each.value] = np.nan
    classes = class_codes(table, "classes") if training and schema.classes else None
    times = among([*names, *table.text], [each.name for each in schema.times])
    channels = among(names, channels_of(schema.names))
    return _cut(table, schema.window, channels, times, classes, short=not training)


def clock_windows(
    table: Table, spec: str, channels: list[str], clock: str, *, classes: bool
) -> tuple[Table, Array]:
    """Windows that no row outside them has any bearing on: the rows of each slot of the clock, if
    they are enough and of one class. Also returns the slots' numbers."""
    window, channels = parse_window(spec), sorted(channels, key=key)
    times = read_times(table, clock)[0]
    order = np.argsort(times, kind="stable")[: np.count_nonzero(~np.isnan(times))]
    slots, starts, lengths = np.unique(
        np.floor(times[order] / window.seconds), return_index=True, return_counts=True
    )
    labels = as_labels(table.target).codes if classes else table.target
    columns = positions(tuple(channels), column_names(table.names, table.numbers.shape[1]))
    signals, names = np.ascontiguousarray(table.numbers.T[columns], np.float64), _names(channels)
    numbers, means = np.empty((len(slots), len(names))), np.empty(len(slots))
    kept = (lengths >= _FEWEST_ROWS) & (lengths <= _MOST_ROWS)
    for i in np.flatnonzero(kept).tolist():
        rows = order[starts[i] : starts[i] + lengths[i]]
        numbers[i], means[i] = _features(signals[:, None, rows], window.bands), labels[rows].mean()
        kept[i] = not classes or (labels[rows] == labels[rows[0]]).all()
    target = table.target[order[starts[kept]]] if classes else means[kept]
    return Table(numbers[kept], tuple(names), target, source=table.source, window=spec), slots[kept]


def feature_ranges(channels: Mapping[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
    """Where the features of channels with these ranges are to be expected."""
    ranges = dict.fromkeys(_names(sorted(channels, key=key)), (-1.0, 1.0))
    for channel, (low, high) in channels.items():
        size = math.log((high - low) / 2)
        own = [(low, high)] * 6 + [(size - 6, size), (-3.0, 3.0)] * 2
        own += [(2 * size - 16, 2 * size)] * len(_BANDS)
        ranges |= zip((f"{channel}:{each}" for each in _STATISTICS), own, strict=True)
    return ranges


def _cut(
    table: Table,
    spec: str,
    channels: list[str],
    clocks: list[str],
    classes: Indices | None,
    *,
    short: bool,
) -> tuple[Table, Indices]:
    if table.sparse or not channels:
        raise table.error("`window=` needs dense columns of numbers, besides the time")
    window, names = parse_window(spec), column_names(table.names, table.numbers.shape[1])
    channels = sorted(channels, key=key)
    times = when_recorded({name: read_times(table, name)[0] for name in clocks})
    order, breaks, step = _stretches(table, times)
    if classes is not None:
        breaks |= np.diff(classes[order]) != 0
    size = window.rows or _rows_in(window.seconds, step, table)
    starts, lengths = _places(np.flatnonzero(np.r_[True, breaks, True]), size, short=short)

    features = _names(channels)
    kept = [name for name in clocks if name in names]
    # Training holds all of a long stream's windows, so it does so in single precision.
    numbers = np.empty((len(starts), len(features) + len(kept)), float if short else np.float32)
    averaged = classes is None and isinstance(table.target, np.ndarray)
    means, columns = np.empty(len(starts)), positions(tuple(channels), names)
    signals = np.ascontiguousarray(table.numbers.T[columns], np.float64)
    height = max(_BLOCK_CELLS // (size * len(channels)), 1)
    for first in range(0, len(starts), height):
        span = slice(first, first + height)
        # A short stretch is repeated to fill its window.
        rows = order[starts[span, None] + np.arange(size) % lengths[span, None]]
        numbers[span, : len(features)] = _features(signals.take(rows, axis=1), window.bands)
        if averaged:
            means[span] = table.target[rows].mean(axis=1)
    centres = table.take(order[starts + lengths // 2])
    numbers[:, len(features) :] = centres.numbers[:, positions(tuple(kept), names)]
    said = {n: replace(table.declared.get(n, Declaration()), kind="time") for n in clocks}
    windows = replace(
        centres,
        numbers=numbers,
        names=(*features, *kept),
        target=means if averaged else centres.target,
        text={name: column.compact() for name, column in centres.text.items()},
        declared={n: each for n, each in table.declared.items() if n in table.text} | said,
        places=None,
        window=spec,
    )
    nearest = np.empty(len(table), np.intp)
    # Windows that overlap share their rows out at the middle, and others at the break.
    borders = (starts[1:] + starts[:-1] + lengths[:-1] + 1) // 2
    nearest[order] = borders.searchsorted(np.arange(len(table)), "right")
    return windows, nearest


def _stretches(table: Table, times: Array | None) -> tuple[Indices, Mask, float]:
    """The rows in order, whether a break follows each, and the mean seconds between them."""
    order: Indices = np.arange(len(table))
    breaks, step = np.zeros(len(table) - 1, bool), 0.0
    shuffled = False
    if times is not None:
        steps = np.diff(times)
        if shuffled := int(np.sum(steps < 0)) > 0.2 * int(np.count_nonzero(steps)):
            order = np.argsort(times, kind="stable")
            steps = np.diff(times[order])
        if (steps > 0).any():
            breaks = abs(steps) > _GAP * np.median(steps[steps > 0])
            step = float(np.nanmean(steps[~breaks]))
    if table.places is not None and not shuffled:
        breaks |= np.diff(table.places) != 1
    if table.groups is not None:
        breaks |= np.diff(table.groups[order]) != 0
    return order, breaks, step


def _rows_in(seconds: float, step: float, table: Table) -> int:
    if step <= 0:
        raise table.error(
            'a window in time needs a clock: give a column `kind = "time"` in `columns=`, or give '
            "`window=` in rows"
        )
    if not _FEWEST_ROWS <= (rows := round(seconds / step)) <= _MOST_ROWS:
        raise table.error(
            f"its rows are {step:.3g} s apart, so a window of {seconds:g} s has {rows:,} of them, "
            f"and it needs {_FEWEST_ROWS} to {_MOST_ROWS:,}: give another `window=`"
        )
    return rows


def _places(edges: Indices, size: int, *, short: bool) -> tuple[Indices, Indices]:
    """Each window's first row and its length. With `short`, every row is in one."""
    lengths, hop = np.diff(edges), size // 2
    spare = lengths - size
    counts = np.maximum(-(-spare // hop) + 1, 1) if short else np.maximum(spare // hop + 1, 0)
    stretch = np.repeat(np.arange(len(lengths)), counts)
    offsets = (np.arange(len(stretch)) - (counts.cumsum() - counts)[stretch]) * hop
    starts = edges[stretch] + np.minimum(offsets, np.maximum(spare, 0)[stretch])
    return starts, np.minimum(lengths, size)[stretch]


def _names(channels: Sequence[str]) -> list[str]:
    pairs = combinations(channels if len(channels) <= _MOST_CORRELATED else (), 2)
    own = (f"{channel}:{each}" for channel in channels for each in _STATISTICS)
    return [*own, *(f"{one}:{each}:{other}" for one, other in pairs for each in _RELATIONS)]


def _features(x: Array, bands: Sequence[int]) -> Array:
    """From channels × windows × rows to windows × features."""
    channels, count, size = x.shape
    if (empty := np.isnan(x)).any():
        with np.errstate(invalid="ignore"):
            means = np.nansum(x, 2, keepdims=True) / (~empty).sum(2, keepdims=True)
        x = np.where(empty, means, x)
    out = np.empty((channels, count, len(_STATISTICS)))
    out[..., 0] = x.mean(axis=2)
    out[..., 1:6] = np.sort(x)[..., (_QUANTILES * (size - 1)).astype(int)]
    x = x - out[..., :1]
    spread, out[..., 7] = _spread_and_skew(x)
    step_spread, out[..., 9] = _spread_and_skew(np.diff(x))
    out[..., 6], out[..., 8] = np.log(spread), np.log(step_spread)
    spectrum = np.fft.rfft(x)
    band = np.searchsorted(bands, np.arange(spectrum.shape[2]), "right") - 1
    within = (band[:, None] == np.arange(len(bands))) / size**2
    out[..., 10:] = np.log((spectrum.real**2 + spectrum.imag**2) @ within + _FLOOR)
    own = out.transpose(1, 0, 2).reshape(count, -1)
    if channels > _MOST_CORRELATED:
        return own
    standard = (x / spread[..., None]).transpose(1, 0, 2)
    one, other = np.triu_indices(channels, 1)
    together = standard @ standard.transpose(0, 2, 1) / size
    # Which of two channels moves first tells, for one, going up from going down.
    lag = max(size // 32, 1)
    later = standard[..., lag:] @ standard[..., :-lag].transpose(0, 2, 1) / size
    pairs = np.stack([together[:, one, other], later[:, other, one] - later[:, one, other]], axis=2)
    return np.hstack([own, pairs.reshape(count, -1)])


def _spread_and_skew(x: Array) -> tuple[Array, Array]:
    """About zero."""
    squares = x * x
    spread = np.sqrt(squares.mean(axis=2) + _FLOOR)
    return spread, np.vecdot(squares, x) / x.shape[2] / spread**3
