"""What a device tells the fleet about its rows, once, and what it keeps to itself."""

import hashlib
import math
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fedmocha.core.arrays import Array, Indices, Singles
from fedmocha.core.limits import MAX_CLASSES, MAX_LEVELS, MAX_NUMBERED_CLASSES
from fedmocha.core.words import is_number, key, listing, quote, spell, tidy
from fedmocha.data.table import Declaration, Table, Text
from fedmocha.preprocessing.cleaning import level_counts, looks_private
from fedmocha.preprocessing.cover import NO_COVER, Cover
from fedmocha.preprocessing.quantiles import sketch
from fedmocha.preprocessing.rare_labels import with_rare_labels_sealed
from fedmocha.preprocessing.sealing import seal
from fedmocha.protocol.outline import MOST_SKETCHED_ROWS, Category, Schema, Summary, Welcome

_NO_SPREADS = np.empty(0, np.float32)
_FEWEST_SHORTENED = 64
_DIGITS_OF_MEANS = 6
_NO_WEIGHT = 1e-9

Outline = TypeVar("Outline", Summary, Schema)


def summarize(
    table: Table, which: Indices | None, welcome: Welcome, name: str | None, cover: Cover = NO_COVER
) -> Summary:
    """Outline the rows `which`, or all of them. Text is sealed under the device's `name`; without
    one it is in clear, which is for rows that have nobody to be kept from."""
    rows = len(table if which is None else which)
    if rows == 0:
        raise table.error("there are no rows to train on")
    moments = _sparse_moments if table.sparse else _dense_moments
    means, squares, empty = moments(table, which, rows)
    filled = rows if empty is None else np.maximum(rows - empty, 1)
    variances = squares / filled
    if (weights := cover.weights(rows)) is not None:
        means, variances = _weighted_moments(table, which, weights, cover.fewest_rows)
    values = table.target if which is None else table.target[which]
    positive, target = welcome.positive, target_kind(table, welcome.target)
    if positive is not None:
        positive = key(positive) if is_number(positive) else tidy(positive)
        classes = _against_the_rest(values, positive, cover.fewest_rows)
    else:
        classes = _classes(table, values, target)
    declared = table.declared_target
    summary = Summary(
        rows=rows,
        names=table.names or (),
        sparse=table.sparse,
        means=means.astype(np.float32),
        spreads=np.sqrt(variances).astype(np.float32) if welcome.wants_spreads else _NO_SPREADS,
        empty_cells=() if empty is None else tuple(empty.tolist()),
        text=tuple(_category(table, each, which, name, welcome.salt) for each in table.text),
        classes=tuple(classes),
        class_counts=tuple(classes.values()),
        positive=positive,
        target_mean=None,
        target_spread=None,
        classes_declared=declared.kind == "category" or bool(declared.values),
        test_rows=len(table) - rows,
        window=table.window,
        sketch=_sketch(table, which, means, filled < rows / 2, cover)
        if welcome.wants_sketch
        else _NO_SPREADS,
    )
    summary = shortened(summary, welcome.digits)
    if name is not None and positive is None and not summary.classes_declared:
        summary = with_rare_labels_sealed(
            summary, name, welcome.salt, cover.fewest_rows, may_be_quantity=target == "auto"
        )
    if positive is not None or target == "classes" or isinstance(values, Text):
        return summary
    scale = 1.0 if weights is None else weights
    mean = float((scale * values).sum(dtype=np.float64)) / rows
    deviations = values - mean
    spread = (float(scale * deviations @ deviations) / rows) ** 0.5
    size = 2.0 ** math.frexp((float(table.target @ table.target) / len(table)) ** 0.5)[1]
    return replace(summary, target_mean=mean, target_spread=spread, target_size=size)


def shortened(outline: Outline, digits: int) -> Outline:
    """With many columns' spreads cut to so many binary digits, and their means to a small part of
    the spread. Any centre and scale near the true ones serve as well, in a third of the bytes."""
    if not digits or len(outline.spreads) < _FEWEST_SHORTENED:
        return outline
    spreads, means = outline.spreads.astype(np.float64), outline.means.astype(np.float64)
    unit = np.ldexp(1.0, np.frexp(spreads)[1])
    fine, coarse = unit / 2 ** min(digits, 24), unit / 2**_DIGITS_OF_MEANS
    means = np.where(spreads > 0, np.rint(means / coarse) * coarse + 0.0, means)
    spreads = np.rint(spreads / fine) * fine
    return replace(outline, means=means.astype(np.float32), spreads=spreads.astype(np.float32))


