"""Columns that one site's file shows to be codes, and another's leaves looking like numbers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedmocha.core.columns import among
from fedmocha.core.summary import as_words
from fedmocha.core.table import Declaration, Table, Text
from fedmocha.core.words import is_number, key
from fedmocha.tables.meanings import are_codes, as_codes, is_padded, numbers_of


def of_one_kind(tables: Mapping[str, Table]) -> dict[str, Table]:
    """Each such column as one file with all of the sites' rows would have it."""
    tables = dict(tables)
    words: defaultdict[str, set[str]] = defaultdict(set)
    for table in tables.values():
        for name, column in table.text.items():
            if not table.declared.get(name, Declaration()).kind:
                words[key(name)].update(column.levels)
    for name, levels in words.items():
        if not any(is_number(key(level)) for level in levels):
            continue
        numeric = [t.column(name) for t in tables.values() if among(t.names or (), [name])]
        values = np.concatenate([np.empty(0), *map(np.asarray, numeric)])
        if not len(values := values[~np.isnan(values)]):
            continue
        width = max(map(len, filter(is_padded, levels)), default=0)
        if all(map(is_number, levels)):
            coded = are_codes(np.append(values, np.array(list(levels), float)), width)
        elif not (coded := set(as_words(values).levels) <= set(map(key, levels))):
            continue  # Words beside other numbers are for the user to explain.
        for device, table in tables.items():
            tables[device] = _as_words(table, name, width) if coded else _as_numbers(table, name)
    return tables


def _as_words(table: Table, name: str, width: int) -> Table:
    names = table.names or ()
    if not (own := among(names, [name])) or table.declared.get(own[0], Declaration()).kind:
        return table
    column: Text = as_codes(as_words(table.column(name)).compact(), width)
    return replace(
        table,
        numbers=np.delete(table.numbers, names.index(own[0]), axis=1),
        names=tuple(each for each in names if each != own[0]),
        text=table.text | {own[0]: column},
    )


def _as_numbers(table: Table, name: str) -> Table:
    if not (own := among(list(table.text), [name])):
        return table
    return replace(
        table,
        numbers=np.column_stack([table.numbers, numbers_of(table.text[own[0]])]),
        names=(*(table.names or ()), own[0]),
        text={each: column for each, column in table.text.items() if each != own[0]},
    )
