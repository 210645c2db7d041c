"""A long file, read a piece at a time, so that only its windows need be held."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedmocha.core.kinds.time import read_times, time_columns
from fedmocha.core.summary import as_words, fingerprint
from fedmocha.core.table import Table, Text
from fedmocha.core.words import quote
from fedmocha.tables.declarations import Columns, read_columns
from fedmocha.tables.device import read_device, read_table
from fedmocha.tables.layout import Request
from fedmocha.tables.shaping import groups_of, labelled
from fedmocha.tables.values import merge_spellings


def read_lazily(
    path: Path, *, label: str | None = None, ignore: Sequence[str] = (), columns: Columns = None
) -> Table:
    """As `read_table`. A long file is checked whole, but only its first piece is kept, since an
    agent does not know until it is welcomed whether the job has windows."""
    request = Request(label, ignore, columns=read_columns(columns))
    first: list[Table] = []
    digests: list[int] = []

    def note(piece: Table) -> None:
        digests.append(fingerprint(piece := _checked(labelled(piece)), b""))
        if not first or len(first[0]) < len(piece):
            first[:] = [piece]

    table = read_device(
        path, replace(request, sink=note if path.is_file() or path.is_dir() else None)
    )
    if digests:
        note(table)
        table = replace(first[0], whole=partial(_whole, path, request), digest=hash(tuple(digests)))
    if not len(table):
        raise table.error(f"no row has a label in {quote(request.target)}")
    request.check_found(path)
    return _checked(table)


def _checked(table: Table) -> Table:
    """A cell that is no date must be found before the table replaces a sound one."""
    for name in time_columns(table):
        read_times(table, name)
    return table


def _whole(path: Path, request: Request, cut: Callable[[Table], Table] | None) -> Table:
    if cut is None:
        return read_table(path, label=request.label, ignore=request.ignore, columns=request.columns)
    pieces: list[Table] = []
    unlabelled = 0

    def add(piece: Table) -> None:
        nonlocal unlabelled
        unlabelled += (piece := labelled(piece)).unlabelled
        if len(piece):
            pieces.append(cut(piece))

    add(read_device(path, replace(request, sink=add)))
    return replace(_joined(pieces), unlabelled=unlabelled)


def _joined(pieces: Sequence[Table]) -> Table:
    """A column may be empty in one piece, and so pass for numbers there."""
    words = dict.fromkeys(name for piece in pieces for name in piece.text)
    names = tuple({n: 0 for piece in pieces for n in piece.names or () if n not in words})
    numbers = np.empty((sum(map(len, pieces)), len(names)), np.float32)
    for i, name in enumerate(names):
        numbers[:, i] = _end_to_end([piece.column(name) for piece in pieces])
    by = {n: _end_to_end([each.grouped_by[n] for each in pieces]) for n in pieces[0].grouped_by}
    return replace(
        pieces[0],
        numbers=numbers,
        names=names,
        target=_end_to_end([piece.target for piece in pieces]),
        text={name: _end_to_end([piece.column(name) for piece in pieces]) for name in words},
        groups=groups_of(list(by.values())) if by else None,
        grouped_by=by,
        declared={name: said for piece in pieces for name, said in piece.declared.items()},
        sentinels=tuple({code: 0 for piece in pieces for code in piece.sentinels}),
    )


def _end_to_end(columns: Sequence[Any]) -> Any:
    if not any(isinstance(column, Text) for column in columns):
        return np.concatenate(columns)
    levels: list[str] = []
    codes = []
    for column in (as_words(each).compact() for each in columns):
        codes.append(np.where(column.codes < 0, -1, column.codes + len(levels)))
        levels += column.levels
    return merge_spellings(Text(tuple(levels), np.concatenate(codes)), str)
