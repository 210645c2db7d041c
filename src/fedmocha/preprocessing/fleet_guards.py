"""From the devices' summaries to the guards in the fleet's Schema, and in one device's scaling."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedmocha.core.arrays import Array, Indices, Singles
from fedmocha.core.columns import positions
from fedmocha.core.words import key
from fedmocha.data.table import column_names
from fedmocha.preprocessing.guards import guarded_columns
from fedmocha.preprocessing.kinds.number import unused_columns
from fedmocha.preprocessing.kinds.time import gives_inputs, own_line
from fedmocha.preprocessing.ranges import OPEN_RANGE, coarse
from fedmocha.preprocessing.reach import LEAST_REACH, PAST_THE_OUTERMOST
from fedmocha.protocol.outline import DeviceScaling, Range, Schema, Summary, TimeColumn

_SAME_RATE = 1.1
_BLOCK_CELLS = 2**20


def pool_guards(
    schema: Schema,
    everyone: Sequence[Summary],
    odd: Mapping[int, Collection[int]],
    levels: Array,
) -> Schema:
    """`odd` has, by device, the columns that are in other units there. `levels` has four figures
    for each column and then the target: the pooled mean and spread, and the least and the greatest
    of the devices' means."""
    columns, target = guarded_columns(schema), len(schema.means)
    ranges, declared = _union(schema, everyone, odd)
    # A newcomer may differ from these devices as much as they do from each other.
    mean, spread, least, most = levels[:, columns]
    apart = PAST_THE_OUTERMOST * np.array([mean - least, most - mean])
    fleets = coarse(mean, np.maximum(LEAST_REACH * spread, apart) * (spread > 0))
    widened = np.array([np.minimum(ranges[0], fleets[0]), np.maximum(ranges[1], fleets[1])])
    known = (ranges[0] < ranges[1]) & ~np.isin(columns, unused_columns(schema))
    ranges = np.where(known, np.where(declared | (spread == 0), ranges, widened), OPEN_RANGE)
    usual = (each for i, each in enumerate(everyone) if target not in odd.get(i, ()))
    steps = [each.step for each in everyone if each.step]
    return replace(
        schema,
        ranges=ranges.ravel(),
        never_negative=not schema.classes and all(each.never_negative for each in usual),
        steps=(min(steps), max(steps)) if steps else (),
    )


def range_widths(schema: Schema, summary: Summary) -> Singles:
    """Of a device's own, for the fleet's numeric columns and then the target; 0 where unknown."""
    if not summary.ranges.size:
        return np.zeros(len(schema.means) + 1, np.float32)
    low, high = summary.ranges.reshape(2, -1)
    widths = high - low
    widths[list(summary.declared_ranges)] = 0
    return _aligned(widths, _places(schema, summary))


def may_need_own_guards(schema: Schema, summary: Summary) -> bool:
    """A quick test, for a device whose summary went into the schema."""
    own_times = bool(summary.times and _own_times(schema, summary))
    return own_times or bool(summary.declared_ranges or _own_step(schema, summary))


def with_own_guards(
    schema: Schema, summary: Summary, scaling: DeviceScaling | None
) -> DeviceScaling | None:
    """A device's `scaling`, with whatever guards it needs in place of the fleet's. A device whose
    rows have grown keeps the ranges that it had, unless it has outgrown them."""
    if not (schema.ranges.size and summary.ranges.size):
        return scaling
    plain = DeviceScaling(
        (), (), (), schema.target_mean, 1.0, (), never_negative=schema.never_negative
    )
    own = scaling or plain
    own = replace(
        own,
        ranges=_own_ranges(schema, summary, own),
        times=own.times or _own_times(schema, summary),
        never_negative=summary.never_negative and (schema.never_negative or own.target_far),
        step=_own_step(schema, summary),
    )
    return None if scaling is None and own == plain else own


