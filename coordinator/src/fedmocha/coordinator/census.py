"""What a device is told of the fleet behind a model, so that it can judge that model."""

import math
from itertools import compress

import numpy as np

from fedmocha.coordinator.member import Roster
from fedmocha.coordinator.membership import Membership
from fedmocha.coordinator.plan.plan import Plan
from fedmocha.coordinator.plan.validation import spreads_of
from fedmocha.coordinator.strategy import Strategy
from fedmocha.core.arrays import Array

# So many of the fleet's rows, with labels of another meaning, can spoil the others' models.
_SHARE_THAT_DIVIDES = 0.1
_SHARE_BETWEEN_COUNTS = 0.01
_ROWS_OF_TUNING = 15  # That its errors count for, at most, beside the latest ones.


class Census:
    """The figures are those of an `EvaluateRequest`."""

    def __init__(self, members: Membership) -> None:
        self._members, self._age = members, math.inf
        self.rows, self.devices, self.terms, self.divided = 0, 0, 0, False
        self.spreads: dict[str, float] = {}

    def refresh(self, roster: Roster, strategy: Strategy, plan: Plan, *, may_lag: bool) -> bool:
        """Returns whether it has counted. If it `may_lag`, as for one device's turn, it does so
        once for each hundredth of the fleet: a turn then costs the same in a fleet of any size."""
        self._age += 1
        if may_lag and self._age < _SHARE_BETWEEN_COUNTS * len(roster):
            return False
        apart, rows, rows_apart = self._members.apart(), 0, 0
        for device in compress(roster.devices, strategy.entered.tolist()):
            rows += device.rows + device.test_rows
            rows_apart += device.rows + device.test_rows if device.name in apart else 0
        if strategy.sets_apart:
            rows, rows_apart = rows - rows_apart, 0
        self.rows, self.divided = rows, rows_apart > _SHARE_THAT_DIVIDES * rows
        self.devices, self.terms, self._age = int(strategy.entered.sum()), self._members.terms(), 0
        self.spreads = held_out_spreads(roster, plan)
        return True


def held_out_spreads(roster: Roster, plan: Plan) -> dict[str, float]:
    """As `Model.spreads` has them. A forecast has only the fleet's: its own is in its history."""
    if not (plan.stage.final and plan.error_sums.size and roster):
        return {}
    sums = np.zeros((2, max(roster.numbers.max() + 1, plan.error_sums.shape[1])))
    sums[:, : plan.error_sums.shape[1]] = plan.error_sums
    sums = sums[:, roster.numbers]
    if not plan.job.forecast:
        sums = _with_live_errors(sums, roster)
    gains = np.array([each.scaling.target_gain if each.scaling else 1 for each in roster.devices])
    if (found := spreads_of(sums, gains)) is None:
        return {}
    own = {} if plan.job.forecast else dict(zip(roster.names, found[0].tolist(), strict=True))
    return own | {"": found[1]}


def _with_live_errors(sums: Array, roster: Roster) -> Array:
    """Rows that have arrived since tuning were scored before any training on them."""
    for row, device in enumerate(roster.devices):
        if device.online and (live := device.online.live.recent).rows:
            sums[:, row] *= _ROWS_OF_TUNING / max(sums[0, row], _ROWS_OF_TUNING)
            sums[:, row] += live.rows, live.rows * live.mean
    return sums
