"""A device's newest rows, and the version of them that the fleet trains on.

A data version is frozen until the coordinator asks for the next, so that rounds have one problem to
solve, and so that the rows which have come since are ones that no model has seen.

The next version is made in one of two ways. `append` adds a few rows that fit the schema to the
present one, at a cost in proportion to them. `rebuild` prepares all rows anew, for a new summary.
"""

import hashlib
import hmac
from dataclasses import replace

import numpy as np

from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.snapshot import Snapshot
from fedmocha.data.row_hashes import RowHashes, diff, pairing, starts_with
from fedmocha.data.table import Table
from fedmocha.device_agent.appending import cleaned_like, needs_summary
from fedmocha.device_agent.data_version import DataVersion, HashedRows
from fedmocha.device_agent.dataset import Dataset, rows_for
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
from fedmocha.preprocessing.transform import Transform
from fedmocha.preprocessing.windows import training_windows
from fedmocha.protocol.outline import Welcome
from fedmocha.tables.pieces import Appended, as_read, as_table

MOST_APPENDED = 0.1
"""Of the rows of the last summary, the share that may be appended without another."""
_MOST_BATCHES = 1024  # Beyond these, the batches that have come are joined into one table.
_MOST_WITHHELD = 200
_NO_HASHES = np.empty(0, np.uint64)
_SCORED = "scored rows"