def _places(schema: Schema, summary: Summary) -> Indices:
    """Where the summary has each of the schema's ranges; -1 where it has none."""
    if (summary.names, len(summary.means)) == (schema.names, len(schema.means)):
        return np.arange(summary.ranges.size // 2)
    own = _guarded_names(summary)
    return np.append(positions(_guarded_names(schema), own), len(own))


def _guarded_names(outline: Summary | Schema) -> tuple[str, ...]:
    names = column_names(outline.names, len(outline.means))
    return tuple(names[i] for i in guarded_columns(outline)[:-1].tolist())


def _aligned(values: Singles, places: Indices) -> Singles:
    """With 0 where the place is -1."""
    return np.where(places >= 0, values[..., places], 0)


def _union(
    schema: Schema, everyone: Sequence[Summary], odd: Mapping[int, Collection[int]]
) -> tuple[Singles, Array]:
    """The lowest and the highest ends, and whether every range that went into them was declared."""
    columns = guarded_columns(schema)
    low, high = np.repeat(OPEN_RANGE[::-1], len(columns), axis=1)
    undeclared = np.zeros(len(columns), bool)
    layouts: dict[object, list[int]] = {}
    for i, each in enumerate(everyone):
        layout = each.names, len(each.means), each.declared_ranges, tuple(odd.get(i, ()))
        layouts.setdefault(layout, []).append(i)
    for members in layouts.values():
        first = everyone[members[0]]
        places = _places(schema, first)
        places[np.isin(columns, list(odd.get(members[0], ())))] = -1
        step = max(_BLOCK_CELLS // max(first.ranges.size, len(columns)), 1)
        for start in range(0, len(members), step):
            sent = np.array([everyone[i].ranges for i in members[start : start + step]])
            lows, highs = _aligned(sent.reshape(len(sent), 2, -1), places).transpose(1, 0, 2)
            varies = lows < highs
            low = np.minimum(low, lows.min(axis=0, where=varies, initial=np.inf))
            high = np.maximum(high, highs.max(axis=0, where=varies, initial=-np.inf))
            undeclared |= varies.any(axis=0) & ~np.isin(places, first.declared_ranges)
    return np.array([low, high]), ~undeclared


def _own_ranges(schema: Schema, summary: Summary, scaling: DeviceScaling) -> tuple[Range, ...]:
    columns, places = guarded_columns(schema), _places(schema, summary)
    fleets, sent = schema.ranges.reshape(2, -1), _aligned(summary.ranges.reshape(2, -1), places)
    varies = sent[0] < sent[1]
    target = [len(schema.means)] if scaling.target_far else []
    apart = np.isin(columns, [*scaling.columns, *target])
    ranges = np.where(apart, np.where(varies, sent, OPEN_RANGE), fleets)
    for each in scaling.ranges:
        ranges[:, each.column] = each.low, each.high
    # The device's cells lie within a known part of the way from its mean to its range's ends.
    all_means = np.append(summary.means, summary.target_mean or 0.0)
    means = _aligned(all_means[guarded_columns(summary)], places)
    outermost = np.where(varies, means + (sent - means) / PAST_THE_OUTERMOST, means)
    outgrown = ((outermost[0] < ranges[0]) | (outermost[1] > ranges[1])) & (varies | (means != 0))
    wider = np.array([np.minimum(ranges[0], sent[0]), np.maximum(ranges[1], sent[1])])
    ranges = np.where(outgrown, np.where(varies, wider, OPEN_RANGE), ranges)
    ranges = np.where(np.isin(places, summary.declared_ranges), sent, ranges)
    readable = apart | ~np.isin(columns, [*schema.unshared, *unused_columns(schema)])
    differs = np.flatnonzero((ranges != fleets).any(axis=0) & readable)
    return tuple(Range(i, *ranges[:, i].tolist()) for i in differs.tolist())


def _own_times(schema: Schema, summary: Summary) -> tuple[TimeColumn, ...]:
    sent = {key(each.name): each for each in summary.times}
    pairs = ((line, sent.get(key(line.name))) for line in schema.times if gives_inputs(line))
    return tuple(mine for line, own in pairs if own and (mine := own_line(line, own)) != line)


def _own_step(schema: Schema, summary: Summary) -> float:
    steps = (*schema.steps, summary.step)
    return summary.step if max(steps) > _SAME_RATE * min(steps) else 0.0
