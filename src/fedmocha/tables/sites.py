"""Columns that one site's file shows to be codes, and another's leaves looking like numbers."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from fedmocha.core.columns import among
from fedmocha.core.words import is_number, key
from fedmocha.data.stamps import Stamps
from fedmocha.data.table import Declaration, Table, Text
from fedmocha.preprocessing.summary import as_words
from fedmocha.tables.meanings import are_codes, as_codes, is_padded, numbers_of


def of_one_kind(tables: Mapping[str, Table]) -> dict[str, Table]:
    """The tables, with each column of the kind that it would have in one file of all their rows."""
    tables = dict(tables)
    words: defaultdict[str, set[str]] = defaultdict(set)
    for table in tables.values():
        for name, column in table.text.items():
            undeclared = not table.declared.get(name, Declaration()).kind
            if undeclared and not isinstance(column.levels, Stamps):
                words[key(name)].update(column.levels)
    for name, levels in words.items():
        if not any(is_number(key(level)) for level in levels):
            continue
        numeric = [t.column(name) for t in tables.values() if among(t.names or (), [name])]
        values = np.concatenate([np.empty(0), *map(np.asarray, numeric)])
        values = values[~np.isnan(values)]
        if not len(values):
            continue
        width = max(map(len, filter(is_padded, levels)), default=0)
        if all(map(is_number, levels)):
            coded = are_codes(np.append(values, np.array(list(levels), float)), width)
        elif set(as_words(values).levels) <= set(map(key, levels)):
            coded = True
        else:
            continue  # Words beside other numbers are for the user to explain.
        for device, table in tables.items():
            for own in among([*(table.names or ()), *table.text], [name]):
                if not table.declared.get(own, Declaration()).kind:
                    tables[device] = _recast(table, own, coded, width)
    return tables


def _recast(table: Table, name: str, coded: bool, width: int) -> Table:
    column = table.column(name)
    if isinstance(column, Text):
        return table if coded else table.with_column(name, numbers_of(column))
    return table.with_column(name, as_codes(as_words(column).compact(), width)) if coded else table
