"""From the devices' summaries to the one Schema that they all train under."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices, Singles
from fedmocha.core.columns import among, mismatch, positions, without
from fedmocha.core.errors import InputError
from fedmocha.core.horizons import span_text
from fedmocha.core.limits import MAX_FEATURES
from fedmocha.core.words import is_number, key, listing, quote
from fedmocha.data.table import column_names
from fedmocha.preprocessing.device_scaling import (
    Moments,
    gains_among,
    gains_beside,
    own_scale_of,
    pool,
    spiked,
    target_sizes,
    without_lone_slopes,
)
from fedmocha.preprocessing.fleet_guards import (
    may_need_own_guards,
    pool_guards,
    range_widths,
    with_own_guards,
)
from fedmocha.preprocessing.kinds.category import pool_categories
from fedmocha.preprocessing.kinds.number import unused_columns
from fedmocha.preprocessing.kinds.text import pool_free_text
from fedmocha.preprocessing.kinds.time import gives_inputs, pool_times
from fedmocha.preprocessing.kinds.vector import element_of
from fedmocha.preprocessing.labels import check_new_labels, label_totals, pool_labels
from fedmocha.preprocessing.quantiles import quantiles
from fedmocha.preprocessing.unshared import (
    own_quantiles,
    unshared_gains,
    with_stand_ins,
    withheld_from,
)
from fedmocha.preprocessing.windows import channels_of
from fedmocha.protocol.outline import (
    MOST_SKETCHED_ROWS,
    RANKS,
    DeviceScaling,
    LeftOut,
    Outlook,
    Schema,
    Summary,
)
from fedmocha.protocol.stack import positions_by_key

_BLOCK_CELLS = 2**21
_MOST_SKETCHES = 500
_MOST_REFERENCES = 12


class Agreement(NamedTuple):
    schema: Schema
    scaling: dict[str, DeviceScaling]
    """Of the devices that need their own."""
    partly_read: list[str]
    """Text columns with values that only one device holds."""


def outputs(schema: Schema) -> int:
    """How many scores a row gets: one for a quantity or two classes, otherwise one a class."""
    return len(schema.classes) if len(schema.classes) > 2 else 1


def check_match(reference: Summary | Schema, summary: Summary, target: str) -> None:
    """Refuse a device whose columns or labels do not fit another's, or the fleet's."""
    _check_columns(reference, summary)
    ours, theirs = summary.positive, reference.positive
    if (ours and key(ours)) != (theirs and key(theirs)):
        raise InputError(f"it has {_flag(ours)}, and the fleet has {_flag(theirs)}")
    if ours is not None:
        return
    if target == "numbers" or (isinstance(reference, Schema) and not reference.classes):
        if summary.target_mean is None:
            raise InputError("its target is classes, and the fleet's is a quantity")
    elif not summary.classes and (target == "classes" or isinstance(reference, Schema)):
        raise InputError("its target is a quantity, and the fleet's is classes")
    elif isinstance(reference, Schema):
        check_new_labels(reference, summary.classes)
    elif _in_words(reference.classes) != _in_words(summary.classes):
        raise InputError(
            f"its labels are {listing(summary.classes) or 'numbers'}, "
            f"and the fleet's are {listing(reference.classes) or 'numbers'}"
        )


def mismatches(summaries: Mapping[str, Summary], target: str) -> dict[str, str]:
    """Why each device that does not fit the majority does not. In a tie, the earliest count."""
    kinds: dict[object, list[str]] = defaultdict(list)
    for name, each in summaries.items():
        labels = bool(each.classes), _in_words(each.classes), each.target_mean is None
        columns = (
            each.names,
            len(each.means),
            each.sparse,
            other_names(each),
            each.window,
            each.outlook,
        )
        kinds[labels, each.positive, columns, tuple(_blank(each))].append(name)

    def faults(reference: list[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for names in kinds.values():
            try:
                check_match(summaries[reference[0]], summaries[names[0]], target)
            except InputError as error:
                found |= dict.fromkeys(names, str(error))
        return found

    commonest = sorted(kinds.values(), key=len, reverse=True)[:_MOST_REFERENCES]
    return min(map(faults, commonest), key=len, default={})


def refresh(
    schema: Schema, summaries: Mapping[str, Summary], *, rescale: bool, own_scale: bool
) -> Agreement:
    """The same columns and classes, with the statistics of summaries that match them."""
    totals = label_totals(summaries.values())
    counts = [max(totals[key(label)], 1) for label in schema.classes]
    if schema.positive is None:
        schema = replace(schema, class_shares=tuple(count / sum(counts) for count in counts))
    schema, scaling = _pool_numbers(schema, dict(sorted(summaries.items())), rescale, own_scale)
    return Agreement(schema, scaling, [])


def agree(
    summaries: Mapping[str, Summary], target: str, *, rescale: bool = True, own_scale: bool = False
) -> Agreement:
    """Pool summaries that passed `check_match`. The order of joining makes no difference."""
    summaries = {name: summaries[name] for name in sorted(summaries)}
    everyone = list(summaries.values())
    categories, partly_read = pool_categories(summaries)
    times, free_text = pool_times(summaries), pool_free_text(summaries)
    words = [each.name for each in categories] + [each.name for each in free_text]
    for summary in everyone:
        if words and (both := without(among(summary.names, words), _blank(summary))):
            raise InputError(
                f"{listing(both)} has text on some devices and numbers on others: give it one "
                "`kind` in `columns=`"
            )
    if both := among([each.name for each in times], words):
        raise InputError(f"{listing(both)} has dates on some devices and other text on others")
    left_out = _vote(everyone) | {c.name: "identifiers" for c in categories if not c.values}
    left_out |= {each.name: "identifiers" for each in free_text if not each.buckets}
    left_out |= {each.name: "clock" for each in times}
    window = everyone[0].window
    times = [each for each in times if window or gives_inputs(each)]
    free_text = [each for each in free_text if each.buckets]
    used = [each.name for each in times] + [each.name for each in free_text]
    left_out = {name: left_out[name] for name in without(list(left_out), used)}
    width = max(len(each.means) for each in everyone)
    names = _union(each.names for each in everyone)
    numeric = column_names(names, width)
    if not without([*numeric, *words], left_out) and not times:
        # With nothing else to go by, what counts is the regressor.
        counting = [n for n in among(list(left_out), numeric) if left_out[n] != "identifiers"]
        left_out = {name: reason for name, reason in left_out.items() if name not in counting}
    text = tuple(column for column in categories if not among([column.name], [*left_out, *used]))
    if names:
        # A column that is empty on one device reads as numeric there, whatever it is elsewhere.
        names = tuple(without(names, [*words, *used, *left_out]))
        width = len(names)
    features = width + sum(len(column.values) for column in text)
    features += sum(len(each.buckets) for each in free_text)
    features += sum(2 * sum(each.harmonics) + (each.spread > 0) for each in times)
    if not features and left_out:
        raise InputError(
            f"there is nothing to learn from: {listing(list(left_out))} can only be identifiers, "
            "clocks, free text or values that seldom recur. An agent learns from free text "
            'once its `columns=` says `kind = "text"`'
        )
    if not 0 < features <= MAX_FEATURES:
        raise InputError(f"the fleet has {features:,} features, and needs 1 to {MAX_FEATURES:,}")
    classes, rare_labels = pool_labels(summaries, target)
    if not classes and any(each.target_mean is None for each in everyone):
        raise InputError("the target is words on some devices and a quantity on others")
    schema = Schema(
        names=names,
        means=np.zeros(width, np.float32),
        spreads=np.empty(0, np.float32),
        text=text,
        classes=tuple(classes),
        class_shares=tuple(count / sum(classes.values()) for count in classes.values()),
        positive=everyone[0].positive,
        target_mean=0.0,
        target_spread=1.0,
        left_out=tuple(LeftOut(*each) for each in left_out.items()),
        sentinels=tuple(dict.fromkeys(code for each in everyone for code in each.sentinels)),
        rare_labels=rare_labels,
        times=tuple(times),
        free_text=tuple(free_text),
        window=window,
        outlook=_usual_outlook(everyone),
        sparse=any(each.sparse for each in everyone),
    )
    layouts = {(each.names, *other_names(each)): each for each in everyone}
    schema = replace(schema, optional=_union(absent(schema, each) for each in layouts.values()))
    schema, scaling = _pool_numbers(schema, summaries, rescale, own_scale)
    return Agreement(schema, scaling, without(partly_read, left_out))


def scaling_for(schema: Schema, summary: Summary, *, rescale: bool = True) -> DeviceScaling | None:
    """For a device that comes once the schema is fixed."""
    own, gains = _moments(schema, [summary])[0], np.full(len(schema.means) + 1, np.nan)
    if rescale and len(schema.spreads) == len(schema.means):
        centre = np.append(schema.means, schema.target_mean)
        spread = np.append(schema.spreads, schema.target_spread)
        found = gains_beside(Moments(*own[:, None].astype(float)), centre, spread, 0 * spread)
        gains = (without_lone_slopes(found, schema.names) if schema.window else found)[0]
    odd = {i: float(gains[i]) for i in np.flatnonzero(~np.isnan(gains)).tolist()}
    odd |= unshared_gains(schema, own, rescale=rescale)
    return _scaling(schema, summary, odd, withheld_from(schema, summary, own[0]))


def numeric_sources(outline: Summary | Schema) -> list[str]:
    """The numeric columns before any windows are cut."""
    names = column_names(outline.names, len(outline.means))
    return channels_of(names) if outline.window else list(names)


def lacking(schema: Schema, present: Sequence[str]) -> list[str]:
    """The fleet's columns, as a file has them, that are not among the `present` inputs."""
    numbers = without(schema.names, present)
    numbers = channels_of(numbers) if schema.window else numbers
    whole = (element[0] if (element := element_of(name)) else name for name in numbers)
    idle = [each.name for each in schema.times if not gives_inputs(each)]
    return [*dict.fromkeys(whole), *without(other_names(schema), [*present, *idle])]


