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
        self.rows: HashedRows | None = None
        """That table's rows or windows, once the job is known."""
        self._span: tuple[int, int] | None = None
        """Where those start and end that are to be trained on, unless that is all of them."""
        self._narrowed: HashedRows | None = None
        self._refused = False
        """They are of no use, until they change again."""
        self._ready: bool | None = None
        """Kept until the rows or the data version change."""
        self.data_version: DataVersion | None = None
        self._accepted: DataVersion | None = None
        """The last that the fleet has taken."""
        self._fell_back = False
        """The coordinator may hold a summary of other rows than that version's."""
        self._answered: HashedRows | None = None
        """The rows that the fleet last sent a model of."""

    # The newest rows

    def replace(self, table: Table | Appended) -> None:
        """After an error, nothing has changed."""
        before = self.rows
        if before and isinstance(table, Appended) and self._can_add(table, before):
            version = hash((self.version, len(table))) % 2**63
            rows: HashedRows | None = before.plus(table.rows)
            if self._narrowed and self._span and self._span[1] == len(before):
                self._narrowed = self._narrowed.plus(table.rows)
                self._span = self._span[0], len(before) + len(table.rows)
            else:
                self._span = self._narrowed = None
        else:
            version = fingerprint(whole := as_table(table), self._salt)
            if self.table is not None and version == self.version:
                self.table = table
                return
            rows = self._rows_of(whole) if self.maker.welcome else None
            self._span = self._narrowed = None
        self.table, self.version, self.rows = table, version, rows
        self._refused, self._ready = False, None

    def narrow(self, start: int, end: int) -> None:
        """Train on these rows alone, until the rows next change. Those after them wait."""
        assert self.rows is not None
        end = max(end, min(start + self._min_rows, len(self.rows)))
        span = None if (start, end) == (0, len(self.rows)) else (start, end)
        if span != self._span:
            self._span, self._narrowed = span, span and self.rows.span(*span)
            self._refused, self._ready = False, None

    @property
    def _newest(self) -> HashedRows | None:
        """The rows that the next data version is to have."""
        return self._narrowed or self.rows

    @property
    def _newest_id(self) -> int:
        return hash((self.version, self._span)) % 2**63 if self._span else self.version

    def _can_add(self, table: Appended, newest: HashedRows) -> bool:
        """Whether the new rows can be put beside the others. Windows must be cut again."""
        follows = table.earlier is self.table
        return follows and not newest.table.is_derived and len(newest.batches) < _MOST_BATCHES

    def _joined(self) -> HashedRows:
        """The rows of the next data version, as one table."""
        assert self.table is not None
        if (pieces := self.rows) is None or pieces.batches:
            table = as_table(self.table)
            self.rows = self._rows_of(table)
            if pieces:
                self.rows.hashes = pieces.hashes
            if isinstance(self.table, Appended):
                self.version = fingerprint(table, self._salt)
        assert self.rows is not None
        if self._span and self._narrowed and self._narrowed.batches:
            self._narrowed = self.rows.span(*self._span)
        return self._narrowed or self.rows

    def _rows_of(self, table: Table) -> HashedRows:
        welcome = self.maker.welcome
        assert welcome is not None
        if not len(table):  # They have been erased by order.
            return HashedRows(table, short=True)
        if len(rows := rows_for(table, welcome)):
            return HashedRows(rows)
        if welcome.forecast:  # Its history is too short, or too flat, so far.
            return HashedRows(rows, short=True)
        if not self._min_rows:
            raise rows.error(
                f"no stretch of rows with one label and no gap fills a window of "
                f"{welcome.window}: give a shorter `window=`"
            )
        return HashedRows(training_windows(table, welcome.window, "auto", short=True), short=True)

    @property
    def waiting(self) -> int:
        """How many rows follow those of the data version."""
        version, newest = self.data_version, self._newest
        if not (version and newest):
            return 0
        return newest.count_after(version.rows) + self._left_out

    @property
    def _left_out(self) -> int:
        """Of the newest rows, by `narrow`."""
        return len(self.rows) - self._span[1] if self.rows and self._span else 0

    def has(self, rows: RowHashes) -> bool:
        hashes = self.rows.hashes if self.rows else NO_HASHES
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
        return self.maker.differ(self._joined(), self._newest_id, version)

    def _added_to(self, version: DataVersion) -> RowHashes:
        """The newest rows that follow the version's; none if anything else has changed."""
        hashes = self._newest.hashes if self._newest else NO_HASHES
        if starts_with(hashes, version.rows.hashes):
            return hashes[len(version.rows) :]
        return NO_HASHES

    # The data version

    def read_for(self, welcome: Welcome) -> None:
        """Have the `rows` as the job counts them, if there are any."""
        if not (self.maker.welcome and Dataset.alike(self.maker.welcome, welcome)):
            self.data_version = self._accepted = self.rows = self._ready = None
            self._refused, self._span, self._narrowed = False, None, None
        self.maker.prepare_for(welcome)
        if self.rows is None and self.table is not None and not self._refused:
            self._joined()

    def prepare(self) -> None:
        """Have a data version of them."""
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
        if (
            version.held_back
            or newest.table.is_derived
            or not len(added := self._added_to(version))
        ):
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

    def rebuild(self, *, withhold: int = 0) -> None:
        """Make the next data version from all of the rows, but for so many of the newest."""
        if self.table is None or self.maker.welcome is None:
            return
        newest, continues = self._joined(), False
        end = len(newest)
        if len(known := self.known):
            continues = 2 * int((diff(known, newest.hashes).sources >= 0).sum()) >= len(known)
        if not self._left_out:
            spare = min(withhold, end - max(self._min_rows, 1))
            end -= spare if spare >= FEWEST_ROWS else 0
        self._refused, self._ready = True, None  # If it fails, these rows are not tried again.
        self.data_version = self.maker.build(
            newest, end, self._newest_id, self._last, continues=continues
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
        versions = self.data_version, self._accepted
        return next((each for each in versions if each and not each.held_back), None)

    # What the fleet has made of it

    def confirm(self) -> None:
        """The fleet has taken the data version."""
        self._accepted, self.maker.known = self.data_version, NO_HASHES

    @property
    def known(self) -> RowHashes:
        """The rows that the fleet has."""
        return self._accepted.rows.hashes if self._accepted else self.maker.known

    def forget(self) -> None:
        """Rows have been erased by order, so there is no going back to a version that has them."""
        self._accepted = None

    @property
    def has_fallback(self) -> bool:
        return self._accepted is not None and self.data_version is not self._accepted

    def fall_back(self) -> None:
        """The newest rows are of no use, until they change again."""
        self.data_version, self._ready = self._accepted, None
        self._refused = self._fell_back = True

    def note_model(self) -> None:
        self._answered = self.data_version.rows if self.data_version else None

    @property
    def learned(self) -> bool:
        """Whether the fleet has sent a model of every row that is free to go to it."""
        version = self.data_version
        return version is not None and version.rows is self._answered and not self.ready
