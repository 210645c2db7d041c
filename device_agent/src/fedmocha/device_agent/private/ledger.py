"""What a device has spent, and on which rows. It is stored before anything is sent."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fedmocha.core.arrays import Indices, Singles
from fedmocha.core.marks import Marks, pairing
from fedmocha.core.privacy import Budget
from fedmocha.core.snapshot import Snapshot, nest, unnest

_NO_MARKS = np.empty(0, np.uint64)
_VALUES = ("window", "number", "terms", "seen", "spent")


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
    seen: int = 0
    """The most rows that the table has had as a batch was opened."""
    closed: Marks = field(default_factory=lambda: _NO_MARKS)
    batch: Marks = field(default_factory=lambda: _NO_MARKS)
    sent: dict[int, Singles] = field(default_factory=dict)
    """By step."""

    def opened(self, number: int, terms: str, budget: Budget, window: str, marks: Marks) -> Self:
        """With the rows that no batch has had. A row that was edited keeps its place, and one that
        was moved keeps its mark, so a new row must differ in both."""
        closed = np.concatenate([self.closed, self.batch])
        new = pairing(closed, marks) < 0
        if not window:
            new[: self.seen] = False
        seen = max(self.seen, len(marks))
        return type(self)(window, number, terms, budget, 0.0, seen, closed, marks[new])

    def members(self, marks: Marks) -> Indices:
        """Where the open batch's rows are now."""
        return np.flatnonzero(pairing(self.batch, marks) >= 0)

    def after(self, step: int, values: Singles, share: float) -> Self:
        return replace(self, sent=self.sent | {step: values}, spent=self.spent + share)

    def snapshot(self) -> Snapshot:
        values = {name: getattr(self, name) for name in _VALUES} | {"budget": list(self.budget)}
        sent = nest("sent", {str(step): each for step, each in self.sent.items()})
        return Snapshot(values, {"closed": self.closed, "batch": self.batch} | sent)

    @classmethod
    def restore(cls, saved: Snapshot) -> Self:
        values: dict[str, Any] = {name: saved.values[name] for name in _VALUES}
        values |= {name: saved.arrays[name] for name in ("closed", "batch")}
        sent = {int(step): each for step, each in unnest("sent", saved.arrays).items()}
        return cls(**values, budget=Budget(*saved.values["budget"]), sent=sent)


Record = Callable[[Ledger], None]
"""Returns once the ledger will outlast a power cut."""
