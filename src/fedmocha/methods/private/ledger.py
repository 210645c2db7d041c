"""What a device has spent, and on which rows. It is stored before anything is sent."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fedmocha.core.arrays import Indices, Singles
from fedmocha.core.snapshot import Snapshot, nest, unnest
from fedmocha.data.row_hashes import RowHashes, pairing, row_hashes
from fedmocha.data.table import Table
from fedmocha.methods.private.budget import CENTRE, Budget
from fedmocha.methods.private.declared import Declared, Protected
from fedmocha.methods.private.spent import SpentRows

_VALUES = ("window", "number", "terms", "spent")
_NEW_VALUES = ("introduced", "carried", "scored")  # Since format 2.
_ROW_ARRAYS = ("spent", "slots", "withheld", "watched", "cells", "vouched_for")


@dataclass(frozen=True, eq=False)
class Ledger:
    """Only the last batch is open. Nothing more is ever sent of the rows of an earlier one."""

    window: str | None = None
    """That all of its batches were cut by; None before the first."""
    number: int = -1
    terms: str = ""
    """A digest of the problem that the batch serves."""
    budget: Budget = field(default=Budget(0.0, 0.0))
    spent: float = 0.0
    """The share of it."""
    batch: RowHashes = field(default_factory=lambda: np.empty(0, np.uint64))
    carried: int = 0
    """So many of those, at the start, have had the first step in an earlier batch."""
    sent: dict[int, Singles] = field(default_factory=dict)
    """By step."""
    rows: SpentRows = field(default_factory=SpentRows)
    introduced: bool = False
    """A fleet that knows the device's name may know it from this very ledger."""
    scored: bool = False
    """The batch keeps a share of its budget for a score."""

    def opened(self, number: int, terms: str, budget: Budget, rows: Protected, carry: bool) -> Self:
        """With a batch of the rows that are new. If the last had only its first step, its rows can
        be carried over for the others: each row is still in each step once."""
        spent, new = self.rows.spend(rows)
        alike = (terms, budget) == (self.terms, self.budget)
        carried = self.batch if carry and alike and set(self.sent) == {CENTRE} else self.batch[:0]
        return replace(
            self,
            window=rows.rows.window,
            number=number,
            terms=terms,
            budget=budget,
            spent=0.0,
            batch=np.concatenate([carried, rows.hashes[new]]),
            carried=len(carried),
            sent={},
            scored=True,
            rows=spent,
        )

    def members(self, rows: Protected, step: int) -> Indices:
        """Where the rows are now that this step of the open batch is over."""
        batch = self.batch[self.carried :] if step == CENTRE else self.batch
        return np.flatnonzero(pairing(batch, rows.hashes) >= 0)

    def after(self, step: int, values: Singles, share: float) -> Self:
        return replace(self, sent=self.sent | {step: values}, spent=self.spent + share)

    def snapshot(self) -> Snapshot:
        values = {name: getattr(self, name) for name in _VALUES} | {"budget": list(self.budget)}
        values |= {name: getattr(self, name) for name in _NEW_VALUES}
        values["inherited"] = self.rows.inherited
        rows = nest("rows", {name: getattr(self.rows, name) for name in _ROW_ARRAYS})
        sent = nest("sent", {str(step): each for step, each in self.sent.items()})
        return Snapshot(values, {"batch": self.batch} | rows | sent)

    @classmethod
    def restore(cls, saved: Snapshot) -> Self:
        values: dict[str, Any] = {name: saved.values[name] for name in _VALUES + _NEW_VALUES}
        return cls(
            **values,
            budget=Budget(*saved.values["budget"]),
            batch=saved.arrays["batch"],
            sent={int(step): each for step, each in unnest("sent", saved.arrays).items()},
            rows=SpentRows(**unnest("rows", saved.arrays), inherited=saved.values["inherited"]),
        )


Record = Callable[[Ledger], None]
"""Returns once the ledger will outlast a power cut."""


def is_format_1(saved: Snapshot) -> bool:
    return "closed" in saved.arrays


def migrated(saved: Snapshot, table: Table | None, positive: str | None) -> Snapshot:
    """Format 1 knew a row by its cells as the file spelled them, and a window by its slot. It took
    any row among the first `seen` for an old one."""
    window, batch = saved.values["window"] or "", saved.arrays["batch"]
    earlier = np.concatenate([saved.arrays["closed"], batch])
    spent = SpentRows(inherited=len(earlier) > 0)
    if table is not None:
        table = table.whole(None) if table.whole else table
        rows = Declared(table, window, positive).protect(table)
        hashes = (
            rows.slots if window else row_hashes(table, spelling=str)[rows.origins.astype(np.intp)]
        )
        known = pairing(earlier, hashes) >= 0
        old = known if window else known | (rows.origins < saved.values["seen"])
        gone = earlier[pairing(hashes, earlier) < 0]
        unlike_any = np.full((len(gone), rows.cells.shape[1]), np.inf, np.float32)
        batch = rows.hashes[pairing(batch, hashes) >= 0]
        spent = SpentRows(
            spent=rows.hashes[known],
            slots=earlier if window else earlier[:0],
            withheld=rows.hashes[old & ~known],
            watched=np.concatenate([rows.hashes[old], gone]),
            cells=np.concatenate([rows.cells[old], unlike_any]),
        )
    present = Ledger(batch=batch, rows=spent, introduced=True).snapshot()
    kept = {name: saved.values[name] for name in (*_VALUES, "budget")}
    return Snapshot(present.values | kept, dict(saved.arrays) | present.arrays)
