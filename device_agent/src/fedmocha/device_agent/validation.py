"""A trial's score on the fold that it left out. Lower is better."""

import numpy as np

from fedmocha.core.arrays import Array

# A row counts as partly wrong within this share of the typical margin.
_SOFTNESS = 0.15


def validation_losses(loss: str, width: float, scores: Array, targets: Array) -> Array:
    """One a row, from outputs × rows.

    A count of mistakes is too coarse to choose by when there are few, and the hinge rewards large
    weights, so hinge models are scored by a smoothed count. Other losses score themselves, which
    also keeps logistic probabilities calibrated.
    """
    if loss in ("squared", "huber"):
        size = np.abs(scores - targets).sum(axis=0)
        inner = np.minimum(size, width) if loss == "huber" else size
        return np.asarray(inner * (size - inner / 2))
    if loss == "logistic":
        return np.asarray(np.logaddexp(0, -targets * scores).mean(axis=0))
    if len(scores) == 1:
        margins = targets[0] * scores[0]
    else:
        rival = np.where(targets > 0, -np.inf, scores).max(axis=0)
        margins = np.where(targets > 0, scores, 0).sum(axis=0) - rival
    typical = _SOFTNESS * float(np.abs(margins).mean()) or 1.0
    return np.asarray((1 - np.tanh(margins / (2 * typical))) / 2)
