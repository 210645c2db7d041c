"""From the parts to the one table that the holder gets."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from fedmocha.core.errors import InputError
from fedmocha.data.table import Table
from fedmocha.device_agent.files.bounds import Bounds
from fedmocha.device_agent.files.parts import Part, Parts
from fedmocha.storage.kept_rows import Batch
from fedmocha.tables import builder
from fedmocha.tables.alignment import aligned, form_of, with_named_groups
from fedmocha.tables.overflows import check_overflows
from fedmocha.tables.pieces import (
    Appended,
    Cut,
    LongFile,
    as_read,
    check_times,
    joined,
    last_rows,
    newest,
    with_rows,
)
from fedmocha.tables.readings import Newest

Reread = Callable[[Callable[[Table], object]], bool]
Keys = Collection[str] | None


def appended(
    held: Table | Appended, added: Sequence[Table], keys: Keys, max_rows: int | None
) -> Table | Appended | None:
    """None where the new rows cannot simply be put after the others."""
    last = held if isinstance(held, Table) else held.rows
    count = sum(map(len, added))
    if not len(held) or count > builder.PIECE_ROWS or form_of(last) != form_of(added[0]):
        return None
    # After a row of the others, the new ones get the same columns in the same order.
    anchor = replace(last_rows(last, 1), unlabelled=0, places=None, whole=None, digest=0)
    both = aligned([anchor, *map(with_named_groups, added)], keys)
    with suppress(InputError):
        if both.numbers.shape[1] == last.numbers.shape[1]:
            return with_rows(held, last_rows(both, count), max_rows)
    return None


def whole_table(
    parts: Parts,
    files: Mapping[Part, Reread],
    keys: Keys,
    bounds: Bounds,
    source: str,
    before: Table | Appended | None,
) -> Table | None:
    """`files` have more rows than are stored of them. Of many rows only a few are held at first,
    since an agent does not know until it is welcomed whether the job has windows."""
    batches = list(parts.store.batches)
    if not batches:
        last = before.rows if isinstance(before, Appended) else before
        return None if last is None else replace(last_rows(last, 0), whole=None, digest=0)

    def table_of(some: Sequence[Batch]) -> Table:
        return replace(aligned(parts.tables(some), keys), source=source)

    pieces = _pieces(batches, bounds)
    if bounds.max_rows or not (files or len(pieces) > 1):
        table = as_read(newest(table_of(batches), bounds.max_rows))
        return check_times(check_overflows(table))
    streams = {part.id: reread for part, reread in files.items()}
    read = partial(_read, batches, streams, table_of, keys, bounds)
    digest = int(sum(int(each.hashes.sum()) for each in batches) + sum(p.count for p in files))
    # The first piece stands for them all, so it has the columns of the last too.
    first = table_of([*pieces[0], *pieces[-1][-1:]] if len(pieces) > 1 else pieces[0])
    return replace(as_read(first), whole=LongFile(read), digest=digest)


def _pieces(batches: Sequence[Batch], bounds: Bounds) -> list[list[Batch]]:
    pieces: list[list[Batch]] = []
    rows = size = np.inf
    for batch in batches:
        if rows >= builder.PIECE_ROWS or size >= 8 * bounds.piece_cells:
            pieces.append([])
            rows = size = 0
        pieces[-1].append(batch)
        rows, size = rows + len(batch), size + batch.size
    return pieces


def _read(
    batches: Sequence[Batch],
    files: Mapping[int, Reread],
    table_of: Callable[[Sequence[Batch]], Table],
    keys: Keys,
    bounds: Bounds,
    cut: Cut,
) -> Table:
    """The rows that the store has dropped are its oldest, so the files come first."""
    held, unlabelled = Newest(bounds.rows_to_hold), 0
    source = table_of(batches[-1:]).source

    def take(piece: Table) -> None:
        nonlocal unlabelled
        unlabelled += piece.unlabelled
        held.take(cut(aligned([piece], keys)) if cut else with_named_groups(piece))

    done = {part for part, reread in files.items() if reread(take)}
    for piece in _pieces([each for each in batches if each.part not in done], bounds):
        take(table_of(piece))
    if held.held < held.count:
        bounds.tell_of_drop(held.held)
    table = joined(held.pieces) if cut else as_read(aligned(held.pieces, keys))
    return replace(table, unlabelled=unlabelled, source=source)
