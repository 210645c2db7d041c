"""Who has had a say in the forest, and when it is grown again for those who have not.

Rounds do not wait for a slow device, so a forest may lack the splits that it needs. Such a device
checks the finished forest. If it would do clearly better alone, it is set apart, and the forest is
grown again with a share of the bin edges and of the trees for it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedmocha.coordinator.quorum import has_quorum
from fedmocha.core.arrays import Singles

APART_WAIT = 60
"""Rounds for which a device that is apart is waited for while it is silent."""
_TREES_APART = 120  # For each such device.
_CLEARLY_BETTER = 0.9
_FREE_REGROWTHS = 3


@dataclass(slots=True)
class Say:
    """One device's."""

    steps: int = 0
    """The bin edges and the batches that it helped with in time; 0 if it missed the bin edges."""
    vouched: int = 0
    """The rows that it had when it helped to tune the forest, or last checked it."""
    underserved: bool = False
    """It would do clearly better alone."""
    apart: bool = False
    """It has the weakest shrinkage, and no part in the fleet's leaf values."""

    def count_batch(self, asked: int, grown: int) -> None:
        """It has measured a batch in time. That counts if it also grew half of its trees."""
        if self.steps and 2 * grown >= asked:
            self.steps += 1

    def took_part(self, batches: int) -> bool:
        return has_quorum(self.steps, 1 + batches)

    def owes_check(self, rows: int) -> bool:
        """A check on few rows finds little, so it is repeated when they have doubled."""
        return rows > 2 * self.vouched

    def take_check(self, errors: Singles, rows: int) -> None:
        """`errors` are as `check.cross_validate` has them, or empty if the rows were too few."""
        self.vouched = rows
        self.underserved = bool(errors.size and errors[1] < _CLEARLY_BETTER * errors[0])

    def in_next_forest(self) -> "Say":
        vouched = 0 if self.apart or self.underserved else self.vouched
        return Say(0, vouched, self.underserved, self.apart)


def named_devices(says: Mapping[str, Say]) -> dict[str, list[str]]:
    """The lists of `result.json` that are not empty."""
    lists = {
        "apart": [name for name, say in says.items() if say.apart],
        "underserved": [name for name, say in says.items() if say.underserved],
    }
    return {key: names for key, names in lists.items() if names}


def period(says: Sequence[Say], trees: int) -> int:
    """Beside the fleet's `trees`, one batch in so many is grown by the devices that are apart.
    0 if none is."""
    apart = sum(each.apart for each in says)
    return apart and 1 + max(trees // (_TREES_APART * apart), 1)


def worth_regrowing(says: Sequence[Say], regrowths: int) -> bool:
    """Not for a device that this forest was already grown for. After the first few times it takes
    twice as many devices each time, so that steady arrivals cannot keep the fleet at work."""
    waiting = sum(each.underserved and not (each.apart and each.steps) for each in says)
    return waiting >= 1 << max(regrowths + 1 - _FREE_REGROWTHS, 0)