class LocalDataset:
    def __init__(
        self,
        name: str,
        salt: bytes,
        min_rows: int,
        disclosures: Disclosures,
        saved: Snapshot | None,
    ) -> None:
        self._name, self._salt, self._min_rows = name, salt, min_rows
        self._known = saved.arrays.get("known", _NO_HASHES) if saved else _NO_HASHES
        """The rows that the fleet had before a restart."""
        self._summarised: int = saved.values.get("summarised", 0) if saved else 0
        """If the last of those had been appended, the number of the others."""
        self._disclosures, self._fewest = disclosures, min(FEWEST_ROWS, max(min_rows, 1))
        self._welcome: Welcome | None = None
        self.table: Table | Appended | None = None
        """As the source last gave it."""
        self.version = 0
        """Of that table."""
        self._newest: HashedRows | None = None
        """That table's rows or windows, once the job is known."""
        self._refused = False
        """They are of no use, until they change again."""
        self._ready: bool | None = None
        """Kept until the rows or the data version change."""
        self.data_version: DataVersion | None = None
        self._accepted: DataVersion | None = None
        """The last that the fleet has taken."""
        self._fell_back = False
        """The coordinator may hold a summary of other rows than that version's."""
        self._learned: HashedRows | None = None
        """What the device's model may have seen."""

    # The newest rows

    def replace(self, table: Table | Appended) -> Table | None:
        """Returns the rows that have arrived, if any have. After an error, nothing has changed."""
        before = self._newest
        if before and isinstance(table, Appended) and self._can_add(table, before):
            version = hash((self.version, len(table))) % 2**63
            newest: HashedRows | None = before.plus(table.rows)
        else:
            version = fingerprint(whole := as_table(table), self._salt)
            if self.table is not None and version == self.version:
                self.table = table
                return None
            newest = self._rows_of(whole) if self._welcome else None
        self.table, self.version, self._newest = table, version, newest
        self._refused, self._ready = False, None
        count = newest.count_after(before) if newest and before else 0
        return newest.last(count) if newest and count else None

    def _can_add(self, table: Appended, newest: HashedRows) -> bool:
        """Whether the new rows can be put beside the others. Windows must be cut again."""
        follows = table.earlier is self.table
        return follows and not newest.table.window and len(newest.batches) < _MOST_BATCHES

    def _joined(self) -> HashedRows:
        """The newest rows, as one table."""
        assert self.table is not None
        if (pieces := self._newest) and not pieces.batches:
            return pieces
        table = as_table(self.table)
        self._newest, self.version = self._rows_of(table), fingerprint(table, self._salt)
        if pieces:
            self._newest.hashes = pieces.hashes
        return self._newest

    def _rows_of(self, table: Table) -> HashedRows:
        assert self._welcome is not None
        if len(rows := rows_for(table, self._welcome)):
            return HashedRows(rows)
        window = self._welcome.window
        if not self._min_rows:
            raise rows.error(
                f"no stretch of rows with one label and no gap fills a window of {window}: "
                "give a shorter `window=`"
            )
        return HashedRows(training_windows(table, window, "auto", short=True), short=True)

    @property
    def waiting(self) -> int:
        """How many rows have come since the data version was made."""
        version, newest = self.data_version, self._newest
        return newest.count_after(version.rows) if version and newest else 0

    def waiting_rows(self) -> Table | None:
        return self._newest.last(count) if self._newest and (count := self.waiting) else None

    @property
    def newest_cover(self) -> Cover:
        """For a figure of the rows that are waiting."""
        return self._cover(self.version)

    def has(self, rows: RowHashes) -> bool:
        hashes = self._newest.hashes if self._newest else _NO_HASHES
        return bool((pairing(hashes[np.isin(hashes, rows)], rows) >= 0).all())

    def may_score(self, rows: RowHashes) -> bool:
        """Whether their errors may be sent. Rows can arrive twice, as a file is written again."""
        if self._fewest == 1:
            return True
        scored = {_SCORED: RowSet.of(rows)}
        if allowed := self._allows(scored):
            self._disclosures.note(scored, durable=False)
        return allowed

    @property
    def ready(self) -> bool:
        """Whether there is a next data version to be made."""
        if self._ready is None:
            self._ready = not self._refused and self._has_more()
        return self._ready

    def _has_more(self) -> bool:
        version, newest = self.data_version, self._newest
        if newest is None or (version and version.rows is newest):
            return False
        if version is None or version.held_back or self._fewest == 1:
            return True
        if len(added := self._added_to(version)):
            if len(added) < self._fewest:
                return False
            if self._allows({ALL_ROWS: version.sets[ALL_ROWS].plus(added)}):
                return True
        selection = self._selection(newest := self._joined())
        _, sets = selection.cells(selection.rows(len(newest)))
        return not same_sets(sets, version.sets)

    def _added_to(self, version: DataVersion) -> RowHashes:
        """The newest rows that follow the version's; none if anything else has changed."""
        hashes = self._newest.hashes if self._newest else _NO_HASHES
        if starts_with(hashes, version.rows.hashes):
            return hashes[len(version.rows) :]
        return _NO_HASHES

    # The data version

    def prepare_for(self, welcome: Welcome) -> None:
        """Have a data version that suits the job, if there are any rows."""
        if not (self._welcome and Dataset.alike(self._welcome, welcome)):
            self.data_version = self._accepted = self._newest = self._ready = None
            self._refused = False
        self._welcome = welcome
        if welcome.returning and self._fewest > 1 and not (self._disclosures or len(self._known)):
            # Its first summary was sent from a state folder that is lost.
            self._disclosures.note({ALL_ROWS: RowSet.of(_NO_HASHES)})
        if self.data_version is None and not (self._refused or self._resume()):
            self.rebuild()

    def _resume(self) -> bool:
        """After a restart, put a version that had appended rows together in the same way."""
        summarised, self._summarised = self._summarised, 0
        if not summarised or self.table is None:
            return False
        newest = self._joined()
        if not starts_with(newest.hashes, self._known):
            return False
        first = HashedRows(as_read(newest.table.take(slice(summarised))))
        version = self._build(first, summarised, fingerprint(first.table, self._salt), True)
        if version.held_back or len(version.rows) != summarised:
            return False
        added = as_read(newest.table.take(slice(summarised, len(self._known))))
        rows = newest if len(newest) == len(self._known) else first.plus(added)
        return self._extend(version, added, rows) is not None

    def append(self, transform: Transform) -> DataVersion | None:
        """Make the next data version by adding the new rows to this one, if that will do."""
        version, newest = self.data_version, self._newest
        if not (version and newest) or version is not self._accepted or self._fell_back:
            return None
        if version.held_back or newest.table.window or not len(added := self._added_to(version)):
            return None
        if len(newest) > (1 + MOST_APPENDED) * (version.summarised or len(version.rows)):
            return None
        batch = newest.last(len(added))
        if needs_summary(batch, version.dataset, transform):
            return None
        return self._extend(version, batch, newest)

    def _extend(self, version: DataVersion, batch: Table, rows: HashedRows) -> DataVersion | None:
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
        self.data_version = replace(
            version,
            id=id,
            rows=rows,
            continues=True,
            sets=sets,
            appended=(*version.appended, cleaned_like(dataset, batch)),
            summarised=summarised,
            cover=self._cover(id),
        )
        self._ready = None
        return self.data_version

    def rebuild(self, *, withhold: bool = False) -> None:
        """Make the next data version from all of the rows. With `withhold`, it leaves out some that
        the model has not seen, on which that can be compared with its successor."""
        if self.table is None or self._welcome is None:
            return
        newest, continues = self._joined(), False
        end = len(newest)
        if len(known := self.known):
            continues = 2 * int((diff(known, newest.hashes).sources >= 0).sum()) >= len(known)
            if withhold and self._learned:
                unseen = newest.count_after(self._learned)
                spare = min(unseen // 4, _MOST_WITHHELD, end - self._min_rows)
                end -= spare if spare >= FEWEST_ROWS else 0
        self._refused, self._ready = True, None  # If it fails, these rows are not tried again.
        self.data_version = self._build(newest, end, self.version, continues)
        self._refused = self._fell_back = False

    def consolidate(self) -> bool:
        """Make one dataset of a version that has appended rows, so that it can be summarised.
        False if it has none."""
        version = self.data_version
        if version is None or not version.appended:
            return False
        if version.rows is self._newest:
            self.rebuild()
        else:
            rows = HashedRows(as_read(version.rows.last(len(version.rows))))
            id = fingerprint(rows.table, self._salt)
            self.data_version, self._ready = self._build(rows, len(rows), id, True), None
        if self._accepted is version:
            self._accepted = self.data_version
        return True

    def _build(self, rows: HashedRows, end: int, id: int, continues: bool) -> DataVersion:
        """Of the rows up to `end`, as much as is not nearly the same as an earlier version. `id`
        is for a version that has every row and cell."""

        def version_of(kept: Table, shown: Table) -> DataVersion:
            assert self._welcome is not None
            return DataVersion(
                id=id if shown is rows.table else fingerprint(shown, self._salt),
                rows=rows if kept is rows.table else HashedRows(kept),
                dataset=Dataset(shown, self._welcome, self._min_rows, self._name),
                held_back=rows.short or len(kept) < self._min_rows,
                continues=continues,
            )

        if self._fewest == 1 or rows.short:
            kept = rows.table if end == len(rows) else rows.table.take(slice(end))
            return version_of(kept, kept)
        selection = self._selection(rows)
        keep = selection.rows(end)
        if keep.sum() >= self._min_rows:
            shown, sets = selection.cells(keep)
            if (last := self._last) and not last.appended and same_sets(sets, last.sets):
                return last
            version = version_of(
                rows.table if keep.all() else rows.table.take(np.flatnonzero(keep)), shown
            )
            if splits := _split(version, selection, self._fewest):
                sets |= splits
                exact = self._disclosures.are_first(sets)
                version.dataset.cover = self._cover(version.id, exact=exact)
                self._disclosures.note(sets)
                return replace(version, sets=sets)
        return replace(version_of(rows.table, rows.table), held_back=True)

    def _selection(self, rows: HashedRows) -> Selection:
        if len(self._known) and not self._disclosures:
            self._disclosures.adopt(rows.table, rows.hashes, self._known)
        last = self._last.sets if self._last else {ALL_ROWS: RowSet.of(self._known)}
        secret = self._secret(self.version)
        return Selection(self._disclosures, rows.table, rows.hashes, last, self._fewest, secret)

    @property
    def _last(self) -> DataVersion | None:
        """The last version that anything may have been sent of."""
        version = self.data_version
        return version if version and not version.held_back else self._accepted

    def _allows(self, sets: RowSets) -> bool:
        allows = self._disclosures.allows
        return all(allows(part, rows.tally, self._fewest) for part, rows in sets.items())

    def _cover(self, version: int, *, exact: bool = False) -> Cover:
        return NO_COVER if self._fewest == 1 else Cover(self._fewest, self._secret(version), exact)

    def _secret(self, version: int) -> int:
        return int.from_bytes(hmac.digest(self._salt, version.to_bytes(8), "sha256"))

    # What the fleet has made of it

    def confirm(self) -> None:
        """The fleet has taken the data version."""
        self._accepted, self._known = self.data_version, _NO_HASHES

    @property
    def known(self) -> RowHashes:
        """The rows that the fleet has."""
        return self._accepted.rows.hashes if self._accepted else self._known

    @property
    def has_fallback(self) -> bool:
        return self._accepted is not None and self.data_version is not self._accepted

    def fall_back(self) -> None:
        """The newest rows are of no use, until they change again."""
        self.data_version, self._ready = self._accepted, None
        self._refused = self._fell_back = True

    def note_model(self) -> None:
        self._learned = self.data_version.rows if self.data_version else None

    @property
    def learned(self) -> bool:
        """Whether the model has had every row that is free to go to the fleet."""
        version = self.data_version
        return version is not None and version.rows is self._learned and not self.ready


def _appended_id(salt: bytes, dataset: Dataset, appended: RowHashes) -> int:
    """It does not depend on the batches that the rows came in, so a restart finds it again."""
    hashes, table = dataset.hashes, dataset.table
    splits = [
        None if rows is None else hashes[rows].sum() for rows in (dataset.train, dataset.test)
    ]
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
