"""Making data versions, of which no two are so nearly the same as to give a row away."""

import hashlib
import hmac
from dataclasses import replace

import numpy as np

from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.data.row_hashes import NO_HASHES, RowHashes
from fedmocha.data.table import Table
from fedmocha.device_agent.appending import cleaned_like
from fedmocha.device_agent.data_version import DataVersion, HashedRows
from fedmocha.device_agent.dataset import Dataset
from fedmocha.device_agent.disclosures import (
    ALL_ROWS,
    Disclosures,
    RowSet,
    RowSets,
    Selection,
    same_sets,
)
from fedmocha.preprocessing.cover import NO_COVER, Cover
from fedmocha.preprocessing.summary import fingerprint
from fedmocha.protocol.outline import Welcome

_SCORED = "scored rows"


class VersionMaker:
    def __init__(
        self, name: str, salt: bytes, min_rows: int, disclosures: Disclosures, known: RowHashes
    ) -> None:
        self._name, self._salt, self._min_rows = name, salt, min_rows
        self._disclosures, self._fewest = disclosures, min(FEWEST_ROWS, max(min_rows, 1))
        self.known = known
        """The rows that the fleet had before a restart, until it takes a version."""
        self.welcome: Welcome | None = None

    def prepare_for(self, welcome: Welcome) -> None:
        self.welcome = welcome
        if welcome.returning and self._fewest > 1 and not (self._disclosures or len(self.known)):
            # Its first summary was sent from a state folder that is lost.
            self._disclosures.note({ALL_ROWS: RowSet.of(NO_HASHES)})

    def build(
        self, rows: HashedRows, end: int, id: int, last: DataVersion | None, *, continues: bool
    ) -> DataVersion:
        """Of as much as may be disclosed of the rows up to `end`. `id` is for a version that has
        every row and cell, and `last` is the last one that anything may have been sent of."""
        table = rows.table

        def version_of(kept: Table, shown: Table) -> DataVersion:
            """`shown` are the same rows, without any cells that are to wait."""
            assert self.welcome is not None
            return DataVersion(
                id=id if shown is table else fingerprint(shown, self._salt),
                rows=rows if kept is table else HashedRows(kept),
                dataset=Dataset(shown, self.welcome, self._min_rows, self._name),
                held_back=rows.short or len(kept) < self._min_rows,
                continues=continues,
            )

        if self._fewest == 1 or rows.short:
            kept = table if end == len(table) else table.take(slice(end))
            return version_of(kept, kept)
        selection = self._selection(rows, id, last)
        keep = selection.rows(end)
        if keep.sum() >= self._min_rows:
            shown, sets = selection.cells(keep)
            if last and not last.appended and same_sets(sets, last.sets):
                return last
            version = version_of(table if keep.all() else table.take(np.flatnonzero(keep)), shown)
            if splits := _split(version, selection, self._fewest):
                sets |= splits
                exact = self._disclosures.are_first(sets)
                version.dataset.cover = self.cover(version.id, exact=exact)
                self._disclosures.note(sets)
                return replace(version, sets=sets)
        return replace(version_of(table, table), held_back=True)

    def extend(self, version: DataVersion, batch: Table, rows: HashedRows) -> DataVersion | None:
        """`rows` are the version's and then the batch. None if they may not be disclosed."""
        dataset, sets = version.dataset, version.sets
        if self._fewest > 1:
            hashes, tested = rows.hashes[len(version.rows) :], dataset.test is not None
            sets = self._disclosures.with_rows(sets, batch, hashes, tested=tested)
            if not self._allows(sets):
                return None
            self._disclosures.note(sets)
        summarised = version.summarised or len(version.rows)
        id = _appended_id(self._salt, dataset, rows.hashes[summarised:])
        return replace(
            version,
            id=id,
            rows=rows,
            continues=True,
            sets=sets,
            appended=(*version.appended, cleaned_like(dataset, batch)),
            summarised=summarised,
            cover=self.cover(id),
        )

    def are_enough(self, added: RowHashes, last: DataVersion) -> bool | None:
        """Whether these rows, after the last version's, make another. None if only `differ` can
        tell, as where nothing has been added."""
        if self._fewest == 1:
            return True
        if len(added) < self._fewest:
            return False if len(added) else None
        return self._allows({ALL_ROWS: last.sets[ALL_ROWS].plus(added)}) or None

    def differ(self, rows: HashedRows, id: int, last: DataVersion) -> bool:
        """Whether `build` would make another version of these rows."""
        selection = self._selection(rows, id, last)
        _, sets = selection.cells(selection.rows(len(rows)))
        return not same_sets(sets, last.sets)

    def may_score(self, rows: RowHashes) -> bool:
        """Whether their errors may be sent. Rows can arrive twice, as a file is written again."""
        if self._fewest == 1:
            return True
        scored = {_SCORED: RowSet.of(rows)}
        if allowed := self._allows(scored):
            self._disclosures.note(scored, durable=False)
        return allowed

    def cover(self, id: int, *, exact: bool = False) -> Cover:
        return NO_COVER if self._fewest == 1 else Cover(self._fewest, self._secret(id), exact)

    def _secret(self, id: int) -> int:
        return int.from_bytes(hmac.digest(self._salt, id.to_bytes(8), "sha256"))

    def _selection(self, rows: HashedRows, id: int, last: DataVersion | None) -> Selection:
        disclosures = self._disclosures
        if len(self.known) and not disclosures:
            disclosures.adopt(rows.table, rows.hashes, self.known)
        sets = last.sets if last else {ALL_ROWS: RowSet.of(self.known)}
        return Selection(disclosures, rows.table, rows.hashes, sets, self._fewest, self._secret(id))

    def _allows(self, sets: RowSets) -> bool:
        allows = self._disclosures.allows
        return all(allows(part, rows.tally, self._fewest) for part, rows in sets.items())


def _appended_id(salt: bytes, dataset: Dataset, appended: RowHashes) -> int:
    """It does not depend on the batches that the rows came in, so a restart finds it again."""
    hashes, table = dataset.hashes, dataset.table
    splits = [hashes[rows].sum() for rows in (dataset.train, dataset.test) if rows is not None]
    facts = hashes.sum(), splits, appended.sum(), dict(table.declared), table.declared_target
    return int.from_bytes(hashlib.sha256(salt + ascii(facts).encode()).digest()[:8]) >> 1


def _split(version: DataVersion, selection: Selection, fewest: int) -> dict[str, RowSet]:
    """Narrows the dataset's training and test rows to those that may be disclosed, and returns
    their sets; nothing if too few are left."""
    dataset, rows = version.dataset, np.arange(len(version.dataset.table))
    # The dataset's own hashes change with the cells that wait.
    hashes = version.rows.hashes if len(rows) == len(version.rows) else dataset.hashes
    train = np.ones(len(rows), bool) if dataset.train is None else np.isin(rows, dataset.train)
    test = np.isin(rows, () if dataset.test is None else dataset.test)
    train, test, sets = selection.split(hashes, train, test)
    if train.sum() < fewest:
        return {}
    dataset.train = None if train.all() else rows[train]
    dataset.test = rows[test] if test.any() else None
    return sets
