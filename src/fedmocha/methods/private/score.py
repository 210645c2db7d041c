"""What the devices' noisy scores say of the released models, beside one answer for all rows."""

from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.methods.private.budget import SCORE_WIDTH

# A normal quantity's deviation is this many times its mean distance from its middle.
SPREAD_OVER_DISTANCE = 1.25
_DEVIATIONS = 2.0


class NoisyScore(NamedTuple):
    """Over all rows of a batch: the share that is wrong, or the mean absolute error."""

    error: float
    naive_error: float
    """Of the fleet's commonest class, or its mean."""
    margin: float
    """Noise seldom moves the difference of the two by more."""
    rare_class: float = 0.0
    """Of two: the position of the rarer."""
    rare_rows: float = 0.0
    rare_found: float = 0.0


def of_quantity(total: float, noise: float, rows: float, spread: float) -> NoisyScore:
    """`total` is the sum of the devices' scores, and `noise` its deviation."""
    naive, unit = spread / SPREAD_OVER_DISTANCE, SCORE_WIDTH * spread / rows
    return NoisyScore(max(naive - unit * total, 0.0), naive, _DEVIATIONS * unit * noise)


def of_classes(totals: Array, noise: float, rows: float) -> NoisyScore:
    right, wrong = totals.reshape(-1, 2).T
    others = np.arange(len(right)) != (right + wrong).argmax()
    error, naive = np.clip([wrong.sum(), (right + wrong)[others].sum()], 0, rows) / rows
    # The two share all counts but the commonest class's mistakes and the others' right answers.
    margin = _DEVIATIONS * noise * len(right) ** 0.5 / rows
    score = NoisyScore(error, naive, margin)
    if len(right) > 2:
        return score
    rarer = int(others.argmax())
    found, missed = max(float(right[rarer]), 0.0), max(float(wrong[rarer]), 0.0)
    return score._replace(rare_class=rarer, rare_rows=found + missed, rare_found=found)
