"""Rows from several files as one table, though their columns may differ."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from fedmocha.core.words import key
from fedmocha.data.table import Table, Text
from fedmocha.preprocessing.summary import as_words
from fedmocha.tables.pieces import joined
from fedmocha.tables.shaping import groups_of


def column_keys(table: Table) -> frozenset[str]:
    return frozenset(map(key, table.headings))


def form_of(table: Table) -> str:
    """Tables of different forms cannot be joined."""
    if table.sparse:
        return "sparse columns"
    return "named columns" if table.names is not None else f"{table.numbers.shape[1]} columns"


def with_named_groups(table: Table) -> Table:
    """Groups can be joined only by the cells behind them."""
    if table.groups is None or table.grouped_by:
        return table
    return replace(table, grouped_by={"group": as_words(table.groups.astype(float))})


def aligned(pieces: Sequence[Table], keys: Collection[str] | None = None) -> Table:
    """With only the columns that have these `keys`, each spelled as the first piece spells it. A
    piece that lacks a column is empty in it."""
    spellings: dict[str, str] = {}
    for names in dict.fromkeys(each.headings for each in pieces):
        for name in names:
            if keys is None or key(name) in keys:
                spellings.setdefault(key(name), name)
    width = max(each.numbers.shape[1] for each in pieces)
    groups = list(pieces[-1].grouped_by)
    table = joined([_grouped(_spelled(each, spellings, width), groups) for each in pieces])
    return replace(table, groups=groups_of(list(table.grouped_by.values())) if groups else None)


def _spelled(table: Table, spellings: dict[str, str], width: int) -> Table:
    if table.sparse and table.numbers.shape[1] < width:
        (numbers := table.numbers.copy()).resize((len(table), width))
        return replace(table, numbers=numbers)
    if table.sparse or table.names is None:
        return table
    own = {name: spellings.get(key(name)) for name in table.headings}
    if all(name == spelling for name, spelling in own.items()):
        return table
    return replace(
        table,
        numbers=table.numbers[:, [i for i, name in enumerate(table.names) if own[name]]],
        names=tuple(filter(None, map(own.get, table.names))),
        text={to: column for name, column in table.text.items() if (to := own[name])},
        declared={to: said for name, said in table.declared.items() if (to := own.get(name))},
    )


def _grouped(table: Table, names: list[str]) -> Table:
    if list(table.grouped_by) == names:
        return table
    own = {key(name): column for name, column in table.grouped_by.items()}
    empty = Text((), np.full(len(table), -1))
    return replace(table, grouped_by={name: own.get(key(name), empty) for name in names})
