"""A device's rows at one moment, and the frozen snapshot of them that the fleet trains on."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from fedmocha.data.row_hashes import RowHashes, diff, row_hashes, starts_with
from fedmocha.data.table import Table
from fedmocha.device_agent.dataset import Dataset
from fedmocha.device_agent.disclosures import RowSets
from fedmocha.preprocessing.cover import NO_COVER, Cover
from fedmocha.tables.pieces import joined, last_rows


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

    def count_after(self, before: "HashedRows") -> int:
        """How many rows follow all of those before."""
        if before is self or starts_with(self.hashes, before.hashes):
            return len(self) - len(before)
        known = diff(before.hashes, self.hashes).known
        # Windows with no match may only be cut at other places.
        return 0 if self.table.window and not known else len(self) - known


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
