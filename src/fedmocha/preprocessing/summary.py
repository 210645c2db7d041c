"""What a device tells the fleet about its rows, once, and what it keeps to itself."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask, Singles
from fedmocha.core.limits import MAX_CLASSES, MAX_LEVELS, MAX_NUMBERED_CLASSES
from fedmocha.core.words import is_number, key, listing, quote, spell, tidy
from fedmocha.data.table import Declaration, Table, Text
from fedmocha.preprocessing.batches import TableBatch
from fedmocha.preprocessing.cleaning import level_counts, looks_private
from fedmocha.preprocessing.cover import Cover
from fedmocha.preprocessing.quantiles import sketch
from fedmocha.preprocessing.rare_labels import with_rare_labels_sealed
from fedmocha.preprocessing.sealing import seal
from fedmocha.protocol.outline import MOST_SKETCHED_ROWS, Category, Schema, Summary, Welcome

_NOTHING = np.empty(0, np.float32)
_FEWEST_SHORTENED = 64
_DIGITS_OF_MEANS = 6
_NO_WEIGHT = 1e-9
_UNDECLARED = Declaration()

Outline = TypeVar("Outline", Summary, Schema)


def summarize(
    batch: TableBatch,
    trains: Sequence[Indices | None],
    welcome: Welcome,
    names: Sequence[str | None],
    cover: Cover,
    other_fields: Sequence[Mapping[str, Any]],
) -> list[Summary]:
    """Of each table's training rows, which are equally many, or None for all. Text is sealed under
    the device's name. Without one it is in clear, for rows that have nobody to be kept from."""
    first = batch.first
    wide, which, targets = batch.rows(trains)
    if not (rows := targets.shape[1]):
        raise first.error("there are no rows to train on")
    weights = cover.weights(rows)
    moments = _sparse_moments if first.sparse else _dense_moments
    means, variances, empty = moments(wide, which, np.ones(rows) if weights is None else weights)
    if weights is not None and not first.sparse:
        # Among zeros, one cell would show in the ratio of the two, whatever its weight.
        blocks = (wide.numbers[piece] for _, piece in wide.blocks(which, len(means)))
        shown = sum((abs(block) > 0).sum(axis=0) for block in blocks) >= cover.fewest_rows
        means, variances = means * shown, variances * shown
    spreads = sketches = [_NOTHING] * len(batch)
    if welcome.wants_spreads:
        spreads = batch.by_table(np.sqrt(variances).astype(np.float32))
    if welcome.wants_sketch and not first.sparse:
        points = _sketch(wide, which, means, 2 * empty > rows, cover)
        sketches = batch.by_table(points.T).mT
    means, empty = batch.by_table(means.astype(np.float32)), batch.by_table(empty)
    has_empty_cells = empty.any(axis=1).tolist()

    positive, kind = welcome.positive, target_kind(first, welcome.target)
    if positive is not None:
        positive = key(positive) if is_number(positive) else tidy(positive)
    classes = _class_counts(batch, targets, kind, positive, cover.fewest_rows)
    declared = first.declared_target.kind == "category" or bool(first.declared_target.values)
    target_moments = [(None, None, 0.0)] * len(batch)
    if may_be_quantity(first, welcome):
        target_moments = _target_moments(targets, batch.targets, weights)

    summaries = []
    for i, (table, name, counts) in enumerate(zip(batch.tables, names, classes, strict=True)):
        target_mean, target_spread, target_size = target_moments[i]
        text = [_category(table, each, name, welcome.salt) for each in table.text]
        summary = Summary(
            rows=rows,
            names=table.names or (),
            sparse=table.sparse,
            means=means[i],
            spreads=spreads[i],
            empty_cells=tuple(empty[i].tolist()) if has_empty_cells[i] else (),
            text=tuple(text),
            classes=tuple(counts),
            class_counts=tuple(counts.values()),
            positive=positive,
            target_mean=target_mean,
            target_spread=target_spread,
            target_size=target_size,
            classes_declared=declared,
            window=table.window,
            outlook=table.outlook,
            sketch=sketches[i],
            **other_fields[i],
        )
        if name is not None and positive is None and not declared:
            summary = with_rare_labels_sealed(
                summary, name, welcome.salt, cover.fewest_rows, may_be_quantity=kind == "auto"
            )
        summaries.append(shortened(summary, welcome.digits))
    return summaries


