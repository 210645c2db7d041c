"""A device's rows at one moment, and the frozen snapshot of them that the fleet trains on."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.data.row_hashes import RowHashes, diff, mixed, row_hashes, starts_with, word_hashes
from fedmocha.data.table import Table, Text, column_names
from fedmocha.device_agent.dataset import Dataset
from fedmocha.device_agent.disclosures import RowSets
from fedmocha.preprocessing.cover import NO_COVER, Cover
from fedmocha.tables.pieces import as_read, joined, last_rows

_HEAD, _COLUMNS_COMPARED = 64, 32


@dataclass(eq=False)
class HashedRows:
    """Rows as a job counts them, which may be windows."""

    table: Table
    short: bool = False
    """They are not even one whole window."""
    batches: tuple[Table, ...] = ()
    """Further rows, which were appended to the table and have not been joined to it."""

    def __len__(self) -> int:
        return len(self.hashes if self.batches else self.table)

    @cached_property
    def hashes(self) -> RowHashes:
        return row_hashes(self.table)

    def plus(self, batch: Table) -> Self:
        grown = replace(self, batches=(*self.batches, batch))
        grown.hashes = np.concatenate([self.hashes, row_hashes(batch)])
        return grown

    def last(self, count: int) -> Table:
        pieces: list[Table] = []
        for piece in reversed((self.table, *self.batches)):
            pieces.append(last_rows(piece, min(count, len(piece))))
            if (count := count - len(piece)) <= 0:
                break
        return joined(pieces[::-1])

    def span(self, start: int, end: int) -> "HashedRows":
        if (start, end) == (0, len(self)):
            return self
        whole = self.last(len(self) - start) if self.batches or start else self.table
        rows = HashedRows(as_read(whole.take(slice(end - start))), self.short)
        rows.hashes = self.hashes[start:end]
        return rows

    def sample(self, start: int, end: int, most: int) -> Table:
        """Evenly spaced rows of those."""
        whole = joined([self.table, *self.batches]) if end > len(self.table) else self.table
        return whole.take(np.linspace(start, end - 1, min(end - start, most)).astype(np.intp))

    def known(self, count: int | None = None) -> "KnownRows":
        """Of its first so many, or all."""
        hashes = self.hashes[:count]
        return KnownRows(
            hashes, self.table.take(np.arange(min(len(hashes), len(self.table), _HEAD)))
        )

    def count_after(self, before: "HashedRows | KnownRows") -> int:
        """How many rows follow all of those before."""
        if before is self:
            return 0
        if starts_with(self.hashes, before.hashes):
            return len(self) - len(before.hashes)
        known = diff(before.hashes, self.hashes).known
        if not known and _are_in_another_form(before.table, self.table):
            known = len(before.hashes)
        # Windows with no match may only be cut at other places.
        return 0 if self.table.is_derived and not known else max(len(self) - known, 0)


class KnownRows(NamedTuple):
    """As little of some rows as it takes to know them again."""

    hashes: RowHashes
    table: Table
    """The first few."""


def _are_in_another_form(before: Table, after: Table) -> bool:
    """Whether both start with the same rows, but for some column that was added or corrected."""
    count = min(len(before), len(after), _HEAD)
    old, new = before.take(slice(count)), after.take(slice(count))
    names = [*column_names(old.names, old.numbers.shape[1])[:_COLUMNS_COMPARED], *old.text]
    pairs = [(old.target, new.target), *((old.column(n), new.column(n)) for n in names)]
    return any(_same_cells(*pair) for pair in pairs)


def _same_cells(one: Text | Array, other: Text | Array) -> bool:
    """And so varied that this is no accident."""
    old, new = (mixed(word_hashes(x) if isinstance(x, Text) else x) for x in (one, other))
    return np.array_equal(old, new) and int((old[1:] != old[:-1]).sum()) >= FEWEST_ROWS


@dataclass(frozen=True, eq=False, slots=True)
class DataVersion:
    id: int
    """Changes whenever the rows do, and says nothing about them."""
    rows: HashedRows
    """All of its rows, as they were read."""
    dataset: Dataset
    """Those that the last summary was made from."""
    held_back: bool
    continues: bool
    """Most rows of the version before it are still there."""
    sets: RowSets = field(default_factory=dict)
    """As `Disclosures` has them."""
    appended: tuple[Table, ...] = ()
    """The batches since that summary, cleaned as the dataset was. If that has test rows then these
    are test rows too, being the newest."""
    summarised: int = 0
    """Where there are any, how many rows came before them."""
    cover: Cover = NO_COVER
    """Likewise, it takes the place of the dataset's."""

    def follows(self, other: "DataVersion") -> bool:
        """Whether it is the other and one more batch."""
        return self.dataset is other.dataset and len(self.appended) == len(other.appended) + 1

    def row_counts(self) -> tuple[int, int]:
        """Of the training rows and of the test rows, in a version that has appended ones."""
        dataset, appended = self.dataset, len(self.rows) - self.summarised
        training = len(dataset.table if dataset.train is None else dataset.train)
        if dataset.test is None:
            return training + appended, 0
        return training, len(dataset.test) + appended
