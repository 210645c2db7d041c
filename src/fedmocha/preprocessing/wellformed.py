"""Checks that a peer's Summary or Schema is whole, finite and within the limits."""

import re
from collections.abc import Sequence

import numpy as np

from fedmocha.core.arrays import Floats
from fedmocha.core.errors import InputError, PeerError
from fedmocha.core.horizons import MOST_STEPS
from fedmocha.core.limits import (
    MAX_CLASSES,
    MAX_FEATURES,
    MAX_LEVELS,
    MAX_MAGNITUDE,
    MAX_TEXT_LENGTH,
    MAX_VOCABULARY,
    TEXT_BUCKETS,
)
from fedmocha.core.words import key
from fedmocha.preprocessing.kinds.dates import ORDERS
from fedmocha.preprocessing.kinds.time import CYCLES
from fedmocha.preprocessing.quantiles import group_sizes
from fedmocha.preprocessing.sealing import SHORTEST, tag_of
from fedmocha.preprocessing.windows import channels_of, parse_window
from fedmocha.protocol.outline import (
    MOST_SKETCHED_ROWS,
    RANKS,
    UNBOUNDED,
    DeviceScaling,
    Schema,
    Summary,
    TimeColumn,
    Vocabulary,
)

_LARGEST = 2 * MAX_MAGNITUDE  # Leaves room for rounding to single precision.
_MOST_ROWS = 2**40
_ZONE = re.compile(r"[+-]\d\d:\d\d(:\d\d)?|[A-Za-z_]{1,40}/[A-Za-z_]{1,40}")
_TOO_MANY = f"more than {MAX_FEATURES:,} features"
_REASONS = {"counter", "clock", "identifiers", "nearly empty", "group"}


