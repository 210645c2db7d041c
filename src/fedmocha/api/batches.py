"""Making one table of batches that came apart, whatever their keys and cells."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.columns import among
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_MAGNITUDE
from fedmocha.core.words import key, quote
from fedmocha.data.table import Table, Text
from fedmocha.models.row_checks import too_large
from fedmocha.preprocessing.kinds.dates import are_dates
from fedmocha.preprocessing.kinds.vector import element_of
from fedmocha.tables.layout import Request
from fedmocha.tables.pieces import check_times, joined
from fedmocha.tables.shaping import empty_cells, shape
from fedmocha.tables.values import numbers_as_text

_SAMPLE_CELLS = 8


def together(batches: Iterable[Table]) -> Table:
    """As if they had come in one call. A column is spelled as it first was."""
    spellings: dict[str, str] = {}
    pieces = [_respelled(each, spellings) for each in batches]
    words = {name for each in pieces for name in each.text}
    classes = any(isinstance(each.target, Text) for each in pieces)
    table = joined([_with_words(each, words, classes) for each in pieces])
    # An empty cell in place of a list or a dict made a column of its own.
    names = table.names or ()
    nests = {name[:i] for name in table.headings for i in _nesting_points(name)}
    for name in among(names, nests) if nests else ():
        if empty_cells(table.column(name)).all():
            table = table.without(name)
    return table


def _with_words(table: Table, names: set[str], target: bool) -> Table:
    """Numbers in a column of words keep every digit, so that their rows are known again."""
    for name in [name for name in table.names or () if name in names]:
        table = table.with_column(name, numbers_as_text(table.column(name)))
    if target and not isinstance(table.target, Text):
        table = replace(table, target=numbers_as_text(table.target))
    return table


def _nesting_points(name: str) -> list[int]:
    return [i for i, letter in enumerate(name) if letter in ".["]


def _respelled(table: Table, spellings: dict[str, str]) -> Table:
    """Release 0.2 could store one column twice, under two spellings."""
    if table.names is None:
        return table
    text = {spellings.setdefault(key(name), name): each for name, each in table.text.items()}
    places = {spellings.setdefault(key(name), name): i for i, name in enumerate(table.names)}
    places = {name: i for name, i in places.items() if name not in text}
    whole = len(places) == len(table.names)
    numbers = table.numbers if whole else table.numbers[:, list(places.values())]
    return replace(table, numbers=numbers, names=tuple(places), text=text)


def sample_of(table: Table) -> Table:
    """A few rows that show every column: those with its first filled cells."""
    filled = [~empty_cells(each) for each in (table.target, *table.text.values())]
    filled += [~np.isnan(each) for each in table.numbers.T] if table.names else []
    firsts = [np.flatnonzero(each)[:_SAMPLE_CELLS] for each in filled]
    sample = table.take(np.unique(np.concatenate([[0], *firsts])))
    return replace(sample, text={name: each.compact() for name, each in sample.text.items()})


def check_form(batch: Table, earlier: Table) -> None:
    if (earlier.names is None or batch.names is None) and _form(earlier) != _form(batch):
        raise InputError(f"these rows have {_form(batch)}, and the earlier {_form(earlier)}")


def _form(table: Table) -> str:
    kind = "sparse " * table.sparse + ("unnamed" if table.names is None else "named")
    return f"{table.numbers.shape[1] + len(table.text):,} {kind} columns"


def check_kinds(batch: Table, earlier: Table) -> None:
    """A batch may not change what the earlier cells of a column are."""
    words = [name for name, column in batch.text.items() if column.levels]
    for name in among(words, earlier.names or ()):
        if not empty_cells(earlier.column(name)).all():
            raise InputError(f"these rows have text in {quote(name)}, and the earlier numbers")
    numeric = not (isinstance(earlier.target, Text) or empty_cells(earlier.target).all())
    if numeric and isinstance(batch.target, Text) and batch.target.levels:
        raise InputError("these labels are words, and the earlier ones are numbers")
    lengths = _lengths(earlier)
    for name, length in _lengths(batch).items():
        if lengths.get(name, length) != length:
            raise InputError(
                f"these rows have lists of {length:,} in {quote(name)}, and the earlier of "
                f"{lengths[name]:,}"
            )


def _lengths(table: Table) -> Counter[str]:
    return Counter(key(found[0]) for name in table.names or () if (found := element_of(name)))


def mended(table: Table, request: Request) -> tuple[Table, list[str]]:
    """Later rows can make a fault of a cell that was accepted, such as a word in what turns out to
    be dates. Returns the table with such cells emptied, and the names of their columns."""
    numbers, target, names = table.numbers.copy(), table.target, []
    if not isinstance(target, Text) and _empty_overflows(target := target.copy()):
        names.append(request.target)
    if table.names is None and _empty_overflows(numbers.data if table.sparse else numbers):
        names.append("X")
    table = replace(table, numbers=numbers, target=target, text=dict(table.text))
    for name, cells in zip(table.names, numbers.T, strict=True) if table.names else ():
        if too_large(cells) and not _can_read(table, name, request) and _empty_overflows(cells):
            names.append(name)
    for name, column in list(table.text.items()):
        # Cells that a declaration refuses are the user's to hear of.
        if request.declared(name) or _can_read(table, name, request):
            continue
        names.append(name)
        dated = [are_dates(Text((level,), np.zeros(1, np.intp))) for level in column.levels]
        codes = np.where(np.array([*dated, False])[column.codes], column.codes, -1)
        table.text[name] = Text(column.levels, codes).compact()
        if not _can_read(table, name, request):
            table.text[name] = Text((), np.full(len(table), -1))
    return table, names


def _empty_overflows(cells: Array) -> bool:
    cells[past := abs(cells) > MAX_MAGNITUDE] = np.nan
    return bool(past.any())


def _can_read(table: Table, name: str, request: Request) -> bool:
    if not request.kept([name]):
        return True
    alone = Table(np.empty((len(table), 0)), (), table.target)
    try:
        check_times(shape(alone.with_column(name, table.column(name)), request))
    except InputError:
        return False
    return True