def _sketch(
    table: Table, which: Indices | None, means: Array, scarce: Any, cover: Cover
) -> Singles:
    """A column that is mostly empty is not sketched, and in the others the mean fills the gaps."""
    if table.sparse:
        return _NO_SPREADS
    rows = np.arange(len(table)) if which is None else which
    spaced = np.linspace(0, len(rows) - 1, min(len(rows), MOST_SKETCHED_ROWS)).round()
    numbers = table.numbers[rows[spaced.astype(np.intp)]]
    points = sketch(np.where(np.isnan(numbers), means, numbers).T, cover)
    points[np.broadcast_to(scarce, len(points))] = np.nan
    return points


def target_kind(table: Table, asked: str) -> str:
    """`classes`, `numbers` or `auto`: what the job asks for, or else what the user declares."""
    if table.target is None:
        raise table.error("there is no target to train on")
    declared = table.declared_target
    if asked != "auto" or not (declared.kind or declared.values):
        return asked
    return "numbers" if declared.kind == "number" else "classes"


def class_codes(table: Table, asked: str) -> Indices | None:
    """Each row's class, as far as one device can tell that there are any."""
    kind, target = target_kind(table, asked), table.target
    if (
        isinstance(target, Text)
        or kind == "classes"
        or (kind == "auto" and could_be_classes(target))
    ):
        return as_labels(target).codes
    return None


def fingerprint(table: Table, salt: bytes) -> int:
    """63 bits that change with the rows. Without the salt, nobody can test a guess at them."""
    numbers = table.numbers
    parts = [numbers.indptr, numbers.indices, numbers.data] if table.sparse else [numbers]
    words: list[object] = [numbers.shape, table.names, *table.text]
    for column in (table.target, *table.text.values(), table.groups):
        if isinstance(column, Text):
            words.append(column.levels)
            parts.append(column.codes)
        elif column is not None:
            parts.append(column)
    if table.declared or table.declared_target != Declaration():
        words += (dict(table.declared), table.declared_target)
    if table.digest:
        words.append(table.digest)
    digest = hashlib.sha256(salt + ascii(words).encode())
    for part in parts:
        digest.update(np.ascontiguousarray(part).data)
    return int.from_bytes(digest.digest()[:8]) >> 1


def rest_of(positive: str) -> str:
    """The name of the class that holds every other label."""
    return f"not {positive}"


def as_labels(target: Any) -> Text:
    """A target as words, whether it was read as words or as numbers."""
    if isinstance(target, Text):
        return target
    distinct = _distinct(target)
    return Text(tuple(map(spell, distinct.tolist())), distinct.searchsorted(target))


def as_words(column: Text | Array) -> Text:
    """A few rows of a column of words can all be empty, or all look like numbers."""
    if isinstance(column, Text):
        return column
    labels = as_labels(np.nan_to_num(column))
    return Text(labels.levels, np.where(np.isnan(column), -1, labels.codes))


def _distinct(values: Array) -> Array:
    # Several times quicker than np.unique on the few rows of a small device.
    ordered = np.sort(values)
    return np.concatenate((ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]))


def _dense_moments(
    table: Table, which: Indices | None, rows: int
) -> tuple[Array, Array, Indices | None]:
    """Each column's mean, its sum of squared deviations and, if there are any, its empty cells."""
    width = table.numbers.shape[1]
    pieces = [piece for _, piece in table.blocks(which, width)]
    sums, squares, empty = np.zeros(width), np.zeros(width), None
    for piece in pieces:
        block = table.numbers[piece]
        total = np.add.reduce(block, axis=0, dtype=np.float64)
        if np.isnan(total.sum()):
            empty = np.isnan(block).sum(axis=0) + (0 if empty is None else empty)
            total = np.nansum(block, axis=0, dtype=np.float64)
        sums += total
    means = sums / (rows if empty is None else np.maximum(rows - empty, 1))
    for piece in pieces:
        deviations = table.numbers[piece] - means
        if empty is not None:
            deviations[np.isnan(deviations)] = 0
        squares += np.einsum("ij,ij->j", deviations, deviations)
    return means, squares, empty


def _sparse_moments(
    table: Table, which: Indices | None, rows: int
) -> tuple[Array, Array, Indices | None]:
    matrix = table.numbers if which is None else table.numbers[which]
    width = matrix.shape[1]
    known = ~np.isnan(matrix.data)
    columns, values = matrix.indices[known], matrix.data[known]
    empty = np.bincount(matrix.indices[~known], minlength=width)
    means = np.bincount(columns, values, width) / np.maximum(rows - empty, 1)
    zeros = rows - empty - np.bincount(columns, minlength=width)
    squares: Array = zeros * means**2
    squares += np.bincount(columns, (values - means[columns]) ** 2, width)
    return means, squares, empty if empty.any() else None


