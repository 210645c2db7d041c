"""A long file, read a piece at a time, so that only its windows need be held."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedmocha.core.arrays import Indices
from fedmocha.core.words import quote
from fedmocha.data.table import Table, Text
from fedmocha.preprocessing.kinds.time import read_times, time_columns
from fedmocha.preprocessing.ranges import widest
from fedmocha.preprocessing.summary import as_words, fingerprint
from fedmocha.tables.declarations import Columns, read_columns
from fedmocha.tables.device import read_device
from fedmocha.tables.layout import Request
from fedmocha.tables.overflows import check_overflows
from fedmocha.tables.shaping import groups_of, labelled
from fedmocha.tables.values import merge_spellings


def read_lazily(
    path: Path, *, label: str | None = None, ignore: Sequence[str] = (), columns: Columns = None
) -> Table:
    """As `read_table`, with a long file as `read_long` has it."""
    return read_long(path, Request(label, ignore, columns=read_columns(columns)), None)


def read_long(path: Path, request: Request, max_rows: int | None) -> Table:
    """A long file is checked whole. Its last `max_rows` are kept or else only its first piece,
    since an agent does not know until it is welcomed whether the job has windows."""
    kept: list[Table] = []
    digests: list[int] = []

    def note(piece: Table) -> None:
        digests.append(fingerprint(piece := check_times(labelled(piece)), b""))
        if max_rows:
            kept[:] = [newest(joined([*kept, piece]), max_rows)]
        elif not kept or len(kept[0]) < len(piece):
            kept[:] = [piece]

    table = read_device(
        path, replace(request, sink=note if path.is_file() or path.is_dir() else None)
    )
    if digests:
        note(table)
        table = kept[0]
    if digests and not max_rows:
        table = replace(table, whole=partial(_whole, path, request), digest=hash(tuple(digests)))
    if not len(table):
        raise table.error(f"no row has a label in {quote(request.target)}")
    request.check_found(path)
    return check_times(check_overflows(newest(table, max_rows), request.target))


def check_times(table: Table) -> Table:
    """A cell that is no date must be found before the table replaces a sound one."""
    for name in time_columns(table):
        read_times(table, name)
    return table


def newest(table: Table, max_rows: int | None) -> Table:
    """The last rows, holding on to nothing of the others."""
    if not max_rows or (excess := len(table) - max_rows) <= 0:
        return table
    table = table.take(np.arange(excess, len(table)))
    return replace(
        table,
        target=table.target.compact() if isinstance(table.target, Text) else table.target,
        text={name: column.compact() for name, column in table.text.items()},
        grouped_by={name: column.compact() for name, column in table.grouped_by.items()},
    )


def _whole(path: Path, request: Request, cut: Callable[[Table], Table] | None) -> Table:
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
        places=None if first.window else _places(pieces),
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
    levels: list[str] = []
    codes = []
    for column in (as_words(each).compact() for each in columns):
        codes.append(np.where(column.codes < 0, -1, column.codes + len(levels)))
        levels += column.levels
    return merge_spellings(Text(tuple(levels), np.concatenate(codes)), str)
