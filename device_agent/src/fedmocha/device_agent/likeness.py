"""Rows that are too alike to be on two sides of a split: copies, groups and close neighbours."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.data.row_hashes import RowHashes, mixed, number_hashes
from fedmocha.data.table import Table, Text

_SAMPLE = 2_000  # Rows that are enough to judge a table by.
_CHANCE = 0.05


def units_of(table: Table, unused: Sequence[int], *, copies: bool) -> Indices:
    """For each row, the first of those that must stay with it."""
    keys = [] if table.groups is None else [table.groups]
    if copies and (hashes := _copies(table, unused)) is not None:
        keys.append(hashes)
    units = np.arange(len(table))
    codes = [np.unique(each, return_inverse=True)[1] for each in keys]
    while codes:
        before = units
        for each in codes:
            first = np.full(len(units), len(units))
            np.minimum.at(first, each, units)
            units = first[each]
        units = units[units]
        if (units == before).all():
            break
    return units


def near_copies(table: Table, unused: Sequence[int]) -> Mask:
    """Whether each row is much like the one before; none is, unless that is the rule."""
    near = np.zeros(len(table), bool)
    if table.sparse or len(table) < 8:
        return near
    apart = np.diff(table.numbers[_shuffled_sample(len(table))], axis=0)
    apart = apart.astype(np.float64, copy=False)
    np.fmax(np.square(apart, out=apart), 0, out=apart)  # 0 for an empty cell.
    usual = apart.mean(axis=0)
    weights = 1 / np.where(usual > 0, usual, np.inf)
    weights[list(unused)] = 0
    far = np.median(apart @ weights)
    for place, _ in table.blocks(None, len(weights)):
        steps = np.diff(table.numbers[place.start : place.stop + 1], axis=0)
        near[place.start + 1 : place.stop + 1] = np.fmax(steps**2, 0) @ weights < far / 3
    return near if near.mean() > 0.5 else np.zeros_like(near)


@lru_cache(maxsize=256)
def _shuffled_sample(rows: int) -> Indices:
    return np.random.default_rng(0).permutation(rows)[:_SAMPLE].copy()


@lru_cache(maxsize=8)
def _salts(columns: int) -> RowHashes:
    return np.asarray(np.random.default_rng(0).integers(0, 2**63, columns, np.uint64) * 2 + 1)


def _copies(table: Table, unused: Sequence[int]) -> Any:
    """A number that rows share if they are copies; None if there are none."""
    features = _hashes(table, unused)
    _, firsts = np.unique(features, return_index=True)
    if len(firsts) == len(table):
        return None
    target = table.target.codes if isinstance(table.target, Text) else table.target
    _, hashes, sizes = np.unique(features + mixed(target), return_inverse=True, return_counts=True)
    # Rows of a few coarse columns are often equal by chance, and will be so in later use too.
    if len(sizes) > 1.2 * len(firsts) or len(firsts) * _chance(table, firsts, unused) > _CHANCE:
        return None
    # So will a row that makes up much of the table, such as a sensor's at rest.
    return np.where(5 * sizes[hashes] > len(table), -1 - np.arange(len(table)), hashes)


def _hashes(table: Table, unused: Sequence[int]) -> RowHashes:
    """Of each row's features."""
    width = table.numbers.shape[1]
    salts = _salts(width + len(table.text)).copy()
    salts[list(unused)] = 0
    hashes = number_hashes(table, salts[:width])
    for column, salt in zip(table.text.values(), salts[width:], strict=True):
        hashes += mixed(column.codes) * salt
    return hashes


def _chance(table: Table, distinct: Indices, unused: Sequence[int]) -> float:
    """That two of these rows would be equal, were their columns unrelated."""
    rows = table.take(distinct[:_SAMPLE])
    if table.sparse:
        shares = np.bincount(rows.numbers.indices) / len(rows)
        return float(np.prod(shares**2 + (1 - shares) ** 2))
    columns: list[Array | Indices] = list(np.delete(rows.numbers, list(unused), axis=1).T)
    columns += [column.codes for column in rows.text.values()]
    counts = (np.unique(column, return_counts=True)[1] for column in columns)
    return float(np.prod([each @ each / len(rows) ** 2 for each in counts]))