def _weighted_moments(
    table: Table, which: Indices | None, weights: Array, fewest: int
) -> tuple[Array, Array]:
    """Each column's mean and variance."""
    width = table.numbers.shape[1]
    if table.sparse:
        matrix = table.numbers if which is None else table.numbers[which]
        by_cell, known = np.repeat(weights, np.diff(matrix.indptr)), ~np.isnan(matrix.data)
        totals = weights.sum() - np.bincount(matrix.indices[~known], by_cell[~known], width)
        columns, cells = matrix.indices[known], matrix.data[known].astype(np.float64)
        sums = [np.bincount(columns, by_cell[known] * cells**power, width) for power in (1, 2)]
        means, squares = np.array(sums) / np.maximum(totals, _NO_WEIGHT)
        return means, np.maximum(squares - means**2, 0)
    totals, sums_of_cells, squares, nonzero = np.zeros((4, width))
    for place, piece in table.blocks(which, width):
        block = table.numbers[piece]
        totals += weights[place] @ ~np.isnan(block)
        sums_of_cells += weights[place] @ np.nan_to_num(block)
        nonzero += (abs(block) > 0).sum(axis=0)
    totals = np.maximum(totals, _NO_WEIGHT)
    means = sums_of_cells / totals
    for place, piece in table.blocks(which, width):
        squares += weights[place] @ np.nan_to_num(table.numbers[piece] - means) ** 2
    # Among zeros, one cell would show in the ratio of the two, whatever its weight.
    shown = nonzero >= fewest
    return means * shown, squares / totals * shown


def _category(
    table: Table, column: str, which: Indices | None, device: str | None, salt: int
) -> Category:
    declared = table.declared.get(column, Declaration())
    if declared.values or not salt:
        return Category(column, declared.values if salt else ())
    counts = level_counts(table.text[column] if which is None else table.text[column][which])
    if len(counts) > MAX_LEVELS:
        raise table.error(
            f"{quote(column)} has {len(counts):,} distinct values, and the limit is {MAX_LEVELS:,}"
        )
    # Where values seldom repeat there is no telling what they are, so the lone ones stay here.
    least = 2 if 2 * len(counts) > sum(counts.values()) and not declared.kind else 1
    values = sorted({key(v): v for v, count in counts.items() if count >= least}.values())
    if device is None:
        return Category(column, tuple(values))
    sealed = sorted(seal(value, column, device, salt) for value in values)
    return Category(column, (), tuple(sealed), declared.kind is not None)


def could_be_classes(values: Array) -> bool:
    """Holds for every part of a column if it holds for the whole, however its rows fall."""
    distinct = _distinct(values)
    return len(distinct) <= MAX_NUMBERED_CLASSES and all(v % 1 == 0 for v in distinct.tolist())


def _classes(table: Table, values: Any, target: str) -> dict[str, int]:
    if isinstance(values, Text):
        if target == "numbers":
            raise table.error(
                f"this loss needs a numeric target, but the labels are {listing(values.levels, 3)}"
            )
        counts = level_counts(values)
        if looks_private(counts, MAX_CLASSES):
            raise table.error(
                "the target looks like identifiers or free text, not classes (of which the limit "
                f"is {MAX_CLASSES:,}): name another column with `label=`"
            )
        return counts
    if target != "classes":
        wanted = target == "auto" and could_be_classes(values)
        return level_counts(as_labels(values)) if wanted else {}
    distinct = _distinct(values)
    if len(distinct) > (MAX_NUMBERED_CLASSES if (distinct % 1).any() else MAX_CLASSES):
        raise table.error(
            f"this loss needs classes, but the target has {len(distinct):,} distinct numbers: "
            "use `loss=squared` for a quantity"
        )
    return level_counts(as_labels(values))


def _against_the_rest(values: Any, positive: str, fewest: int) -> dict[str, int]:
    counts = level_counts(as_labels(values))
    rows = sum(counts.values())
    hits = sum(count for label, count in counts.items() if key(label) == key(positive))
    # A device without that label names its own, so that a mistyped one can be put right.
    if hits == 0 and (
        not looks_private(counts, MAX_NUMBERED_CLASSES)
        if isinstance(values, Text)
        else could_be_classes(values)
    ):
        named = {label: count for label, count in counts.items() if count >= fewest}
    else:
        named = {positive: hits}
    both = {rest_of(positive): rows - sum(named.values())} | named
    return {label: count for label, count in both.items() if count}
