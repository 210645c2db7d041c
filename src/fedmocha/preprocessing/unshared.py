"""Numeric columns that one device alone has, whose pooled figures would be that device's own.

The Schema, which every device gets, holds stand-ins for them: a mean of 0 and the other columns'
usual spread. The device's scaling brings its cells to those, as it does a column in other units.
"""

from dataclasses import replace
from statistics import NormalDist

import numpy as np

from fedmocha.core.arrays import Floats, Mask
from fedmocha.core.columns import among, positions, without
from fedmocha.data.table import column_names
from fedmocha.preprocessing.guards import guarded_columns
from fedmocha.preprocessing.kinds.time import gives_inputs, stand_in_line
from fedmocha.preprocessing.quantiles import quantiles
from fedmocha.protocol.outline import MOST_SKETCHED_ROWS, RANKS, Schema, Summary

_BELL = np.array([NormalDist().inv_cdf((i + 0.5) / RANKS) for i in range(RANKS)])
_ROUNDING = 1e-6


def with_stand_ins(schema: Schema, unshared: Mask) -> Schema:
    if not unshared.any():
        return schema
    # Only the stand-in mean is in range, so that a device without figures reads any cell as empty.
    ranges = schema.ranges.reshape(2, -1).copy()
    ranges[:, np.append(unshared, False)[guarded_columns(schema)]] = 0
    spreads, ranks, usual = schema.spreads.copy(), schema.quantiles.reshape(-1, RANKS).copy(), 1.0
    if len(spreads):
        shared = spreads[~unshared & (spreads > 0)]
        spreads[unshared] = usual = float(np.median(shared)) if len(shared) else 1.0
    if ranks.size:
        ranks[unshared] = usual * _BELL
    names = np.array(column_names(schema.names, len(schema.means)))[unshared].tolist()
    names += [name.removesuffix(":mean") for name in names if schema.window]
    return replace(
        schema,
        means=np.where(unshared, np.float32(0), schema.means),
        spreads=spreads,
        ranges=ranges.ravel(),
        quantiles=ranks.ravel(),
        sentinels=tuple(each for each in schema.sentinels if not among([each.name], names)),
        unshared=tuple(np.flatnonzero(unshared).tolist()),
    )


def withheld_from(schema: Schema, summary: Summary, counts: Floats) -> tuple[str, ...]:
    """The columns of a sole device that a later one lacks. `counts` are the later one's cells."""
    if not schema.sole:
        return ()
    names = column_names(schema.names, len(schema.means))
    numbers = [name for name, count in zip(names, counts[:-1], strict=True) if not count]
    times = [each.name for each in schema.times if gives_inputs(each)]
    return (*numbers, *without(times, [each.name for each in summary.times]))


def without_withheld(schema: Schema) -> Schema:
    """A device's copy of the schema, with stand-ins for what its `scaling` says that it is not to
    know. The coordinator's model of that device is made from the same, so the two agree."""
    if not (schema.sole and schema.scaling and (withheld := schema.scaling.withheld)):
        return schema
    hidden = np.isin(column_names(schema.names, len(schema.means)), withheld)
    times = tuple(stand_in_line(each) if each.name in withheld else each for each in schema.times)
    return replace(with_stand_ins(schema, hidden), times=times, sole=False)


def unshared_gains(schema: Schema, moments: Floats, *, rescale: bool) -> dict[int, float]:
    """For those of the columns that a device has, given its counts, means and spreads."""
    gains = {}
    for i in schema.unshared:
        count, mean, spread = moments[:, i].tolist()
        if count:
            scaled = rescale and len(schema.spreads) and spread > _ROUNDING * abs(mean)
            gains[i] = float(schema.spreads[i]) / spread if scaled else 1.0
    return gains


def own_quantiles(schema: Schema, summary: Summary, columns: tuple[int, ...]) -> tuple[float, ...]:
    """Of the unshared ones among a device's `columns`. Nothing, unless it has sketched them all."""
    wanted = [i for i in columns if i in schema.unshared]
    if not (wanted and schema.quantiles.size and summary.sketch.size):
        return ()
    names = column_names(schema.names, len(schema.means))
    where = positions(names, column_names(summary.names, len(summary.means)))[wanted]
    points = summary.sketch.reshape(len(summary.means), -1)[where]
    if np.isnan(points).any():
        return ()
    own = quantiles([points], [min(summary.rows, MOST_SKETCHED_ROWS)], RANKS)
    return tuple(own.ravel().tolist())
