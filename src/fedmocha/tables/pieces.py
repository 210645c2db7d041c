"""Tables in pieces: a long file, of which only the windows need be held, and appended rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedmocha.core.arrays import Indices
from fedmocha.core.errors import InputError
from fedmocha.core.words import quote
from fedmocha.data.stamps import FEWEST_STAMPS, distinct, packed
from fedmocha.data.table import Table, Text
from fedmocha.preprocessing.kinds.time import read_times, time_columns
from fedmocha.preprocessing.ranges import widest
from fedmocha.preprocessing.summary import as_words, fingerprint
from fedmocha.tables.declarations import Columns, read_columns
from fedmocha.tables.device import read_device
from fedmocha.tables.layout import Request
from fedmocha.tables.overflows import check_overflows, has_overflows
from fedmocha.tables.shaping import groups_of, labelled
from fedmocha.tables.values import clock_pattern, merge_spellings

Cut = Callable[[Table], Table] | None


class Appended:
    """All of a source's rows: those that it gave last, and `rows` after them. Nothing is copied
    until somebody needs them as one table."""

    def __init__(self, earlier: "Table | Appended", rows: Table) -> None:
        self.earlier: Table | Appended | None = earlier
        self.rows, self._count = rows, len(earlier) + len(rows)

    def __len__(self) -> int:
        return self._count


def with_rows(held: Table | Appended, rows: Table, max_rows: int | None) -> Table | Appended:
    """The rows after those that are held. An error says that all must be read again together."""
    earlier = held if isinstance(held, Table) else held.rows
    old, new = ((each.names, list(each.text), type(each.target)) for each in (earlier, rows))
    if old != new:
        raise InputError("its columns are not of the kinds that they were")
    grown = Appended(held, rows)
    if not has_overflows(rows) and len(grown) <= (max_rows or len(grown)):
        return grown
    if (table := as_table(grown)).whole:
        raise InputError("a cell past the limit is judged among rows that are not held")
    return check_overflows(newest(table, max_rows))


def as_table(source: Table | Appended) -> Table:
    """Join the rows. The result takes the place of the pieces, so it is made and held once."""
    if isinstance(source, Table):
        return source
    pieces: list[Table] = []
    link: Table | Appended | None = source
    while isinstance(link, Appended):
        pieces.append(link.rows)
        link = link.earlier
    first, *later = reversed(pieces if link is None else [*pieces, link])
    if later and isinstance(first.whole, LongFile):
        added = joined(later)
        digest = hash((first.digest, fingerprint(added, b"")))
        first = replace(first, whole=first.whole.extended(added), digest=digest)
    elif later:
        first = as_read(joined([first, *later]))
    source.earlier, source.rows = None, first
    return first


def read_lazily(
    path: Path, *, label: str | None = None, ignore: Sequence[str] = (), columns: Columns = None
) -> Table:
    """As `read_table`. A long file is checked whole, and only its first piece is held until it is
    known whether the job has windows."""
    request = Request(label, ignore, columns=read_columns(columns))
    kept: list[Table] = []
    digests: list[int] = []

    def note(piece: Table) -> None:
        digests.append(fingerprint(piece := check_times(labelled(piece)), b""))
        if not kept or len(kept[0]) < len(piece):
            kept[:] = [piece]

    table = read_device(
        path, replace(request, sink=note if path.is_file() or path.is_dir() else None)
    )
    if digests:
        note(table)
        whole = LongFile(partial(_whole, path, request))
        table = replace(kept[0], whole=whole, digest=hash(tuple(digests)))
    if not len(table):
        raise table.error(f"no row has a label in {quote(request.target)}")
    request.check_found(path)
    return check_times(check_overflows(table, request.target))


def check_times(table: Table) -> Table:
    """A cell that is no date must be found before the table replaces a sound one."""
    for name in time_columns(table):
        read_times(table, name)
    return table


def newest(table: Table, max_rows: int | None) -> Table:
    return last_rows(table, max_rows) if max_rows and len(table) > max_rows else table


def last_rows(table: Table, count: int) -> Table:
    """A copy, which holds on to nothing of the other rows."""
    return compact(table.take(np.arange(len(table) - count, len(table))))


def compact(table: Table) -> Table:
    """Without the words that none of its rows has."""
    return _with_each_text(table, Text.compact)


def as_read(table: Table) -> Table:
    """With its words numbered as a reading of just these rows would: the commonest first, and
    then the earliest. The fingerprint and the test rows depend on that order."""

    def renumbered(column: Text) -> Text:
        if column.has_a_level_a_row:
            return column
        filled = column.codes[column.codes >= 0]
        used, firsts, counts = np.unique(filled, return_index=True, return_counts=True)
        order = used[np.lexsort((firsts, -counts))]
        codes = np.full(len(column.levels) + 1, -1, np.int32)  # The last is for empty cells.
        codes[order] = np.arange(len(order))
        return Text(column.levels_at(order), codes[column.codes])

    return _with_each_text(table, renumbered)


def _with_each_text(table: Table, change: Callable[[Text], Text]) -> Table:
    return replace(
        table,
        target=change(table.target) if isinstance(table.target, Text) else table.target,
        text={name: change(column) for name, column in table.text.items()},
        grouped_by={name: change(column) for name, column in table.grouped_by.items()},
    )


@dataclass(frozen=True)
class LongFile:
    """A long file's `Table.whole`. The rows that it had at first are read only once."""

    read: Callable[[Cut], Table]
    later: Table | None = None
    cache: dict[str, Table] = field(default_factory=dict)

    def __call__(self, cut: Cut) -> Table:
        if (how := repr(cut)) not in self.cache:
            self.cache.clear()
            self.cache[how] = self.read(cut)
        if self.later is None:
            return self.cache[how]
        return joined([self.cache[how], cut(self.later) if cut else self.later])

    def extended(self, rows: Table) -> "LongFile":
        return replace(self, later=rows if self.later is None else joined([self.later, rows]))


