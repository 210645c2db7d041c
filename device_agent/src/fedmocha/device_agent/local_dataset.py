"""A device's newest rows, and the edition of them that the fleet trains on.

An edition stands still until the coordinator asks for the next, so that rounds have one problem to
solve, and so that the rows which have come since are ones that no model has seen.
"""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.data.row_hashes import RowHashes, diff, pairing, row_hashes
from fedmocha.data.table import Table
from fedmocha.device_agent.dataset import Dataset, rows_for
from fedmocha.device_agent.disclosures import ALL_ROWS, Disclosures, Selection
from fedmocha.preprocessing.cover import Cover
from fedmocha.preprocessing.summary import fingerprint
from fedmocha.preprocessing.windows import training_windows
from fedmocha.protocol.outline import Welcome

_NO_HASHES = np.empty(0, np.uint64)
_MOST_WITHHELD = 200
_SCORED = "scored rows"


@dataclass(frozen=True, eq=False)
class HashedRows:
    """Rows as a job counts them, which may be windows."""

    rows: Table
    version: int
    short: bool = False
    """They are not even one whole window."""

    @cached_property
    def hashes(self) -> RowHashes:
        return row_hashes(self.rows)


@dataclass(frozen=True, eq=False, slots=True)
class DataVersion:
    stock: HashedRows
    dataset: Dataset
    held_back: bool
    continues: bool
    """Most of the edition before it is still there."""
    sets: Mapping[str, RowHashes] = field(default_factory=dict)
    """Its rows, and those that fill each column, as `Disclosures` has them."""
    splits: Mapping[str, RowHashes] = field(default_factory=dict)
    """Likewise its training and its test rows."""


