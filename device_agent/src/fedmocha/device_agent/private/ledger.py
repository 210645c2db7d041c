"""What a device has spent, and on which rows. It is stored before anything is sent."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fedmocha.core.arrays import Indices, Singles
from fedmocha.core.marks import Marks, marks_of, pairing
from fedmocha.core.privacy import Budget
from fedmocha.core.snapshot import Snapshot, nest, unnest
from fedmocha.core.table import Table
from fedmocha.device_agent.private.declared import Declared, Protected
from fedmocha.device_agent.private.spent import SpentRows

_VALUES = ("window", "number", "terms", "spent")
_ROW_ARRAYS = ("spent", "slots", "withheld", "watched", "cells")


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
    batch: Marks = field(default_factory=lambda: np.empty(0, np.uint64))
    sent: dict[int, Singles] = field(default_factory=dict)
    """By step."""
    rows: SpentRows = field(default_factory=SpentRows)
    introduced: bool = False
    """A fleet that knows the device's name may know it from this very ledger."""

    def opened(self, number: int, terms: str, budget: Budget, rows: Protected) -> Self:
        """With a batch of the rows that are new."""
        spent, new = self.rows.spend(rows)
        window = rows.rows.window
        return type(self)(window, number, terms, budget, 0.0, rows.marks[new], {}, spent, True)

    def members(self, rows: Protected) -> Indices:
        """Where the open batch's rows are now."""
        return np.flatnonzero(pairing(self.batch, rows.marks) >= 0)

    def after(self, step: int, values: Singles, share: float) -> Self:
        return replace(self, sent=self.sent | {step: values}, spent=self.spent + share)

    def snapshot(self) -> Snapshot:
        values = {name: getattr(self, name) for name in _VALUES} | {"budget": list(self.budget)}
        values |= {"introduced": self.introduced, "inherited": self.rows.inherited}
        rows = nest("rows", {name: getattr(self.rows, name) for name in _ROW_ARRAYS})
        sent = nest("sent", {str(step): each for step, each in self.sent.items()})
        return Snapshot(values, {"batch": self.batch} | rows | sent)

    @classmethod
    def restore(cls, saved: Snapshot) -> Self:
        values: dict[str, Any] = {name: saved.values[name] for name in (*_VALUES, "introduced")}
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
        marks = (
            rows.slots if window else marks_of(table, spelling=str)[rows.origins.astype(np.intp)]
        )
        known = pairing(earlier, marks) >= 0
        old = known if window else known | (rows.origins < saved.values["seen"])
        gone = earlier[pairing(marks, earlier) < 0]
        unlike_any = np.full((len(gone), rows.cells.shape[1]), np.inf, np.float32)
        batch = rows.marks[pairing(batch, marks) >= 0]
        spent = SpentRows(
            spent=rows.marks[known],
            slots=earlier if window else earlier[:0],
            withheld=rows.marks[old & ~known],
            watched=np.concatenate([rows.marks[old], gone]),
            cells=np.concatenate([rows.cells[old], unlike_any]),
        )
    present = Ledger(batch=batch, rows=spent, introduced=True).snapshot()
    kept = {name: saved.values[name] for name in (*_VALUES, "budget")}
    return Snapshot(present.values | kept, dict(saved.arrays) | present.arrays)