def check_summary(summary: Summary) -> None:
    _check_outline(summary)
    rows, empty, counts = summary.rows, summary.empty_cells, summary.class_counts
    _require(0 < rows <= _MOST_ROWS, "the number of rows")
    if empty:
        in_range = 0 <= min(empty) <= max(empty) <= rows
        _require(in_range and len(empty) == len(summary.means), "the counts of empty cells")
    _require(
        len(counts) == len(summary.classes)
        and len(summary.sealed_counts) == len(summary.sealed_labels)
        and _are_sealed(summary.sealed_labels, MAX_CLASSES),
        "the labels",
    )
    counts += summary.sealed_counts
    _require(not counts or (min(counts) >= 0 and sum(counts) == rows), "the counts of the classes")
    regression = summary.target_mean is not None
    _require(regression == (summary.target_spread is not None), "the target's statistics")
    _require(bool(counts) or (regression and summary.positive is None), "the target")
    _require(0 <= summary.target_size <= 2 * _LARGEST, "the target's statistics")
    _require(max(summary.test_rows, summary.unlabelled_rows) <= _MOST_ROWS, "the number of rows")
    if (points := summary.sketch).size:
        size = len(group_sizes(min(rows, MOST_SKETCHED_ROWS))) * len(summary.means)
        _require(points.size == size and not (abs(points) > _LARGEST).any(), "the sketch")
    for column in summary.text:
        _require(_are_sealed(column.sealed, MAX_LEVELS), "a text column")
    for wild in summary.wild:
        fits = len(wild.name) <= MAX_TEXT_LENGTH and wild.cells <= _MOST_ROWS
        _require(fits, "the counts of wild cells")
    for hint in summary.hints:
        _require(len(hint.name) <= MAX_TEXT_LENGTH and hint.kind in ("leak", "long"), "the hints")
    for place in summary.declared_ranges:
        _require(place < summary.ranges.size // 2, "the ranges")
    _require(0 <= summary.step <= _LARGEST, "the seconds between rows")


def _are_sealed(values: tuple[bytes, ...], most: int) -> bool:
    return not values or (
        len(set(map(tag_of, values))) == len(values) <= most
        and all(SHORTEST <= len(each) <= MAX_TEXT_LENGTH for each in values)
    )


def check_schema(schema: Schema) -> None:
    _check_outline(schema)
    classes, shares = schema.classes, schema.class_shares
    _require(len(classes) != 1 and (schema.positive is None or len(classes) == 2), "the classes")
    _require(
        len(shares) == len(classes) and all(1 / _MOST_ROWS**2 < share <= 1 for share in shares),
        "the shares of the classes",
    )
    _require(_are_names(schema.rare_labels, MAX_FEATURES), "the rare labels")
    _require(_are_names(schema.optional, MAX_FEATURES), "the columns' names")
    _require(
        schema.quantiles.size in (0, RANKS * len(schema.means))
        and _all_within(schema.quantiles, -_LARGEST, _LARGEST),
        "the quantiles",
    )
    _require(all(i < len(schema.means) for i in schema.unshared), "the unshared columns")
    steps = schema.steps
    _require(
        not steps or (len(steps) == 2 and 0 < steps[0] <= steps[1] <= _LARGEST),
        "the seconds between rows",
    )
    if schema.scaling is not None:
        _check_scaling(schema.scaling, schema)


def _check_scaling(scaling: DeviceScaling, schema: Schema) -> None:
    width, ranged = len(schema.means), schema.ranges.size // 2
    fleets_times = {(each.name, each.harmonics, each.spread > 0) for each in schema.times}
    _require(
        all(each.column < ranged and _is_range(each.low, each.high) for each in scaling.ranges)
        and all(map(_is_time_column, scaling.times))
        and all((x.name, x.harmonics, x.spread > 0) in fleets_times for x in scaling.times)
        and len(scaling.quantiles) in (0, RANKS * len({*scaling.columns} & {*schema.unshared}))
        and all(abs(each) <= _LARGEST for each in scaling.quantiles)
        and 0 <= scaling.step <= _LARGEST,
        "a device's scaling",
    )
    columns = scaling.columns
    _require(
        len(columns) == len(set(columns)) == len(scaling.means) == len(scaling.gains)
        and all(column < width for column in columns)
        and all(abs(mean) <= _LARGEST for mean in (*scaling.means, scaling.target_mean))
        and all(0 < gain < np.inf for gain in (*scaling.gains, scaling.target_gain)),
        "a device's scaling",
    )


def check_window(window: str) -> None:
    try:
        if window:
            parse_window(window)
    except InputError as error:
        raise PeerError("malformed outline of the data: the window") from error


def _is_time_column(line: TimeColumn) -> bool:
    most = [cycle[1] for cycle in CYCLES.values()]
    return (
        len(line.harmonics) == len(most)
        and all(0 <= count <= limit for count, limit in zip(line.harmonics, most, strict=True))
        and abs(line.centre) <= _LARGEST
        and (line.spread == 0 or 1 / _LARGEST <= line.spread <= _LARGEST)
        and line.order in ORDERS
        and len(line.format) <= MAX_TEXT_LENGTH
        and len(zones := line.zone.split()) <= 2
        and all(map(_ZONE.fullmatch, zones))
        and (not line.range or (len(line.range) == 2 and _is_range(*line.range)))
    )


def _is_range(low: float, high: float) -> bool:
    return -UNBOUNDED <= low <= high <= UNBOUNDED


def _has_sound_ranges(outline: Summary | Schema) -> bool:
    if not outline.ranges.size:
        return True
    columns = len(channels_of(outline.names)) if outline.window else len(outline.means)
    if outline.ranges.shape != (2 * (columns + 1),):
        return False
    ends = outline.ranges
    low, high = ends[: columns + 1], ends[columns + 1 :]
    return _all_within(ends, -UNBOUNDED, UNBOUNDED) and not np.count_nonzero(low > high)


def _all_within(values: Floats, low: float, high: float) -> bool:
    """False with a NaN. On a few values, argmin and argmax are far quicker than min and max."""
    return not values.size or (
        low <= values.item(values.argmin()) and values.item(values.argmax()) <= high
    )


def _is_vocabulary(words: Vocabulary) -> bool:
    return (
        len(words.buckets) == len(words.counts) <= 4 * MAX_VOCABULARY
        and bool((np.diff([-1, *words.buckets, 2 * TEXT_BUCKETS]) > 0).all())
        and max(words.counts, default=0) <= words.rows <= _MOST_ROWS
    )


def _require(holds: bool | np.bool_, what: str) -> None:
    if not holds:
        raise PeerError(f"malformed outline of the data: {what}")


def _are_names(words: Sequence[str], most: int) -> bool:
    return not words or (
        len(words) <= most
        and max(map(len, words)) <= MAX_TEXT_LENGTH
        and len(set(map(key, words))) == len(words)
    )


def _check_outline(outline: Summary | Schema) -> None:
    means, spreads, text = outline.means, outline.spreads, outline.text
    features = means.size
    for column in text:
        features += len(column.values)
    for words in outline.free_text:
        features += len(words.buckets)
    _require(features <= MAX_FEATURES, _TOO_MANY)
    _require(means.ndim == 1 and _all_within(means, -_LARGEST, _LARGEST), "the columns' means")
    _require(
        spreads.size == 0 or (spreads.shape == means.shape and _all_within(spreads, 0, _LARGEST)),
        "the columns' spreads",
    )
    names = [*outline.names, *[column.name for column in text]]
    _require(
        (len(outline.names) == len(means) or not names) and _are_names(names, MAX_FEATURES),
        "the columns' names",
    )
    for column in text:
        _require(_are_names(column.values, MAX_LEVELS), "a text column")
    _require(all(map(_is_time_column, outline.times)), "a time column")
    _require(all(map(_is_vocabulary, outline.free_text)), "a column of free text")
    for columns in (outline.times, outline.free_text):
        _require(_are_names([each.name for each in columns], MAX_LEVELS), "the columns' names")
    check_window(outline.window)
    if outlook := outline.outlook:
        texts = outlook.target, outlook.clock, outlook.format, *outlook.known
        sizes = 0 < outlook.steps <= MOST_STEPS and 1e-6 <= outlook.step <= 1e10
        spelling = outlook.order in ORDERS and max(map(len, texts)) <= MAX_TEXT_LENGTH
        _require(sizes and spelling and len(texts) <= MAX_LEVELS, "what is forecast")
    _require(_has_sound_ranges(outline), "the ranges")
    _require(_are_names(outline.classes, MAX_CLASSES), "the classes")
    if left_out := outline.left_out:
        named = _are_names([each.name for each in left_out], MAX_FEATURES)
        _require(named and {each.reason for each in left_out} <= _REASONS, "the columns left out")
    for code in outline.sentinels:
        fits = len(code.name) <= MAX_TEXT_LENGTH and abs(code.value) <= _LARGEST
        _require(fits, "the codes for empty cells")
    _require(len(outline.positive or "") <= MAX_TEXT_LENGTH, "the positive label")
    _require(
        abs(outline.target_mean or 0) <= _LARGEST and 0 <= (outline.target_spread or 0) <= _LARGEST,
        "the target's statistics",
    )
