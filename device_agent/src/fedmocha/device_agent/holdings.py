"""A device's newest rows, and the edition of them that the fleet trains on.

An edition stands still until the coordinator asks for the next, so that rounds have one problem to
solve, and so that the rows which have come since are ones that no model has seen.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.marks import Descent, Marks, descent, marks_of
from fedmocha.core.outline import Welcome
from fedmocha.core.summary import fingerprint
from fedmocha.core.table import Table
from fedmocha.core.windows import training_windows
from fedmocha.device_agent.dataset import Dataset, rows_for

_NO_MARKS = np.empty(0, np.uint64)
_MOST_WITHHELD = 200


@dataclass(frozen=True, eq=False)
class Stock:
    """Rows as a job counts them, which may be windows."""

    rows: Table
    version: int
    short: bool = False
    """They are not even one whole window."""

    @cached_property
    def marks(self) -> Marks:
        return marks_of(self.rows)


@dataclass(frozen=True, eq=False, slots=True)
class Edition:
    stock: Stock
    dataset: Dataset
    held_back: bool
    continues: bool
    """Most of the edition before it is still there."""


class Holdings:
    def __init__(self, name: str, salt: bytes, min_rows: int, known: Marks = _NO_MARKS) -> None:
        """`known` are the rows that the fleet had before a restart."""
        self._name, self._salt, self._min_rows, self._known = name, salt, min_rows, known
        self.table: Table | None = None
        self.version = 0
        """Of that table."""
        self.edition: Edition | None = None
        self._sound: Edition | None = None
        """The last that the fleet has taken."""
        self._welcome: Welcome | None = None
        self._newest: Stock | None = None
        self._learned: Stock | None = None
        """What the device's model may have seen."""
        self._refused: Stock | None = None

    @property
    def known(self) -> Marks:
        return self._sound.stock.marks if self._sound else self._known

    @property
    def has_fallback(self) -> bool:
        return self._sound is not None and self.edition is not self._sound

    @property
    def learned(self) -> bool:
        """Whether the model has had every row that is free to go to the fleet."""
        edition = self.edition
        return edition is not None and edition.stock is self._learned and not self.ready

    def replace(self, table: Table) -> Table | None:
        """Returns the rows that have arrived, if any have. After an error, nothing has changed."""
        version = fingerprint(table, self._salt)
        if self.table is not None and version == self.version:
            return None
        before, welcome = self._newest, self._welcome
        after = self._stock(table, version, welcome) if welcome else None
        self.table, self.version, self._newest = table, version, after
        return _after(before, after) if before and after else None

    def settle(self, welcome: Welcome) -> None:
        """Have an edition that suits the job, if there are any rows."""
        if not (self._welcome and Dataset.alike(self._welcome, welcome)):
            self.edition = self._sound = self._newest = None
        self._welcome = welcome
        if self.edition is None and not self._is_refused:
            self.take_in(withhold=False)

    def take_in(self, *, withhold: bool) -> None:
        """Make the next edition. With `withhold`, it leaves out some rows that the model has not
        seen, on which that can be compared with its successor."""
        if self.table is None or self._welcome is None:
            return
        newest = self._newest = self._newest or self._stock(self.table, self.version, self._welcome)
        self._refused, end, continues = newest, len(newest.rows), False
        if len(known := self.known):
            found = descent(known, newest.marks)
            continues = 2 * int((found.sources >= 0).sum()) >= len(known)
            if withhold and self._learned and (unseen := _after(self._learned, newest)):
                spare = min(len(unseen) // 4, _MOST_WITHHELD, end - self._min_rows)
                end -= spare if spare >= FEWEST_ROWS else 0
            if self._too_few(found, end):
                end = found.known
                if self._sound:
                    self.edition, self._refused = self._sound, None
                    return
        if end < len(newest.rows):
            rows = newest.rows.take(slice(end))
            newest = Stock(rows, fingerprint(rows, self._salt))
        dataset = Dataset(newest.rows, self._welcome, self._min_rows, self._name)
        self.edition = Edition(newest, dataset, newest.short or end < self._min_rows, continues)
        self._refused = None

    def confirm(self) -> None:
        """The fleet has taken the edition."""
        self._sound, self._known = self.edition, _NO_MARKS

    def fall_back(self) -> None:
        """The newest rows are of no use, until they change again."""
        self.edition, self._refused = self._sound, self._newest

    def note_model(self) -> None:
        self._learned = self.edition.stock if self.edition else None

    @property
    def _is_refused(self) -> bool:
        return self._newest is not None and self._newest is self._refused

    @property
    def ready(self) -> bool:
        """Whether there is a next edition to be made."""
        newest, edition = self._newest, self.edition
        if newest is None or self._is_refused:
            return False
        if edition is None or edition.held_back or edition.stock is newest:
            return edition is None or edition.stock is not newest
        return not self._too_few(descent(edition.stock.marks, newest.marks), len(newest.rows))

    def waiting(self) -> Table | None:
        """The rows that have come since the edition was made."""
        return _after(self.edition.stock, self._newest) if self.edition and self._newest else None

    def _too_few(self, found: Descent, end: int) -> bool:
        """Two editions that are a row or two apart would give those rows away."""
        least = min(FEWEST_ROWS, max(self._min_rows, 1))
        return found.appended and found.known >= self._min_rows and abs(end - found.known) < least

    def _stock(self, table: Table, version: int, welcome: Welcome) -> Stock:
        if len(rows := rows_for(table, welcome)):
            return Stock(rows, version)
        if not self._min_rows:
            raise rows.error(
                f"no stretch of rows with one label and no gap fills a window of "
                f"{welcome.window}: give a shorter `window=`"
            )
        return Stock(training_windows(table, welcome.window, "auto", short=True), version, True)


def _after(before: Stock, after: Stock) -> Table | None:
    """The rows that follow all of those before."""
    if before is after:
        return None
    known = descent(before.marks, after.marks).known
    # Windows with no match may only be cut at other places.
    if known == len(after.rows) or (not known and after.rows.window):
        return None
    return after.rows.take(slice(known, None))
