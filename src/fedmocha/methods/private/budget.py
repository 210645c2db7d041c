"""What both ends know of private training: the accounting, and how a budget is shared out.

Budgets are counted in zero-concentrated privacy (ρ), which adds up over messages.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array

CENTRE, SCALE, MOMENT, FIRST_GRADIENT = range(4)
GRADIENTS = 20
STEPS = FIRST_GRADIENT + GRADIENTS
MOST_FEATURES = 4_096
MOST_MOMENT_FEATURES = 1_024
"""With more, the moment is too large to send, and its share goes to the gradients."""
_SHARES = {"count": 0.02, "centre": 0.04, "scale": 0.05, "moment": 0.09, "target": 0.01}
_SCORE_SHARE = 0.04
SCORE_WIDTH = 2.0
"""In the target's spreads: the most that one row adds to the score of a quantity."""
# Any order gives a true bound, so the best of a grid does too.
_ORDERS = 1 + np.geomspace(1e-3, 1e7, 8_000)


class Budget(NamedTuple):
    epsilon: float
    delta: float

    @property
    def rho(self) -> float:
        return _rho(*self)

    def epsilon_after(self, share: float) -> float:
        """What is spent once this share of ρ is."""
        return self.epsilon if share > 1 - 1e-9 else _epsilon(share * self.rho, self.delta)


def _conversion(delta: float) -> Array:
    """ρ-zCDP is (ε, δ)-private for ε = α·ρ + this, at every order α (Canonne and others, 2020)."""
    return np.asarray(np.log1p(-1 / _ORDERS) - (math.log(delta) + np.log(_ORDERS)) / (_ORDERS - 1))


@lru_cache(maxsize=256)
def _rho(epsilon: float, delta: float) -> float:
    return float(((epsilon - _conversion(delta)) / _ORDERS).max())


@lru_cache(maxsize=256)
def _epsilon(rho: float, delta: float) -> float:
    return max(float((_ORDERS * rho + _conversion(delta)).min()), 0.0) if rho else 0.0


class Sum(NamedTuple):
    """One sum over a device's rows, with its own noise."""

    kind: str
    size: int
    share: float
    """Of ρ."""


def score_sum(outputs: int, *, regression: bool) -> Sum:
    """It follows a batch's last gradient."""
    return Sum("score", 1 if regression else 2 * max(outputs, 2), _SCORE_SHARE)


def sums_of(
    step: int, weights: int, outputs: int, *, regression: bool, scored: bool = True
) -> list[Sum]:
    """What a step's message holds, end to end. `weights` counts the constant too. A batch that
    was opened by release 0.2 has kept no share for being `scored`."""

    def fixed(**sizes: int) -> list[Sum]:
        return [Sum(kind, size, _SHARES[kind]) for kind, size in sizes.items() if size]

    triangle = weights * (weights + 1) // 2 if weights <= MOST_MOMENT_FEATURES + 1 else 0
    first = [
        fixed(count=1, centre=weights, target=2 * regression),
        fixed(scale=2 * weights, target=2 * regression),
        fixed(moment=triangle),
    ]
    if step < FIRST_GRADIENT:
        return first[step]
    rest = 1 - scored * _SCORE_SHARE - sum(each.share for sums in first for each in sums)
    return [Sum("gradient", outputs * weights, rest / GRADIENTS)]
