"""From a raw stream to windows of it, which overlap by half."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.columns import among, positions, without
from fedmocha.core.errors import InputError
from fedmocha.core.words import key, quote
from fedmocha.data.table import Declaration, Table, column_names
from fedmocha.preprocessing.cleaning import clean, with_targets
from fedmocha.preprocessing.guards import column_limits, sampling_steps, with_sentinels_emptied
from fedmocha.preprocessing.kinds.time import read_times, time_columns, when_recorded
from fedmocha.preprocessing.stretches import Spacing, find_stretches
from fedmocha.preprocessing.summary import as_labels, class_codes
from fedmocha.preprocessing.window_features import STATISTICS, Window, feature_names, features_of
from fedmocha.protocol.outline import Schema

_SPEC = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?(ms|s|m|min|h|d)?")
_SECONDS = {"ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_FEWEST_ROWS, _MOST_ROWS = 4, 65_536
_BLOCK_CELLS = 2**16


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


def has_slopes(schema: Schema) -> bool:
    """Private windows have none, and nor do those of a fleet that agreed under version 0.2."""
    return bool(schema.window) and any(name.endswith(":slope") for name in schema.names)


def training_windows(
    table: Table, spec: str, target: str, *, short: bool = False, slopes: bool = True
) -> Table:
    """Those within one label, of which there may be none. A quantity is averaged over each.
    With `short`, a stretch of too few rows gives a window too."""
    table = with_targets(table, target)
    classes = class_codes(table, target)
    counters = (cleaned := clean(table, classes, stream=True)).counters
    clocks = [i for i, kind in counters.items() if kind == "clock"]
    names = column_names(table.names, table.numbers.shape[1])
    times = time_columns(table, clocks) or [names[i] for i in clocks]
    channels = without(names, [*times, *(each.name for each in cleaned.left_out)])
    table = replace(cleaned.table, text=table.text, sentinels=cleaned.sentinels)
    stream = _OrderedRows(table, spec, channels, times, None)
    starts, lengths = _cuts(stream.edges(classes), stream.size, cover=short, pad=short)
    # Training holds all of a long stream's windows, so it does so in single precision.
    return stream.windows(starts, lengths, np.float32, slopes=slopes, averaged=classes is None)


def labelled_windows(table: Table, schema: Schema) -> Table:
    """A model's windows to learn from, cut as in training."""
    stream = _models_stream(table, schema)
    classes = class_codes(table, "classes") if schema.classes else None
    starts, lengths = _cuts(stream.edges(classes), stream.size, cover=False, pad=False)
    slopes = has_slopes(schema)
    return stream.windows(starts, lengths, np.float32, slopes=slopes, averaged=classes is None)