class LocalDataset:
    def __init__(
        self,
        name: str,
        salt: bytes,
        min_rows: int,
        disclosures: Disclosures,
        known: RowHashes = _NO_HASHES,
    ) -> None:
        """`known` are the rows that the fleet had before a restart."""
        self._name, self._salt, self._min_rows, self._known = name, salt, min_rows, known
        self._disclosures, self._fewest = disclosures, min(FEWEST_ROWS, max(min_rows, 1))
        self.table: Table | None = None
        self.version = 0
        """Of that table."""
        self.data_version: DataVersion | None = None
        self._sound: DataVersion | None = None
        """The last that the fleet has taken."""
        self._welcome: Welcome | None = None
        self._newest: HashedRows | None = None
        self._learned: HashedRows | None = None
        """What the device's model may have seen."""
        self._refused: HashedRows | None = None
        self._declined: HashedRows | None = None
        """It has too little that is new to make an edition."""
        self._offered: tuple[HashedRows, DataVersion] | None = None
        """The last that `ready` was worked out for."""

    @property
    def known(self) -> RowHashes:
        return self._sound.stock.hashes if self._sound else self._known

    @property
    def has_fallback(self) -> bool:
        return self._sound is not None and self.data_version is not self._sound

    @property
    def learned(self) -> bool:
        """Whether the model has had every row that is free to go to the fleet."""
        data_version = self.data_version
        return data_version is not None and data_version.stock is self._learned and not self.ready

    def replace(self, table: Table) -> Table | None:
        """Returns the rows that have arrived, if any have. After an error, nothing has changed."""
        version = fingerprint(table, self._salt)
        if self.table is not None and version == self.version:
            return None
        before, welcome = self._newest, self._welcome
        after = self._stock(table, version, welcome) if welcome else None
        self.table, self.version, self._newest = table, version, after
        return _after(before, after) if before and after else None

    def prepare_for(self, welcome: Welcome) -> None:
        """Have an edition that suits the job, if there are any rows."""
        if not (self._welcome and Dataset.alike(self._welcome, welcome)):
            self.data_version = self._sound = self._newest = None
        self._welcome = welcome
        if welcome.returning and self._fewest > 1 and not (self._disclosures or len(self._known)):
            # Its first summary was sent from a state folder that is lost.
            self._disclosures.note({ALL_ROWS: _NO_HASHES})
        if self.data_version is None and not self._is_refused:
            self.take_in(withhold=False)

    def take_in(self, *, withhold: bool) -> None:
        """Make the next edition. With `withhold`, it leaves out some rows that the model has not
        seen, on which that can be compared with its successor."""
        if self.table is None or self._welcome is None:
            return
        newest = self._newest = self._newest or self._stock(self.table, self.version, self._welcome)
        self._refused, self._declined = newest, None
        end, continues = len(newest.rows), False
        if len(known := self.known):
            continues = 2 * int((diff(known, newest.hashes).sources >= 0).sum()) >= len(known)
            if withhold and self._learned and (unseen := _after(self._learned, newest)):
                spare = min(len(unseen) // 4, _MOST_WITHHELD, end - self._min_rows)
                end -= spare if spare >= FEWEST_ROWS else 0
        if self._fewest > 1 and not newest.short:
            self.data_version = self._covered_data_version(newest, end, continues)
        else:
            rows = newest.rows if end == len(newest.rows) else newest.rows.take(slice(end))
            self.data_version = self._data_version(newest, rows, rows, continues)
        self._refused = None

    def _data_version(
        self, newest: HashedRows, rows: Table, shown: Table, continues: bool
    ) -> DataVersion:
        """`shown` are the same rows, without any cells that are to wait."""
        assert self._welcome is not None
        stock = newest if shown is newest.rows else HashedRows(rows, fingerprint(shown, self._salt))
        dataset = Dataset(shown, self._welcome, self._min_rows, self._name)
        return DataVersion(stock, dataset, stock.short or len(rows) < self._min_rows, continues)

    def _covered_data_version(self, newest: HashedRows, end: int, continues: bool) -> DataVersion:
        """Of as much as can be used without being nearly the same as an earlier edition."""
        selection, last = self._selection(newest), self._last
        keep = selection.rows(end)
        if keep.sum() >= self._min_rows:
            shown, sets = selection.cells(keep)
            if last and _same_sets(sets, last.sets):
                # Rows that are withheld are to be offered again.
                self._declined = newest if end == len(newest.rows) else None
                return last
            rows = newest.rows if keep.all() else newest.rows.take(np.flatnonzero(keep))
            data_version = self._data_version(newest, rows, shown, continues)
            if splits := _split(data_version, selection, self._fewest):
                first = all(self._disclosures.is_first(*each) for each in (sets | splits).items())
                secret = self._secret(data_version.stock.version)
                data_version.dataset.cover = Cover(self._fewest, secret, exact=first)
                self._disclosures.note(sets | splits)
                return replace(data_version, sets=sets, splits=splits)
        return replace(
            self._data_version(newest, newest.rows, newest.rows, continues), held_back=True
        )

    def _selection(self, newest: HashedRows) -> Selection:
        if len(self._known) and not self._disclosures:
            self._disclosures.adopt(newest.rows, newest.hashes, self._known)
        last = {**self._last.sets, **self._last.splits} if self._last else {ALL_ROWS: self._known}
        secret = self._secret(newest.version)
        return Selection(self._disclosures, newest.rows, newest.hashes, last, self._fewest, secret)

    @property
    def _last(self) -> DataVersion | None:
        """The last that anything may have been sent of."""
        return (
            self.data_version
            if self.data_version and not self.data_version.held_back
            else self._sound
        )

    @property
    def newest_cover(self) -> Cover:
        """For a figure of the rows that are waiting."""
        return Cover(self._fewest, self._secret(self.version), exact=self._fewest == 1)

    def _secret(self, version: int) -> int:
        return int.from_bytes(hmac.digest(self._salt, version.to_bytes(8), "sha256"))

    def has(self, rows: RowHashes) -> bool:
        return self._newest is not None and bool((pairing(self._newest.hashes, rows) >= 0).all())

    def may_score(self, rows: RowHashes) -> bool:
        """Whether their errors may be sent. Rows can arrive twice, as a file is written again."""
        allowed = self._fewest == 1 or self._disclosures.allows(_SCORED, rows, self._fewest)
        if allowed and self._fewest > 1:
            self._disclosures.note({_SCORED: rows}, continual=False)
        return allowed

    def confirm(self) -> None:
        """The fleet has taken the edition."""
        self._sound, self._known = self.data_version, _NO_HASHES

    def fall_back(self) -> None:
        """The newest rows are of no use, until they change again."""
        self.data_version, self._refused = self._sound, self._newest

    def note_model(self) -> None:
        self._learned = self.data_version.stock if self.data_version else None

    @property
    def _is_refused(self) -> bool:
        return self._newest is not None and self._newest is self._refused

    @property
    def ready(self) -> bool:
        """Whether there is a next edition to be made."""
        newest, data_version = self._newest, self.data_version
        if newest is None or self._is_refused:
            return False
        if data_version is None or data_version.held_back or data_version.stock is newest:
            return data_version is None or data_version.stock is not newest
        if self._fewest == 1:
            return True
        if newest is not self._declined and self._offered != (newest, data_version):
            selection = self._selection(newest)
            _, sets = selection.cells(selection.rows(len(newest.rows)))
            if _same_sets(sets, data_version.sets):
                self._declined = newest
            self._offered = newest, data_version
        return newest is not self._declined

    def waiting(self) -> Table | None:
        """The rows that have come since the edition was made."""
        return (
            _after(self.data_version.stock, self._newest)
            if self.data_version and self._newest
            else None
        )

    def _stock(self, table: Table, version: int, welcome: Welcome) -> HashedRows:
        if len(rows := rows_for(table, welcome)):
            return HashedRows(rows, version)
        if not self._min_rows:
            raise rows.error(
                f"no stretch of rows with one label and no gap fills a window of "
                f"{welcome.window}: give a shorter `window=`"
            )
        return HashedRows(
            training_windows(table, welcome.window, "auto", short=True), version, True
        )


def _same_sets(one: Mapping[str, RowHashes], other: Mapping[str, RowHashes]) -> bool:
    """A column that one of them does not name is filled by all of its rows."""
    sums = [
        [each.get(part, each[ALL_ROWS]).sum() for part in {**one, **other}] for each in (one, other)
    ]
    return sums[0] == sums[1]


def _split(data_version: DataVersion, selection: Selection, fewest: int) -> dict[str, RowHashes]:
    """Narrows the dataset's training and test rows to those that may be disclosed, and returns
    their sets; nothing if too few are left."""
    dataset, rows = data_version.dataset, np.arange(len(data_version.dataset.table))
    # The dataset's own marks change with the cells that wait.
    hashes = (
        data_version.stock.hashes if len(rows) == len(data_version.stock.rows) else dataset.hashes
    )
    train = np.ones(len(rows), bool) if dataset.train is None else np.isin(rows, dataset.train)
    test = np.isin(rows, () if dataset.test is None else dataset.test)
    train, test, sets = selection.split(hashes, train, test)
    if train.sum() < fewest:
        return {}
    dataset.train = None if train.all() else rows[train]
    dataset.test = rows[test] if test.any() else None
    return sets


def _after(before: HashedRows, after: HashedRows) -> Table | None:
    """The rows that follow all of those before."""
    if before is after:
        return None
    known = diff(before.hashes, after.hashes).known
    # Windows with no match may only be cut at other places.
    if known == len(after.rows) or (not known and after.rows.window):
        return None
    return after.rows.take(slice(known, None))
