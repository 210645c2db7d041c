"""What a device tells the fleet about its rows, once, and what it keeps to itself."""

import hashlib
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.limits import MAX_CLASSES, MAX_LEVELS
from fedmocha.core.messages import Levels, Summary
from fedmocha.core.table import Table, Text
from fedmocha.core.words import is_number, key, listing, quote, spell, tidy

MAX_NUMBERED_CLASSES = 20  # A target with more distinct whole numbers than this is a quantity.
LEAST_IDENTIFIERS = 10  # Fewer values than this can all differ by chance.
_LONGEST_LEVEL = 100  # Characters. Anything longer is prose.
_NO_SPREADS = np.empty(0, np.float32)


def summarize(
    table: Table, which: Indices | None, *, positive: str | None, target: str, spreads: bool
) -> Summary:
    """Outline the rows `which`, or all of them."""
    rows = len(table if which is None else which)
    if rows == 0:
        raise table.error("there are no rows to train on")
    if table.target is None:
        raise table.error("there is no target to train on")
    moments = _sparse_moments if table.sparse else _dense_moments
    means, squares, empty = moments(table, which, rows)
    values = table.target if which is None else table.target[which]
    if positive is not None:
        positive = key(positive) if is_number(positive) else tidy(positive)
        classes = _against_the_rest(values, positive)
    else:
        classes = _classes(table, values, target)
    mean = spread = None
    if positive is None and target != "classes" and not isinstance(values, Text):
        mean = float(values.sum(dtype=np.float64)) / rows
        deviations = values - mean
        spread = (float(deviations @ deviations) / rows) ** 0.5
    filled = rows if empty is None else np.maximum(rows - empty, 1)
    return Summary(
        rows=rows,
        names=table.names or (),
        sparse=table.sparse,
        means=means.astype(np.float32),
        spreads=np.sqrt(squares / filled).astype(np.float32) if spreads else _NO_SPREADS,
        empty_cells=() if empty is None else tuple(empty.tolist()),
        text=tuple(_levels(table, name, which) for name in table.text),
        classes=tuple(classes),
        class_counts=tuple(classes.values()),
        positive=positive,
        target_mean=mean,
        target_spread=spread,
    )


def fingerprint(table: Table, salt: bytes) -> int:
    """63 bits that change with the rows. Without the salt, nobody can test a guess at them."""
    numbers = table.numbers
    parts = [numbers.indptr, numbers.indices, numbers.data] if table.sparse else [numbers]
    words: list[object] = [numbers.shape, table.names, *table.text]
    for column in (table.target, *table.text.values()):
        if isinstance(column, Text):
            words.append(column.levels)
            parts.append(column.codes)
        elif column is not None:
            parts.append(column)
    digest = hashlib.sha256(salt + ascii(words).encode())
    for part in parts:
        digest.update(np.ascontiguousarray(part).data)
    return int.from_bytes(digest.digest()[:8]) >> 1


def rest_of(positive: str) -> str:
    """The name of the class that holds every other label."""
    return f"not {positive}"


def private_column(name: str) -> str:
    return (
        f"the column {quote(name)} looks like identifiers or free text, which must not leave a "
        f"device: leave it out with --ignore {quote(name)}"
    )


def as_labels(target: Any) -> Text:
    """A target as words, whether it was read as words or as numbers."""
    if isinstance(target, Text):
        return target
    distinct = _distinct(target)
    return Text(tuple(map(spell, distinct.tolist())), distinct.searchsorted(target))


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


def _counts(column: Text) -> dict[str, int]:
    counts = np.bincount(column.codes + 1, minlength=len(column.levels) + 1)[1:].tolist()
    found: dict[str, int] = {}
    for level, count in zip(column.levels, counts, strict=True):
        if count:
            found[level] = found.get(level, 0) + count
    return found


def _looks_private(counts: dict[str, int], most: int) -> bool:
    """Whether these are identifiers or free text, and not the names of a few kinds."""
    once = sum(count == 1 for count in counts.values())
    return (
        len(counts) > most
        or (once >= LEAST_IDENTIFIERS and once >= 0.75 * sum(counts.values()))
        or any(len(level) > _LONGEST_LEVEL for level in counts)
    )


def _levels(table: Table, name: str, which: Indices | None) -> Levels:
    counts = _counts(table.text[name] if which is None else table.text[name][which])
    if _looks_private(counts, MAX_LEVELS):
        raise table.error(private_column(name))
    # Where values seldom repeat there is no telling what they are, so the lone ones stay here.
    least = 2 if 2 * len(counts) > sum(counts.values()) else 1
    return Levels(name, tuple(sorted(level for level, count in counts.items() if count >= least)))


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
        counts = _counts(values)
        if _looks_private(counts, MAX_CLASSES):
            raise table.error(
                "the target looks like identifiers or free text, not classes (of which the limit "
                f"is {MAX_CLASSES:,}): name another column with --label"
            )
        return counts
    if target != "classes":
        wanted = target == "auto" and could_be_classes(values)
        return _counts(as_labels(values)) if wanted else {}
    distinct = _distinct(values)
    if len(distinct) > (MAX_NUMBERED_CLASSES if (distinct % 1).any() else MAX_CLASSES):
        raise table.error(
            f"this loss needs classes, but the target has {len(distinct):,} distinct numbers: "
            "use --loss squared for a quantity"
        )
    return _counts(as_labels(values))


def _against_the_rest(values: Any, positive: str) -> dict[str, int]:
    counts = _counts(as_labels(values))
    rows = sum(counts.values())
    hits = sum(count for label, count in counts.items() if key(label) == key(positive))
    # A device without that label names its own, so that a mistyped one can be put right.
    if hits == 0 and (
        not _looks_private(counts, MAX_NUMBERED_CLASSES)
        if isinstance(values, Text)
        else could_be_classes(values)
    ):
        return counts
    both = {rest_of(positive): rows - hits, positive: hits}
    return {label: count for label, count in both.items() if count}
