"""Which rows a private device has spent, and which of its present rows it can tell to be new.

A row that it does not recognise may still be an old one: edited, rounded or exported once more. So
each row that has gone missing withholds the one that looks like it or stands in its place, and
repeats of old rows are withheld too. Where many are missing, no row is taken for new until the
device's owner vouches for it.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fedmocha.core.arrays import Indices, Mask, Singles
from fedmocha.data.row_hashes import RowHashes, pairing
from fedmocha.methods.private.declared import Protected
from fedmocha.methods.private.resemblance import look_alikes, repeats

# With more rows missing than both of these, the table has been written anew.
_FEW_MISSING, _FEW_MISSING_SHARE = 5, 0.1


def _no_marks() -> RowHashes:
    return np.empty(0, np.uint64)


@dataclass(frozen=True, eq=False)
class SpentRows:
    spent: RowHashes = field(default_factory=_no_marks)
    """Of every batch, the open one included."""
    slots: RowHashes = field(default_factory=_no_marks)
    """Of the spent windows. A row that comes late changes its window, and not its slot."""
    withheld: RowHashes = field(default_factory=_no_marks)
    """Rows that may be spent ones in another form."""
    watched: RowHashes = field(default_factory=_no_marks)
    """The rows of either kind that the table is expected to have, in its order."""
    cells: Singles = field(default_factory=lambda: np.empty((0, 0), np.float32))
    """Of the watched rows; infinite where they are not known."""
    vouched_for: RowHashes = field(default_factory=_no_marks)
    """Rows that are new on the owner's word, whatever they look like, until the next batch."""
    inherited: bool = False
    """The device has taken over a name, without the ledger that went with it."""

    def doubt(self, rows: Protected) -> str:
        """Why no row can be told to be new, if that is so."""
        if self.inherited:
            return "a device of this name has taken part before, and its ledger is not here"
        missing = len(self._missing(rows))
        other_columns = missing and self.cells.shape[1] != rows.cells.shape[1]
        if other_columns or missing > max(_FEW_MISSING, _FEW_MISSING_SHARE * len(self.watched)):
            return f"{missing:,} of the {len(self.watched):,} that it had are gone or have changed"
        return ""

    def spend(self, rows: Protected) -> tuple[Self, Indices]:
        """With the new rows spent, and the positions of those."""
        unknown, missing = self.unknown(rows), self._missing(rows)
        new, awaited = unknown.copy(), missing[:0]
        if self.doubt(rows):
            new[:] = False
            # A file that is only half rewritten has yet to bring the rest of them.
            awaited = missing[np.count_nonzero(pairing(self.watched, rows.hashes) < 0) :]
        elif len(self.watched):
            new[self._stand_ins(rows, missing, unknown)] = False
            new[new] = ~repeats(self._known_cells(rows), rows.cells[new])
        new[unknown] |= pairing(self.vouched_for, rows.hashes[unknown]) >= 0
        if len(rows.slots):
            new &= ~np.isin(rows.slots, self.slots)
        cells = np.full((len(awaited), rows.cells.shape[1]), np.inf, np.float32)
        after = replace(
            self,
            spent=np.concatenate([self.spent, rows.hashes[new]]),
            slots=np.concatenate([self.slots, rows.slots[new[: len(rows.slots)]]]),
            withheld=np.concatenate([self.withheld, rows.hashes[unknown & ~new]]),
            watched=np.concatenate([rows.hashes, self.watched[awaited]]),
            cells=np.concatenate([rows.cells, cells]),
            vouched_for=_no_marks(),
        )
        return after, np.flatnonzero(new)

    def vouched(self, rows: Protected, last: int | None) -> tuple[Self, int]:
        """So many of the last rows are new, even if they equal spent ones, and no other is. With
        None, those are new that are not known to be spent. Also returns how many that makes."""
        count = len(rows.hashes)
        if last is None:
            new = pairing(self.spent, rows.hashes) < 0
        else:
            new = np.arange(count) >= count - last
        old = rows.hashes[~new]

        spent = self.spent[(pairing(old, self.spent) >= 0) | ~np.isin(self.spent, rows.hashes[new])]
        unspent = old[pairing(spent, old) < 0]
        withheld = self.withheld[~np.isin(self.withheld, rows.hashes)]
        after = replace(
            self,
            spent=spent,
            withheld=np.concatenate([withheld, unspent]),
            watched=old,
            cells=rows.cells[~new],
            vouched_for=rows.hashes[new],
            inherited=False,
        )
        return after, int(new.sum())

    def unwatched(self, gone: RowHashes) -> Self:
        """These rows have left for a known reason, so no other can be one of them, edited."""
        stay = pairing(gone, self.watched) < 0
        return replace(self, watched=self.watched[stay], cells=self.cells[stay])

    def _known_cells(self, rows: Protected) -> Singles:
        """Those that were erased are taken from the table again, if it still has their rows."""
        cells, places = self.cells.copy(), pairing(rows.hashes, self.watched)
        if (places >= 0).any():
            cells[places >= 0] = rows.cells[places[places >= 0]]
        return np.asarray(cells[np.isfinite(cells[:, -1])])

    def unknown(self, rows: Protected) -> Mask:
        return pairing(np.concatenate([self.spent, self.withheld]), rows.hashes) < 0

    def _missing(self, rows: Protected) -> Indices:
        """As positions among the watched rows."""
        return np.flatnonzero(pairing(rows.hashes, self.watched) < 0)

    def _stand_ins(self, rows: Protected, missing: Indices, unknown: Mask) -> Indices:
        """For each missing row, the unknown one that it may have become, if there is any."""
        candidates = np.flatnonzero(unknown)
        likes = look_alikes(self.cells[missing], rows.cells[candidates])
        found, missing = candidates[likes[likes >= 0]], missing[likes < 0]
        # A row's place is that of the last row before it which is still there. What follows the
        # last of those has been appended.
        sources = pairing(self.watched, rows.hashes)
        kept = np.flatnonzero(sources >= 0)
        candidates = np.setdiff1d(candidates[candidates < kept.max(initial=-1)], found)
        places = np.append(-1, sources[kept])[kept.searchsorted(candidates)]
        survivors = np.sort(sources[kept])
        vacated = np.append(-1, survivors)[survivors.searchsorted(missing)]
        in_place = pairing(vacated.astype(np.uint64), places.astype(np.uint64)) >= 0
        return np.concatenate([found, candidates[in_place]])
