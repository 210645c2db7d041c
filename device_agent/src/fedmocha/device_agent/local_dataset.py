"""A device's newest rows, and the version of them that the fleet trains on.

A data version is frozen until the coordinator asks for the next, so that rounds have one problem to
solve, and so that the rows which have come since are ones that no model has seen.

The next version is made in one of two ways. `append` adds a few rows that fit the schema to the
present one, at a cost in proportion to them. `rebuild` prepares all rows anew, for a new summary.
"""

import numpy as np

from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.snapshot import Snapshot
from fedmocha.data.row_hashes import NO_HASHES, RowHashes, diff, pairing, starts_with
from fedmocha.data.table import Table
from fedmocha.device_agent.appending import needs_summary
from fedmocha.device_agent.data_version import DataVersion, HashedRows
from fedmocha.device_agent.dataset import Dataset, rows_for
from fedmocha.device_agent.disclosures import Disclosures
from fedmocha.device_agent.version_maker import VersionMaker
from fedmocha.preprocessing.summary import fingerprint
from fedmocha.preprocessing.transform import Transform
from fedmocha.preprocessing.windows import training_windows
from fedmocha.protocol.outline import Welcome
from fedmocha.tables.pieces import Appended, as_read, as_table

MOST_APPENDED = 0.1
"""Of the rows of the last summary, the share that may be appended without another."""
_MOST_BATCHES = 1024  # Beyond these, the batches that have come are joined into one table.
_MOST_WITHHELD = 200


class LocalDataset:
    def __init__(
        self,
        name: str,
        salt: bytes,
        min_rows: int,
        disclosures: Disclosures,
        saved: Snapshot | None,
    ) -> None:
        known = saved.arrays.get("known", NO_HASHES) if saved else NO_HASHES
        self.maker = VersionMaker(name, salt, min_rows, disclosures, known)
        self._salt, self._min_rows = salt, min_rows
        self._summarised: int = saved.values.get("summarised", 0) if saved else 0
        """If the last of the known rows had been appended, the number of the others."""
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
            newest = self._rows_of(whole) if self.maker.welcome else None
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
        self._newest = self._rows_of(table)
        if pieces:
            self._newest.hashes = pieces.hashes
        if isinstance(self.table, Appended):
            self.version = fingerprint(table, self._salt)
        return self._newest

    def _rows_of(self, table: Table) -> HashedRows:
        welcome = self.maker.welcome
        assert welcome is not None
        if len(rows := rows_for(table, welcome)):
            return HashedRows(rows)
        if not self._min_rows:
            raise rows.error(
                f"no stretch of rows with one label and no gap fills a window of "
                f"{welcome.window}: give a shorter `window=`"
            )
        return HashedRows(training_windows(table, welcome.window, "auto", short=True), short=True)

    @property
    def waiting(self) -> int:
        """How many rows have come since the data version was made."""
        version, newest = self.data_version, self._newest
        return newest.count_after(version.rows) if version and newest else 0

    def waiting_rows(self) -> Table | None:
        return self._newest.last(count) if self._newest and (count := self.waiting) else None

    def has(self, rows: RowHashes) -> bool:
        hashes = self._newest.hashes if self._newest else NO_HASHES
        return bool((pairing(hashes[np.isin(hashes, rows)], rows) >= 0).all())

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
        if version is None or version.held_back:
            return True
        if (enough := self.maker.are_enough(self._added_to(version), version)) is not None:
            return enough
        return self.maker.differ(self._joined(), self.version, version)

    def _added_to(self, version: DataVersion) -> RowHashes:
        """The newest rows that follow the version's; none if anything else has changed."""
        hashes = self._newest.hashes if self._newest else NO_HASHES
        if starts_with(hashes, version.rows.hashes):
            return hashes[len(version.rows) :]
        return NO_HASHES

    # The data version

    def prepare_for(self, welcome: Welcome) -> None:
        """Have a data version that suits the job, if there are any rows."""
        if not (self.maker.welcome and Dataset.alike(self.maker.welcome, welcome)):
            self.data_version = self._accepted = self._newest = self._ready = None
            self._refused = False
        self.maker.prepare_for(welcome)
        if self.data_version is None and not (self._refused or self._resume()):
            self.rebuild()

    def _resume(self) -> bool:
        """After a restart, put a version that had appended rows together in the same way."""
        summarised, self._summarised = self._summarised, 0
        if not summarised or self.table is None:
            return False
        newest = self._joined()
        if not starts_with(newest.hashes, self.maker.known):
            return False
        first = HashedRows(as_read(newest.table.take(slice(summarised))))
        version = self._version_of(first)
        if version.held_back or len(version.rows) != summarised:
            return False
        added = as_read(newest.table.take(slice(summarised, len(self.maker.known))))
        rows = newest if len(newest) == len(self.maker.known) else first.plus(added)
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
        if extended := self.maker.extend(version, batch, rows):
            self.data_version, self._ready = extended, None
        return extended

    def rebuild(self, *, withhold: bool = False) -> None:
        """Make the next data version from all of the rows. With `withhold`, it leaves out some that
        the model has not seen, on which that can be compared with its successor."""
        if self.table is None or self.maker.welcome is None:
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
        self.data_version = self.maker.build(
            newest, end, self.version, self._last, continues=continues
        )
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
            self.data_version, self._ready = self._version_of(rows), None
        if self._accepted is version:
            self._accepted = self.data_version
        return True

    def _version_of(self, rows: HashedRows) -> DataVersion:
        """Of earlier rows than the newest."""
        id = fingerprint(rows.table, self._salt)
        return self.maker.build(rows, len(rows), id, self._last, continues=True)

    @property
    def _last(self) -> DataVersion | None:
        """The last version that anything may have been sent of."""
        version = self.data_version
        return version if version and not version.held_back else self._accepted

    # What the fleet has made of it

    def confirm(self) -> None:
        """The fleet has taken the data version."""
        self._accepted, self.maker.known = self.data_version, NO_HASHES

    @property
    def known(self) -> RowHashes:
        """The rows that the fleet has."""
        return self._accepted.rows.hashes if self._accepted else self.maker.known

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