def _target_moments(training: Array, every: Array, weights: Array | None) -> list[Any]:
    """From devices × rows, each device's mean and spread in training, and the size of them all."""
    rows, scale = training.shape[1], 1.0 if weights is None else weights
    means = (scale * training).sum(axis=1, dtype=np.float64) / rows
    deviations = training - means[:, None]
    spreads = np.sqrt(np.vecdot(scale * deviations, deviations) / rows)
    sizes = 2.0 ** np.frexp(np.sqrt(np.vecdot(every, every) / every.shape[1]))[1]
    return list(zip(means.tolist(), spreads.tolist(), sizes.tolist(), strict=True))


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
    table: Table, which: Indices | None, means: Array, scarce: Mask, cover: Cover
) -> Singles:
    """A column that is mostly empty is not sketched, and in the others the mean fills the gaps."""
    rows = np.arange(len(table)) if which is None else which
    spaced = np.linspace(0, len(rows) - 1, min(len(rows), MOST_SKETCHED_ROWS)).round()
    numbers = table.numbers[rows[spaced.astype(np.intp)]]
    points = sketch(np.where(np.isnan(numbers), means, numbers).T, cover)
    points[scarce] = np.nan
    return points


def target_kind(table: Table, asked: str) -> str:
    """`classes`, `numbers` or `auto`: what the job asks for, or else what the user declares."""
    if table.target is None:
        raise table.error("there is no target to train on")
    declared = table.declared_target
    if asked != "auto" or not (declared.kind or declared.values):
        return asked
    return "numbers" if declared.kind == "number" else "classes"


def may_be_quantity(table: Table, welcome: Welcome) -> bool:
    numbers = not isinstance(table.target, Text) and target_kind(table, welcome.target) != "classes"
    return numbers and welcome.positive is None


def have_classes(batch: TableBatch, asked: str) -> Mask:
    """Whether each table's target has classes, as far as one device can tell."""
    kind = target_kind(batch.first, asked)
    if kind == "classes" or isinstance(batch.first.target, Text):
        return np.ones(len(batch), bool)
    return np.asarray(could_be_classes(batch.targets) & (kind == "auto"))


def class_codes(table: Table, asked: str) -> Indices | None:
    """Each row's class, if there are any."""
    return as_labels(table.target).codes if have_classes(TableBatch([table]), asked)[0] else None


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
    if table.declared or table.declared_target != _UNDECLARED:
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
    ordered, is_first = _sorted_runs(target)
    distinct = ordered[is_first]
    return Text(tuple(map(spell, distinct.tolist())), distinct.searchsorted(target))


def as_words(column: Text | Array) -> Text:
    """A few rows of a column of words can all be empty, or all look like numbers."""
    if isinstance(column, Text):
        return column
    labels = as_labels(np.nan_to_num(column))
    return Text(labels.levels, np.where(np.isnan(column), -1, labels.codes))


def _sorted_runs(values: Array) -> tuple[Array, Mask]:
    """The values in order along the last axis, and whether each is the first of its equals."""
    ordered, is_first = np.sort(values), np.ones(values.shape, bool)
    is_first[..., 1:] = ordered[..., 1:] != ordered[..., :-1]
    return ordered, is_first


def _dense_moments(
    table: Table, which: Indices | None, weights: Array
) -> tuple[Array, Array, Indices]:
    """Each column's weighted mean and variance, and its number of empty cells."""
    width = table.numbers.shape[1]
    pieces = [(weights[place], piece) for place, piece in table.blocks(which, width)]
    totals, sums, squares = np.zeros((3, width))
    empty = np.zeros(width, np.intp)
    for own_weights, piece in pieces:
        block = table.numbers[piece]
        if (is_empty := np.isnan(block)).any():
            empty += np.count_nonzero(is_empty, axis=0)
            totals += np.einsum("i,ij->j", own_weights, ~is_empty)
            block = np.where(is_empty, 0, block)
        else:
            totals += own_weights.sum()
        sums += np.einsum("i,ij->j", own_weights, block)
    totals = np.maximum(totals, _NO_WEIGHT)
    means = sums / totals
    for own_weights, piece in pieces:
        deviations = table.numbers[piece] - means
        if empty.any():
            deviations[np.isnan(deviations)] = 0
        squares += np.einsum("i,ij->j", own_weights, np.square(deviations, out=deviations))
    return means, squares / totals, empty