def scoring_windows(table: Table, schema: Schema, *, pad: bool = False) -> tuple[Table, Array]:
    """A model's windows, and each row's place among them: 2.25 is a quarter of the way from the
    centre of window 2 to that of window 3. It is NaN in a stretch that is too short for a window.

    With `pad`, as in 0.2, such a stretch is repeated until it fills one, and each row is placed at
    the nearest window."""
    if len(table) < _FEWEST_ROWS and not pad:
        return table.take(slice(0)), np.full(len(table), np.nan)
    stream = _models_stream(table, schema)
    edges = stream.edges(None)
    starts, lengths = _cuts(edges, stream.size, cover=True, pad=pad)
    windows = stream.windows(starts, lengths, np.float64, slopes=has_slopes(schema), averaged=False)
    places = np.empty(len(table))
    if pad:
        # Windows that overlap share their rows out at the middle, and others at the break.
        borders = (starts[1:] + starts[:-1] + lengths[:-1] + 1) // 2
        places[stream.order] = borders.searchsorted(np.arange(len(table)), "right")
    else:
        places[stream.order] = _between(starts + lengths // 2, edges)
    return windows, places


def blended(scores: Array, places: Array) -> Array:
    """From outputs × windows to outputs × rows, in a straight line from one centre to the next."""
    found = np.array([np.interp(places, np.arange(len(each)), each) for each in scores])
    # With a single window, `interp` answers even for NaN.
    found[:, np.isnan(places)] = np.nan
    return found


def _between(centres: Indices, edges: Indices) -> Array:
    """Each row's place among the centres of its own stretch's windows."""
    if not len(centres):
        return np.full(edges[-1], np.nan)
    bounds, sizes = centres.searchsorted(edges), np.diff(edges)
    first, last = np.repeat(bounds[:-1], sizes), np.repeat(bounds[1:] - 1, sizes)
    places = np.interp(np.arange(edges[-1]), centres, np.arange(len(centres)))
    return np.where(first <= last, places.clip(first, last), np.nan)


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
    signals = np.ascontiguousarray(table.numbers.T[columns], np.float64)
    # A ledger's terms hold these features, and any others would spend its budget anew.
    names = feature_names(channels, slopes=False)
    numbers, means = np.empty((len(slots), len(names))), np.empty(len(slots))
    kept = (lengths >= _FEWEST_ROWS) & (lengths <= _MOST_ROWS)
    for i in np.flatnonzero(kept).tolist():
        rows = order[starts[i] : starts[i] + lengths[i]]
        numbers[i] = features_of(signals[:, None, rows], window.bands, slopes=False)
        means[i] = labels[rows].mean()
        kept[i] = not classes or (labels[rows] == labels[rows[0]]).all()
    target = table.target[order[starts[kept]]] if classes else means[kept]
    return Table(numbers[kept], tuple(names), target, source=table.source, window=spec), slots[kept]


def feature_ranges(channels: Mapping[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
    """Where the features of private windows, of channels with these ranges, are to be expected."""
    ranges = dict.fromkeys(feature_names(sorted(channels, key=key), slopes=False), (-1.0, 1.0))
    for channel, (low, high) in channels.items():
        size = math.log((high - low) / 2)
        own = [(low, high)] * 6 + [(size - 6, size), (-3.0, 3.0)] * 2
        own += [(2 * size - 16, 2 * size)] * (len(STATISTICS) - len(own))  # The bands.
        ranges |= zip((f"{channel}:{each}" for each in STATISTICS), own, strict=True)
    return ranges


def spacing_of(table: Table, schema: Schema) -> Spacing:
    """How fast the rows of a stream come, as a model would cut them."""
    times = _times(table, _models_clocks(table, schema))
    return find_stretches(table, times, parse_window(schema.window), _known_steps(schema)).spacing


def _models_stream(table: Table, schema: Schema) -> "_OrderedRows":
    names = column_names(table.names, table.numbers.shape[1])
    channels = among(names, channels_of(schema.names))
    clocks = _models_clocks(table, schema)
    table = table if table.sparse else _believed(table, schema)
    return _OrderedRows(table, schema.window, channels, clocks, _known_steps(schema))


def _models_clocks(table: Table, schema: Schema) -> list[str]:
    names = column_names(table.names, table.numbers.shape[1])
    return among([*names, *table.text], [each.name for each in schema.times])


def _known_steps(schema: Schema) -> tuple[float, ...] | None:
    """A model that knows no rate tells packets as training did, which before slopes it did not."""
    return sampling_steps(schema) or (None if has_slopes(schema) else ())


def _believed(table: Table, schema: Schema) -> Table:
    """With the stream's codes for a missing value, and its cells out of range, emptied."""
    names = column_names(table.names, table.numbers.shape[1])
    numbers = with_sentinels_emptied(table.numbers, names, schema)
    if (limits := column_limits(schema)) is not None:
        numbers, where = numbers.copy(), positions(tuple(channels_of(schema.names)), names)
        for at, low, high in zip(where.tolist(), *limits, strict=True):
            if at >= 0:
                outside = (numbers[:, at] < low) | (numbers[:, at] > high) | (low == high)
                numbers[outside, at] = np.nan
    return replace(table, numbers=numbers)


def _times(table: Table, clocks: list[str]) -> Array | None:
    return when_recorded({name: read_times(table, name)[0] for name in clocks})


class _OrderedRows:
    """A table's rows in order of time, ready to be cut."""

    def __init__(
        self,
        table: Table,
        spec: str,
        channels: list[str],
        clocks: list[str],
        known_steps: tuple[float, ...] | None,
    ) -> None:
        if table.sparse or not channels:
            raise table.error("`window=` needs dense columns of numbers, besides the time")
        self._table, self._spec, self._window = table, spec, parse_window(spec)
        self._channels, self._clocks = sorted(channels, key=key), clocks
        found = find_stretches(table, _times(table, clocks), self._window, known_steps)
        self.order, self._breaks, self._step = found.order, found.breaks, found.spacing.step
        # A few rows may all have one time, and then there is only the model's rate to go by.
        step = self._step or (known_steps[0] if known_steps and clocks else 0.0)
        self.size = self._window.rows or _rows_in(self._window.seconds, step, table)

    def edges(self, classes: Indices | None) -> Indices:
        """Where each stretch starts, and where the last ends. A change of class ends one too."""
        breaks = self._breaks
        if classes is not None:
            breaks = breaks | (np.diff(classes[self.order]) != 0)
        return np.flatnonzero(np.r_[True, breaks, True])

    def windows(
        self, starts: Indices, lengths: Indices, precision: type, *, slopes: bool, averaged: bool
    ) -> Table:
        """With `averaged`, a numeric target is the mean over each window."""
        table, size, channels = self._table, self.size, self._channels
        names = column_names(table.names, table.numbers.shape[1])
        features = feature_names(channels, slopes=slopes)
        kept = [name for name in self._clocks if name in names]
        numbers: Array = np.empty((len(starts), len(features) + len(kept)), precision)
        averaged = averaged and isinstance(table.target, np.ndarray)
        means, columns = np.empty(len(starts)), positions(tuple(channels), names)
        signals = np.ascontiguousarray(table.numbers.T[columns], np.float64)
        height, bands = max(_BLOCK_CELLS // (size * len(channels)), 1), self._window.bands
        for first in range(0, len(starts), height):
            span = slice(first, first + height)
            # A short stretch is repeated to fill its window.
            rows = self.order[starts[span, None] + np.arange(size) % lengths[span, None]]
            block = signals.take(rows, axis=1)
            numbers[span, : len(features)] = features_of(block, bands, slopes=slopes)
            if averaged:
                means[span] = table.target[rows].mean(axis=1)
        centres = table.take(self.order[starts + lengths // 2])
        numbers[:, len(features) :] = centres.numbers[:, positions(tuple(kept), names)]
        declared = {name: each for name, each in table.declared.items() if name in table.text}
        for name in self._clocks:
            declared[name] = replace(table.declared.get(name, Declaration()), kind="time")
        return replace(
            centres,
            numbers=numbers,
            names=(*features, *kept),
            target=means if averaged else centres.target,
            text={name: column.compact() for name, column in centres.text.items()},
            declared=declared,
            places=None,
            window=self._spec,
            step=self._step,
        )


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


def _cuts(edges: Indices, size: int, *, cover: bool, pad: bool) -> tuple[Indices, Indices]:
    """Each window's first row and its length. With `cover`, a stretch's last window ends where it
    does. With `pad`, a stretch of fewer than `size` rows has one too."""
    lengths, hop = np.diff(edges), size // 2
    spare = lengths - size
    hops = -(-spare // hop) if cover else spare // hop
    counts = np.where(spare < 0, pad, hops + 1)
    stretch = np.repeat(np.arange(len(lengths)), counts)
    offsets = (np.arange(len(stretch)) - (counts.cumsum() - counts)[stretch]) * hop
    starts = edges[stretch] + np.minimum(offsets, np.maximum(spare, 0)[stretch])
    return starts, np.minimum(lengths, size)[stretch]
