"""From the devices' summaries to the one Schema that they all train under."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from fedmocha.core.arrays import Singles
from fedmocha.core.columns import among, mismatch, positions, without
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_CLASSES, MAX_FEATURES, MAX_LEVELS
from fedmocha.core.messages import Levels, Schema, Summary
from fedmocha.core.summary import LEAST_IDENTIFIERS, MAX_NUMBERED_CLASSES, private_column, rest_of
from fedmocha.core.table import column_names
from fedmocha.core.wellformed import check_schema, check_summary
from fedmocha.core.words import in_order, is_number, key, listing, quote

__all__ = ["agree", "check_match", "check_schema", "check_summary", "outputs"]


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
        if unknown := without(summary.classes, reference.classes):
            raise InputError(
                f"it has the labels {listing(unknown)}, and the fleet's classes were fixed as "
                f"{listing(reference.classes)} when training started"
            )
    elif reference.classes != summary.classes and _in_words(reference) != _in_words(summary):
        raise InputError(
            f"its labels are {listing(summary.classes) or 'numbers'}, "
            f"and the fleet's are {listing(reference.classes) or 'numbers'}"
        )


def agree(summaries: Mapping[str, Summary], target: str) -> Schema:
    """Pool summaries that passed `check_match`. The order of joining makes no difference."""
    everyone = [summaries[name] for name in sorted(summaries)]
    text = _pool_text(everyone)
    width = max(len(each.means) for each in everyone)
    names = next((each.names for each in everyone if each.names), ())
    if names:
        # A column that is empty on one device reads as numeric there, whatever it is elsewhere.
        names = tuple(without(names, [column.name for column in text]))
        width = len(names)
    features = width + sum(len(column.values) for column in text)
    if not 0 < features <= MAX_FEATURES:
        raise InputError(f"the fleet has {features:,} features, and needs 1 to {MAX_FEATURES:,}")
    means, spreads = _pool_numbers(everyone, names, width)
    positive = everyone[0].positive
    classes = _pool_classes(everyone, target)
    rows = np.array([each.rows for each in everyone], np.float64)
    mean, spread = (0.0, 1.0) if classes else _pool_target(everyone, rows / rows.sum())
    shares = tuple(count / sum(classes.values()) for count in classes.values())
    return Schema(names, means, spreads, text, tuple(classes), shares, positive, mean, spread)


def _flag(positive: str | None) -> str:
    return "no --positive" if positive is None else f"--positive {quote(positive)}"


def _in_words(summary: Summary) -> bool:
    return not all(map(is_number, summary.classes))


def _blank(outline: Summary | Schema) -> list[str]:
    """Columns with no value at all, which may be numbers or text."""
    if isinstance(outline, Schema):
        return []
    counts = zip(outline.names, outline.empty_cells, strict=False)
    return [name for name, count in counts if count == outline.rows]


def _check_columns(reference: Summary | Schema, summary: Summary) -> None:
    if not (reference.text or summary.text) and reference.names == summary.names:
        if len(reference.means) == len(summary.means):
            return
        # A sparse file is only as wide as the last column that it happens to use.
        if summary.sparse and (isinstance(reference, Schema) or reference.sparse):
            return
    numbers, words = column_names(summary.names, len(summary.means)), _text_names(summary)
    fleet_numbers = column_names(reference.names, len(reference.means))
    fleet_words = _text_names(reference)
    if fault := mismatch(
        missing=without(fleet_numbers + fleet_words, numbers + words),
        extra=without(numbers + words, fleet_numbers + fleet_words),
        words=without(among(words, fleet_numbers), _blank(reference)),
        numbers=without(among(numbers, fleet_words), _blank(summary)),
    ):
        raise InputError(fault)


def _text_names(outline: Summary | Schema) -> tuple[str, ...]:
    return tuple(column.name for column in outline.text)


def _pool_text(everyone: Sequence[Summary]) -> tuple[Levels, ...]:
    names: dict[str, str] = {}
    values: dict[str, list[str]] = {}
    for summary in everyone:
        for column in summary.text:
            name = names.setdefault(key(column.name), column.name)
            values.setdefault(name, []).extend(column.values)
    text = tuple(Levels(name, in_order(levels)) for name, levels in values.items())
    for summary in everyone if text else ():
        if both := without(among(summary.names, list(values)), _blank(summary)):
            raise InputError(f"{listing(both)} has text on some devices and numbers on others")
    for column in text:
        # Devices too small to tell keep their lone values, but together they can tell.
        if not column.values and sum(each.rows for each in everyone) >= LEAST_IDENTIFIERS:
            raise InputError(private_column(column.name))
        if len(column.values) > MAX_LEVELS:
            raise InputError(
                f"the column {quote(column.name)} has {len(column.values):,} distinct values, "
                f"and the limit is {MAX_LEVELS:,}: leave it out with --ignore"
            )
    return text


def _pool_numbers(
    everyone: Sequence[Summary], names: tuple[str, ...], width: int
) -> tuple[Singles, Singles]:
    with_spreads = all(len(each.spreads) == len(each.means) for each in everyone)
    seen, means, squares = np.zeros(width), np.zeros(width), np.zeros(width)
    for each in everyone:
        own = np.zeros((3, len(each.means) + 1))  # The last column stands in for absent ones.
        own[0] = each.rows
        own[1, :-1] = each.means
        if each.empty_cells:
            own[0, :-1] -= each.empty_cells
        if with_spreads:
            own[2, :-1] = each.spreads
        if each.names != names:
            own = own[:, positions(names, column_names(each.names, len(each.means)))]
        elif len(each.means) < width:
            own = own[:, np.minimum(np.arange(width), len(each.means))]
        count, mean, spread = own[:, :width]
        # Chan's update, which loses nothing where the mean dwarfs the spread.
        step = mean - means
        share = count / np.maximum(seen + count, 1)
        squares += count * spread**2 + seen * share * step**2
        means += share * step
        seen += count
    spreads = np.sqrt(squares / np.maximum(seen, 1)) if with_spreads else np.empty(0)
    return means.astype(np.float32), spreads.astype(np.float32)


def _pool_classes(everyone: Sequence[Summary], target: str) -> dict[str, int]:
    """Each class's rows, in order; nothing for a regression. Only pooled counts decide."""
    positive = everyone[0].positive
    if positive is None and (target == "numbers" or not all(each.classes for each in everyone)):
        return {}
    counts: Counter[str] = Counter()
    for each in everyone:
        for label, count in zip(each.classes, each.class_counts, strict=True):
            counts[key(label)] += count
    labels = in_order(label for each in everyone for label in each.classes)
    rows = counts.total()
    if positive is not None:
        hits = counts[key(positive)]
        if hits == 0:
            known = without(labels, [rest_of(positive)])
            hint = f": the labels are {listing(known, 20)}" if known else ""
            raise InputError(f"no training row has the label {quote(positive)} of --positive{hint}")
        (spelling,) = among(labels, [positive])
        classes = {rest_of(spelling): rows - hits, spelling: hits} if hits < rows else {}
    else:
        numeric = target == "auto" and all(each.target_mean is not None for each in everyone)
        if numeric and len(labels) > max(2, min(MAX_NUMBERED_CLASSES, rows // 2)):
            return {}
        classes = {label: counts[key(label)] for label in labels}
    if len(classes) < 2:
        raise InputError(
            f"every training row has the label {quote(labels[0])}, so there is nothing to learn"
        )
    if len(classes) > MAX_CLASSES:
        raise InputError(f"there are {len(classes):,} classes, and the limit is {MAX_CLASSES:,}")
    return classes


def _pool_target(everyone: Sequence[Summary], shares: np.ndarray) -> tuple[float, float]:
    if any(each.target_mean is None for each in everyone):
        raise InputError("the target is words on some devices and a quantity on others")
    means, spreads = np.array([(each.target_mean, each.target_spread) for each in everyone]).T
    mean = float(shares @ means)
    return mean, float(np.sqrt(shares @ (spreads**2 + (means - mean) ** 2)))
