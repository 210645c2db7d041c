"""Whether the fleet's rows have outgrown what it once agreed on."""

from collections.abc import Collection, Iterator

import numpy as np

from fedmocha.core.columns import among, positions, without
from fedmocha.core.words import key, listing, quote
from fedmocha.data.table import column_names
from fedmocha.preprocessing.schema import absent, numeric_sources, other_names
from fedmocha.protocol.outline import Schema, Summary

# A column is rescaled once its spread is off by this factor, or its mean by as many spreads.
_FAR = 3.0
_FILLED_SHARE = 0.2


def changes(schema: Schema, fresh: Schema, summaries: Collection[Summary]) -> Iterator[str]:
    """The reasons to retrain under `fresh`, the schema that these summaries give."""
    if bool(schema.classes) != bool(fresh.classes):
        yield f"the target has become {'classes' if fresh.classes else 'a quantity'}"
    elif new := without(fresh.classes, schema.classes):
        yield f"there are new classes, {listing(new)}"
    known = {key(column.name): column.values for column in schema.text}
    for column in fresh.text:
        if key(column.name) in known and (new := without(column.values, known[key(column.name)])):
            yield f"{quote(column.name)} has new values, {listing(new)}"
    before, after = ([*numeric_sources(each), *other_names(each)] for each in (schema, fresh))
    if new := without(after, before):
        lacking = [name for each in summaries for name in absent(fresh, each)]
        if new := [name for name in new if 2 * lacking.count(name) < len(summaries)]:
            yield f"most devices have new columns, {listing(new)}"
    if gone := without(before, [*after, *(each.name for each in fresh.left_out)]):
        yield f"no device has the columns {listing(gone)} any more"
    shared = without(among(_unshared(schema), fresh.names), _unshared(fresh))
    if shared and not fresh.sole:
        yield f"more than one device now has {listing(shared)}"
    if schema.never_negative and not fresh.never_negative and not fresh.classes:
        yield "the target has begun to be negative"
    if fresh.sparse:
        width = len(schema.spreads)
        filled = np.count_nonzero(fresh.spreads[:width][schema.spreads[: len(fresh.spreads)] == 0])
        if filled > _FILLED_SHARE * np.count_nonzero(schema.spreads):
            yield "many sparse columns that were empty are in use"
    elif moved := _moved(schema, fresh):
        yield f"the scaling no longer fits {listing(moved)}"


def _unshared(schema: Schema) -> list[str]:
    names = column_names(schema.names, len(schema.means))
    return [names[i] for i in schema.unshared]


def _moved(schema: Schema, fresh: Schema) -> list[str]:
    if len(schema.spreads) != len(schema.means) or len(fresh.spreads) != len(fresh.means):
        return []
    names = column_names(schema.names, len(schema.means))
    where = positions(names, column_names(fresh.names, len(fresh.means)))
    where = np.where(np.isin(where, fresh.unshared), -1, where)  # Their figures are stand-ins.
    shared = np.setdiff1d(np.flatnonzero(where >= 0), schema.unshared).astype(np.intp)
    (old_mean, old_spread), (mean, spread) = (
        (np.append(s.means[i], s.target_mean), np.append(s.spreads[i], s.target_spread))
        for s, i in ((schema, shared), (fresh, where[shared]))
    )
    least, most = np.minimum(old_spread, spread), np.maximum(old_spread, spread)
    far = (least > 0) & (np.maximum(most, abs(mean - old_mean)) > _FAR * least)
    return [names[shared[i]] if i < len(shared) else "the target" for i in np.flatnonzero(far)]
