"""What the devices' noisy scores say of the released models, beside a constant answer."""

import math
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
    """Of each device's commonest class, or of the fleet's mean."""
    margin: float
    """Noise seldom moves the difference of the two by more."""
    naive_margin: float
    """Nor the naive error itself by more than this."""
    rare_class: float = 0.0
    """Of two: the position of the rarer."""
    rare_share: float = 0.0
    found_share: float = 0.0
    """Of all rows: those of that class, and those of it that were found."""


def of_quantity(total: float, noise: float, spread: float, spread_noise: float) -> NoisyScore:
    """`total` is the devices' scores as a mean over the rows, and `noise` its deviation."""
    naive, unit = spread / SPREAD_OVER_DISTANCE, SCORE_WIDTH * spread
    margins = _DEVIATIONS * unit * noise, _DEVIATIONS * spread_noise / SPREAD_OVER_DISTANCE
    return NoisyScore(naive - unit * total, naive, *margins)


def of_classes(shares: Array, noises: Array) -> NoisyScore:
    """`shares` are devices × counts, over the fleet's rows, and `noises` their deviations."""
    right, wrong = shares.reshape(len(shares), -1, 2).transpose(2, 0, 1)
    rows = right + wrong
    commonest = int(rows.sum(axis=0).argmax())
    # A device has a commonest class of its own only if that leads by far more than its noise.
    lead = rows.max(axis=1) - rows[:, commonest]
    naive = rows.sum() - rows[:, commonest].sum() - lead[lead > 6 * noises].sum()
    # The two errors share all counts but one for each class.
    margin = _DEVIATIONS * float(np.linalg.norm(noises)) * math.sqrt(rows.shape[1])
    errors = np.clip([wrong.sum(), naive], 0, 1).tolist()
    score = NoisyScore(errors[0], errors[1], margin, margin * math.sqrt(2 - 2 / rows.shape[1]))
    if rows.shape[1] > 2:
        return score
    rarer = 1 - commonest
    found, missed = (max(float(each[:, rarer].sum()), 0.0) for each in (right, wrong))
    return score._replace(rare_class=rarer, rare_share=found + missed, found_share=found)