def _sparse_moments(
    table: Table, which: Indices | None, weights: Array
) -> tuple[Array, Array, Indices]:
    matrix = table.numbers if which is None else table.numbers[which]
    width, known = matrix.shape[1], ~np.isnan(matrix.data)
    by_cell, gaps = np.repeat(weights, np.diff(matrix.indptr)), matrix.indices[~known]
    totals = np.maximum(weights.sum() - np.bincount(gaps, by_cell[~known], width), _NO_WEIGHT)
    columns, cells, by_cell = matrix.indices[known], matrix.data[known], by_cell[known]
    means = np.bincount(columns, by_cell * cells, width) / totals
    of_zeros = np.maximum(totals - np.bincount(columns, by_cell, width), 0) * means**2
    squares = of_zeros + np.bincount(columns, by_cell * (cells - means[columns]) ** 2, width)
    return means, squares / totals, np.bincount(gaps, minlength=width)


def _category(table: Table, column: str, device: str | None, salt: int) -> Category:
    """Of the test rows too, or the delivered model could not learn a value that is new in them."""
    declared = table.declared.get(column, Declaration())
    if declared.values or not salt:
        return Category(column, declared.values if salt else ())
    counts = level_counts(table.text[column])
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


def could_be_classes(values: Array) -> Any:
    """Along the last axis. It holds for every part of a column if it holds for the whole."""
    whole = ((np.rint(values) == values) & np.isfinite(values)).all(axis=-1)
    return whole & (_sorted_runs(values)[1].sum(axis=-1) <= MAX_NUMBERED_CLASSES)


def _class_counts(
    batch: TableBatch, targets: Any, kind: str, positive: str | None, fewest: int
) -> list[dict[str, int]]:
    """Each table's rows by label, given its `targets`; none where those can only be a quantity."""
    in_words = isinstance(batch.first.target, Text)
    pairs = zip(batch.tables, targets, strict=True)
    if positive is not None:
        columns = (Text(table.target.levels, own) if in_words else own for table, own in pairs)
        return [_against_the_rest(column, positive, fewest) for column in columns]
    if in_words:
        return [_word_counts(table, own, kind) for table, own in pairs]
    counts: list[dict[str, int]] = [{} for _ in batch.tables]
    wanted = could_be_classes(targets) if kind == "auto" else [kind == "classes"] * len(batch)
    counted = np.flatnonzero(wanted)
    ordered, is_first = _sorted_runs(targets[counted])
    distinct = is_first.sum(axis=1)
    limits = np.where((np.rint(ordered) == ordered).all(axis=1), MAX_CLASSES, MAX_NUMBERED_CLASSES)
    for i in np.flatnonzero(distinct > limits):
        raise batch.tables[counted[i]].error(
            f"this loss needs classes, but the target has {distinct[i]:,} distinct numbers: "
            "use `loss=squared` for a quantity"
        )
    sizes = np.diff(np.flatnonzero(is_first), append=is_first.size)
    owners, labels = np.repeat(counted, distinct), map(spell, ordered[is_first].tolist())
    for owner, label, size in zip(owners.tolist(), labels, sizes.tolist(), strict=True):
        counts[owner][label] = counts[owner].get(label, 0) + size
    return counts


def _word_counts(table: Table, codes: Indices, kind: str) -> dict[str, int]:
    labels = table.target.levels
    if kind == "numbers":
        raise table.error(
            f"this loss needs a numeric target, but the labels are {listing(labels, 3)}"
        )
    counts = level_counts(Text(labels, codes))
    if looks_private(counts, MAX_CLASSES):
        raise table.error(
            "the target looks like identifiers or free text, not classes (of which the limit "
            f"is {MAX_CLASSES:,}): name another column with `label=`"
        )
    return counts


def _against_the_rest(values: Any, positive: str, fewest: int) -> dict[str, int]:
    counts = level_counts(as_labels(values))
    rows = sum(counts.values())
    hits = sum(count for label, count in counts.items() if key(label) == key(positive))
    # A device without that label names its own, so that a mistyped one can be put right.
    if isinstance(values, Text):
        are_classes = not looks_private(counts, MAX_NUMBERED_CLASSES)
    else:
        are_classes = could_be_classes(values)
    if hits == 0 and are_classes:
        named = {label: count for label, count in counts.items() if count >= fewest}
    else:
        named = {positive: hits}
    both = {rest_of(positive): rows - sum(named.values())} | named
    return {label: count for label, count in both.items() if count}
