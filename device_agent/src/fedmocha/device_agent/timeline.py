"""A device's rows in order of arrival, and which of them its model has been trained on."""

from typing import Any

import numpy as np

from fedmocha.data.table import Table
from fedmocha.device_agent.data_version import HashedRows, KnownRows

_BOOKMARK_ROWS = 16


class Timeline:
    """Rows are known by their hashes, so the counts hold when a file is cut or written again."""

    def __init__(self, rows: HashedRows, saved: dict[str, Any] | None = None) -> None:
        """Without what was `saved` before a restart, the model is taken to have seen every row."""
        saved = saved or {}
        self.rows = rows
        self._learned = _restored(saved.get("rows"), rows) or rows.known()
        """The rows as they were when the model was taken."""
        self._untrained: int = saved.get("unseen", 0)
        """The last so many of those were not in its training."""
        self._aside = _restored(saved.get("aside"), rows)
        """If the labels have changed their meaning, the rows from before that."""
        self._fullest = rows.known()
        """The rows as they were when the last new one came."""
        self._returning = _missing(saved.get("rows"), rows)
        """So many have gone while the device was stopped, and may be about to come back."""
        self.arrived = rows.count_after(self._learned)
        """Rows that have come since the model was taken, whether or not they are still there."""

    def __len__(self) -> int:
        return len(self.rows)

    def advance(self, rows: HashedRows) -> int:
        """Returns how many are new. Those that come back, as a file is written again, are not."""
        before, self.rows = self.rows, rows
        if count := min(rows.count_after(before), rows.count_after(self._fullest)):
            self._fullest, returned = rows.known(), min(count, self._returning)
            count, self._returning = count - returned, self._returning - returned
        self.arrived += count
        return count

    def note_model(self, untrained: int) -> None:
        self._learned, self._untrained, self.arrived = self.rows.known(), untrained, 0

    @property
    def unseen(self) -> int:
        """How many of the newest rows the model was not trained on."""
        return min(self.rows.count_after(self._learned) + self._untrained, len(self))

    @property
    def current(self) -> int:
        """How many of the newest rows have not been set aside."""
        return self.rows.count_after(self._aside) if self._aside else len(self)

    @property
    def has_set_aside(self) -> bool:
        return self._aside is not None

    def set_aside_all_but(self, count: int) -> None:
        self._aside = self.rows.known(len(self) - count)

    def take_all_back(self) -> None:
        self._aside = None

    def newest(self, count: int) -> Table:
        return self.rows.last(min(count, len(self)))

    def sample_before(self, count: int, most: int) -> Table | None:
        """Of the current rows, but for so many of the newest."""
        start, end = len(self) - self.current, len(self) - count
        return self.rows.sample(start, end, most) if start < end else None

    def sample_aside(self, most: int) -> Table | None:
        aside = len(self) - self.current
        return self.rows.sample(0, aside, most) if aside else None

    def to_json(self) -> dict[str, Any]:
        aside = self._aside and _bookmark(self._aside)
        return {"rows": _bookmark(self._fullest), "unseen": self.unseen, "aside": aside}


def _bookmark(rows: KnownRows) -> dict[str, Any]:
    """Enough to find where these rows end."""
    return {"count": len(rows.hashes), "last": rows.hashes[-_BOOKMARK_ROWS:].tolist()}


def _end_of(bookmark: dict[str, Any], rows: HashedRows) -> int | None:
    hashes, last = rows.hashes, np.array(bookmark["last"], np.uint64)
    for end in np.flatnonzero(hashes == last[-1:])[::-1].tolist() if len(last) else ():
        if np.array_equal(hashes[max(end + 1 - len(last), 0) : end + 1], last):
            return int(end) + 1
    return None


def _restored(bookmark: dict[str, Any] | None, rows: HashedRows) -> KnownRows | None:
    """If its last rows have changed or gone, as many of the first rows as there were."""
    return rows.known(_end_of(bookmark, rows) or bookmark["count"]) if bookmark else None


def _missing(bookmark: dict[str, Any] | None, rows: HashedRows) -> int:
    if not bookmark or _end_of(bookmark, rows):
        return 0
    return max(int(bookmark["count"]) - len(rows), 0)
