"""What tuning reads off the validation losses, which are devices × batches × shrinkages."""

import math

import numpy as np

from fedmocha.core.arrays import Array

PATIENCE = 8
"""Batches in which the validation loss must fall by `_WORTHWHILE`."""
_WORTHWHILE = 0.004


def best_choice(curves: Array) -> tuple[int, int]:
    """The best number of batches and the best shrinkage. Of those that tie within noise, the one
    that shares more is the likelier to last."""
    if not len(curves):
        return 0, 1
    lengths = curves.mean(axis=0).argmin(axis=0)
    scores = curves[:, lengths, np.arange(len(lengths))]
    behind = scores - scores[:, [scores.mean(axis=0).argmin()]]
    noise = behind.std(axis=0) / math.sqrt(max(len(behind) - 1, 1))
    shrinkage = int(np.flatnonzero(behind.mean(axis=0) <= noise)[-1])
    return int(lengths[shrinkage]), shrinkage


def has_levelled_off(means: Array, patience: int = PATIENCE) -> bool:
    """From the mean over the devices."""
    best = np.minimum.accumulate(means.min(axis=1))
    # A loss that is next to nothing may go on falling by any share.
    enough = _WORTHWHILE * max(best[-1], best[0] / 50)
    return len(best) > patience and bool(best[-1 - patience] - best[-1] <= enough)