def absent(schema: Schema, summary: Summary) -> tuple[str, ...]:
    """The fleet's columns that a device does not have, and which are empty there."""
    if summary.names == schema.names and other_names(summary) == other_names(schema):
        return ()
    present = column_names(summary.names, len(summary.means)) + other_names(summary)
    return tuple(lacking(schema, present))


def _union(lists: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    distinct = list(dict.fromkeys(lists))
    if len(distinct) == 1:
        return distinct[0]
    first: dict[str, str] = {}
    for name in (name for names in distinct for name in names):
        first.setdefault(key(name), name)
    return tuple(first.values())


def filled_cells(schema: Schema, summary: Summary) -> int:
    """How many of a device's cells the fleet's means stand in for."""
    if not summary.empty_cells:
        return 0
    unused = [*(each.name for each in schema.left_out), *other_names(schema)]
    names = column_names(summary.names, len(summary.means))
    used = set(without(names, unused))
    return sum(n for name, n in zip(names, summary.empty_cells, strict=True) if name in used)


def _flag(positive: str | None) -> str:
    return "no `positive=`" if positive is None else f"`positive={quote(positive)}`"


@lru_cache(maxsize=64)
def _in_words(labels: tuple[str, ...]) -> bool:
    return not all(is_number(key(each)) for each in labels)


def _blank(outline: Summary | Schema) -> list[str]:
    """Columns with no value at all, which may be numbers or text."""
    if isinstance(outline, Schema) or not outline.empty_cells:
        return []
    counts = zip(outline.names, outline.empty_cells, strict=False)
    return [name for name, count in counts if count == outline.rows]


def _usual_outlook(summaries: Sequence[Summary]) -> Outlook | None:
    """Labels that a program adds have no name of their own, so a file's is preferred."""
    votes = Counter(each.outlook for each in summaries if each.outlook)
    unnamed = "y", "label"
    return max(votes, key=lambda each: (each.target not in unnamed, votes[each]), default=None)


def _check_columns(reference: Summary | Schema, summary: Summary) -> None:
    if reference.window != summary.window:
        raise InputError("its rows are not cut into the fleet's windows")
    fleets_step, step = (each.outlook.step if each.outlook else 0 for each in (reference, summary))
    if fleets_step and not step:
        raise InputError("it cannot forecast: upgrade it")
    if step != fleets_step:
        raise InputError(
            f"its rows are {span_text(step)} apart, and the fleet's {span_text(fleets_step)}"
        )
    if not (other_names(reference) or other_names(summary)) and reference.names == summary.names:
        if len(reference.means) == len(summary.means):
            return
        # A sparse file is only as wide as the last column that it happens to use.
        if summary.sparse and (isinstance(reference, Schema) or reference.sparse):
            return
    numbers, words = column_names(summary.names, len(summary.means)), _text_names(summary)
    fleet_numbers = column_names(reference.names, len(reference.means))
    fleet_words = _text_names(reference)
    unused = [each.name for each in reference.left_out] if isinstance(reference, Schema) else []
    own, fleets = numbers + other_names(summary), fleet_numbers + other_names(reference)
    missing, extra = without(fleets, own), without(own, [*fleets, *unused])
    # Sites differ by a column or two, but a vector has one length, and a place is no name.
    named = all(each.names or not len(each.means) for each in (reference, summary))
    uneven = _vectors(own) & _vectors(fleets) & _vectors(missing + extra)
    if named and not uneven and 2 * len(among(own, fleets)) >= min(len(own), len(fleets)):
        missing = extra = []
    # True and False are now read as numbers, and a fleet may have agreed on them as words.
    text = reference.text if isinstance(reference, Schema) else ()
    flags = [each.name for each in text if {*map(key, each.values)} <= {"0", "1"}]
    if fault := mismatch(
        missing=missing,
        extra=extra,
        words=without(among(words, fleet_numbers), _blank(reference)),
        numbers=without(among(numbers, fleet_words), [*_blank(summary), *flags]),
    ):
        raise InputError(fault)


def _vectors(names: Sequence[str]) -> set[str]:
    return {element[0] for element in map(element_of, names) if element}


def _text_names(outline: Summary | Schema) -> tuple[str, ...]:
    return (*(each.name for each in outline.text), *(each.name for each in outline.free_text))


def other_names(outline: Summary | Schema) -> tuple[str, ...]:
    """Of the columns that are not plain numbers."""
    columns = outline.text + outline.free_text + outline.times
    return tuple(column.name for column in columns) if columns else ()


def _vote(everyone: Sequence[Summary]) -> dict[str, str]:
    """The columns that the devices with half of the rows would leave out, and why."""
    votes: dict[str, Counter[LeftOut]] = defaultdict(Counter)
    for summary in everyone:
        for each in summary.left_out:
            if each.reason != "nearly empty":
                votes[key(each.name)][each] += summary.rows
    rows = sum(each.rows for each in everyone)
    carried = (tally.most_common(1)[0][0] for tally in votes.values() if 2 * tally.total() >= rows)
    return {each.name: each.reason for each in carried}


def _moments(schema: Schema, everyone: Sequence[Summary]) -> Singles:
    """Devices × (counts, means, spreads) × the fleet's numeric columns and then the target."""
    width = len(schema.means)
    moments = np.empty((len(everyone), 3, width + 1), np.float32)
    layouts = ((x.names, len(x.means), len(x.spreads), x.sparse) for x in everyone)
    for (names, own_width, spreads, sparse), places in positions_by_key(layouts).items():
        alike = [everyone[place] for place in places]
        # The last column stands in for absent ones.
        own = np.zeros((len(alike), 3, own_width + 2), np.float32)
        own[:, 0] = [[each.rows] for each in alike]
        own[:, 1, :own_width] = [each.means for each in alike]
        own[:, 2, :spreads] = [each.spreads for each in alike]
        for counts, each in zip(own[:, 0, :own_width], alike, strict=True):
            if each.empty_cells:
                counts -= each.empty_cells
        own[..., -2] = 0 if schema.classes else [(x.rows, *_target_moments(x)) for x in alike]
        if (names, own_width) == (schema.names, width) or (width and not schema.names):
            columns: Indices = np.where(np.arange(width) < own_width, np.arange(width), -1)
        else:
            own[:, 0, -1] *= sparse  # What a sparse file leaves out is 0, and not empty.
            columns = positions(schema.names, column_names(names, own_width))
        moments[places] = own[..., np.append(columns, -2)]
    moments[:, 0, unused_columns(schema)] = 0
    return moments


def _target_moments(summary: Summary) -> tuple[float, float]:
    return summary.target_mean or 0.0, summary.target_spread or 0.0


def _pool_numbers(
    schema: Schema, summaries: Mapping[str, Summary], rescale: bool, own_scale: bool
) -> tuple[Schema, dict[str, DeviceScaling]]:
    everyone = list(summaries.values())
    with_spreads = all(len(each.spreads) == len(each.means) for each in everyone)
    own = _moments(schema, everyone)
    # The pooled mean and spread, and the least and the greatest of the devices' means.
    pooled: Array = np.empty((4, len(schema.means) + 1))
    holders = np.empty(len(schema.means) + 1, np.intp)
    odd: dict[int, dict[int, float]] = defaultdict(dict)
    # A window's features are judged together.
    step = pooled.shape[1] if schema.window else max(_BLOCK_CELLS // len(own), 1)
    for start in range(0, pooled.shape[1], step):
        span = slice(start, start + step)
        moments = Moments(*own[..., span].swapaxes(0, 1).astype(np.float64))
        if span.stop >= pooled.shape[1] and not schema.classes:
            targets = np.array([_target_moments(each) for each in everyone])
            moments.means[:, -1], moments.spreads[:, -1] = targets.T  # In double precision.
        gains = np.full(moments.means.shape, np.nan)
        if rescale and with_spreads:
            gains = gains_among(moments)
            if schema.window:
                gains = without_lone_slopes(gains, schema.names)
            elif not np.isnan(gains).all():
                widths = np.array([range_widths(schema, each)[span] for each in everyone])
                gains[spiked(moments, widths)] = np.nan
        mean, spread = pool(moments, np.isnan(gains))
        levels = np.where(np.isnan(gains) & (moments.counts > 0), moments.means, mean)
        pooled[:, span] = mean, spread, levels.min(axis=0), levels.max(axis=0)
        holders[span] = np.count_nonzero(moments.counts, axis=0)
        for device, column in np.argwhere(~np.isnan(gains)).tolist():
            odd[device][start + column] = float(gains[device, column])
    means, spreads = pooled[:2, :-1].astype(np.float32)
    schema = replace(schema, means=means, spreads=spreads if with_spreads else schema.spreads)
    if not schema.classes:
        target_mean, target_spread = pooled[:2, -1].tolist()
        schema = replace(schema, target_mean=target_mean, target_spread=target_spread)
    if own_scale and not schema.classes:
        usual = [each for i, each in enumerate(everyone) if len(means) not in odd.get(i, ())]
        rows, sizes = np.array([(each.rows, each.target_spread) for each in usual]).T
        schema = replace(schema, target_sizes=target_sizes(rows, sizes))
    if any(each.sketch.size for each in everyone) and len(means):
        schema = replace(schema, quantiles=_pool_sketches(schema, everyone, odd))
    # A private device's figures are those that its user declared, and it sends no ranges.
    if all(each.ranges.size for each in everyone):
        schema = pool_guards(
            replace(schema, unshared=(), sole=len(own) == 1), everyone, odd, pooled
        )
        schema = schema if schema.sole else with_stand_ins(schema, holders[:-1] == 1)
    scaling = {}
    for i, (name, summary) in enumerate(summaries.items()):
        own_gains = odd.get(i, {}) | unshared_gains(schema, own[i], rescale=rescale)
        special = own_gains or schema.target_sizes or summary.sentinels
        if special or may_need_own_guards(schema, summary):
            scaling[name] = _scaling(schema, summary, own_gains)
    return schema, {name: each for name, each in scaling.items() if each}


def _pool_sketches(
    schema: Schema, everyone: Sequence[Summary], odd: Mapping[int, Mapping[int, float]]
) -> Singles:
    sketches, rows, fleets = [], [], column_names(schema.names, len(schema.means))
    # So many devices settle the quantiles, however many more there are.
    for i in range(0, len(everyone), len(everyone) // _MOST_SKETCHES + 1):
        if (each := everyone[i]).sketch.size:
            points = each.sketch.reshape(len(each.means), -1)
            where = positions(fleets, column_names(each.names, len(each.means)))
            unknown = (where < 0) | np.isin(np.arange(len(where)), list(odd.get(i, ())))
            sketches.append(np.where(unknown[:, None], np.nan, points[where]))
            rows.append(min(each.rows, MOST_SKETCHED_ROWS))
    return quantiles(sketches, rows, RANKS).astype(np.float32).ravel() if rows else schema.quantiles


def _scaling(
    schema: Schema, summary: Summary, gains: Mapping[int, float], withheld: tuple[str, ...] = ()
) -> DeviceScaling | None:
    """`gains` are by column, and the one past the last is the target's."""
    sentinels = tuple(each for each in summary.sentinels if each not in schema.sentinels)
    if not (gains or sentinels or withheld or schema.target_sizes):
        return with_own_guards(schema, summary, None)
    means, width = _moments(schema, [summary])[0, 1], len(schema.means)
    columns = tuple(column for column in gains if column < width)
    centre, gain = schema.target_mean, gains.get(width, 1.0)
    if width in gains:
        centre = _target_moments(summary)[0]
    elif schema.target_sizes:
        centre, gain = own_scale_of(schema, summary.rows, *_target_moments(summary))
    scaling = DeviceScaling(
        columns=columns,
        means=tuple(float(means[column]) for column in columns),
        gains=tuple(gains[column] for column in columns),
        target_mean=centre,
        target_gain=gain,
        sentinels=sentinels,
        target_far=width in gains,
        quantiles=own_quantiles(schema, summary, columns),
        withheld=withheld,
    )
    return with_own_guards(schema, summary, scaling)