def _whole(path: Path, request: Request, cut: Cut) -> Table:
    if cut is None:
        return read_device(path, request)
    pieces: list[Table] = []
    unlabelled = 0

    def add(piece: Table) -> None:
        nonlocal unlabelled
        unlabelled += (piece := labelled(piece)).unlabelled
        if len(piece):
            pieces.append(cut(piece))

    add(read_device(path, replace(request, sink=add)))
    return replace(joined(pieces), unlabelled=unlabelled)


def joined(pieces: Sequence[Table]) -> Table:
    """A column may be empty in one piece, and so pass for numbers there, or be absent from it."""
    first, *rest = pieces
    if not rest:
        return first
    words = dict.fromkeys(name for piece in pieces for name in piece.text)
    names: tuple[str, ...] | None = first.names
    if first.sparse:
        from scipy.sparse import vstack

        numbers = vstack([piece.numbers for piece in pieces], format="csr")
    elif all(piece.names == names for piece in rest):
        numbers = np.concatenate([piece.numbers for piece in pieces])
    else:
        names = tuple({n: 0 for piece in pieces for n in piece.names or () if n not in words})
        numbers = np.empty((sum(map(len, pieces)), len(names)), first.numbers.dtype)
        for i, name in enumerate(names):
            numbers[:, i] = _end_to_end([piece.column(name) for piece in pieces])
    by = {n: _end_to_end([each.grouped_by[n] for each in pieces]) for n in first.grouped_by}
    return replace(
        first,
        numbers=numbers,
        names=names,
        target=_end_to_end([piece.target for piece in pieces]),
        text={name: _end_to_end([piece.column(name) for piece in pieces]) for name in words},
        groups=groups_of(list(by.values())) if by else None,
        grouped_by=by,
        declared={name: said for piece in pieces for name, said in piece.declared.items()},
        sentinels=tuple({code: 0 for piece in pieces for code in piece.sentinels}),
        unlabelled=sum(piece.unlabelled for piece in pieces),
        wild=tuple(each for piece in pieces for each in piece.wild),
        ranges=widest([piece.ranges for piece in pieces]),
        step=max((piece.step for piece in pieces if len(piece)), default=0.0),
        places=None if first.is_derived else _places(pieces),
        label=pieces[-1].label or first.label,
        origins=None if first.origins is None else _end_to_end([each.origins for each in pieces]),
    )


def _places(pieces: Sequence[Table]) -> Indices | None:
    """They keep the gaps within each piece."""
    if all(piece.places is None for piece in pieces):
        return None
    own = (np.arange(len(each)) if each.places is None else each.places for each in pieces)
    return np.cumsum(np.concatenate([np.diff(each, prepend=each[:1] - 1) for each in own]))


def _end_to_end(columns: Sequence[Any]) -> Any:
    if not any(isinstance(column, Text) for column in columns):
        return np.concatenate(columns)
    words = list(map(as_words, columns))
    if clock := _clocks_end_to_end(words):
        return clock
    levels: list[str] = []
    codes = []
    for column in map(Text.compact, words):
        codes.append(np.where(column.codes < 0, -1, column.codes + len(levels)))
        levels += column.levels
    return merge_spellings(Text(tuple(levels), np.concatenate(codes)), str)


def _clocks_end_to_end(columns: Sequence[Text]) -> Text | None:
    """If they hold many stamps, all written in one way."""
    if sum(len(each.levels) for each in columns) < FEWEST_STAMPS:
        return None
    pattern = clock_pattern([level for each in columns for level in each.levels[:1]])
    parts = []
    for column in columns:
        if not pattern or (cells := packed(column.levels, pattern)) is None:
            return None
        if not column.has_a_level_a_row:
            cells = np.append(cells, np.zeros(1, cells.dtype))[column.codes]
        parts.append(cells)
    return Text(*distinct(np.concatenate(parts)))
