"""How well scores fit targets."""

import numpy as np

from fedmocha.core.arrays import Array, Mask
from fedmocha.core.losses import Loss
from fedmocha.core.messages import Scores

# A row counts as partly wrong within this share of the typical margin.
_SOFTNESS = 0.15


def log_probabilities(scores: Array) -> Array:
    """Classes × rows, for the logistic loss: each against the rest, scaled to sum to 1."""
    logs = -np.logaddexp(0, -(np.vstack([-scores, scores]) if len(scores) == 1 else scores))
    return np.asarray(logs - np.logaddexp.reduce(logs, axis=0))


def row_losses(loss: Loss, scores: Array, targets: Array, *, soft: bool = False) -> Array:
    """The measure that a model is judged by, for each row, from outputs × rows. Lower is better.

    A loss scores itself, unless it is a hinge, which rewards large weights: then mistakes count.
    Where they are too few to choose by, `soft` counts a near miss in part.
    """
    if not loss.margin:
        size = np.abs(scores - targets).sum(axis=0)
        inner = np.minimum(size, loss.high)
        return np.asarray(inner * (size - inner / 2))
    single = len(scores) == 1
    if loss.entropy and single:
        return np.asarray(np.logaddexp(0, -targets[0] * scores[0]))
    if loss.entropy:
        return np.asarray(-np.where(targets > 0, log_probabilities(scores), 0).sum(axis=0))
    if single:
        margins = targets[0] * scores[0]
    else:
        rival = np.where(targets > 0, -np.inf, scores).max(axis=0)
        margins = np.where(targets > 0, scores, 0).sum(axis=0) - rival
    if not soft:
        return np.asarray(margins <= 0, np.float64)
    typical = _SOFTNESS * float(np.abs(margins).mean()) or 1.0
    return np.asarray((1 - np.tanh(margins / (2 * typical))) / 2)


def score(scores: Array, targets: Array, classification: bool) -> Scores:
    """Both are outputs × rows. Balanced error and AUC need rows of two classes or more."""
    rows = scores.shape[1]
    if rows == 0:
        return Scores(0, 0.0, None, None)
    if not classification:
        residuals = scores[0] - targets[0]
        return Scores(rows, (float(residuals @ residuals) / rows) ** 0.5, None, None)
    members = targets > 0
    if len(scores) == 1:
        wrong = (scores[0] > 0) != members[0]
        classes = [members[0], ~members[0]]
    else:
        wrong = ~members[scores.argmax(axis=0), np.arange(rows)]
        classes = list(members)
    error = int(np.count_nonzero(wrong)) / rows
    sizes = {c: size for c, each in enumerate(classes) if (size := int(np.count_nonzero(each)))}
    if len(sizes) < 2:
        return Scores(rows, error, None, None)
    misses = [int(np.count_nonzero(wrong & classes[c])) / size for c, size in sizes.items()]
    areas = [_auc(scores[c], members[c]) for c in sizes if c < len(scores)]
    return Scores(rows, error, sum(misses) / len(misses), sum(areas) / len(areas))


def _auc(scores: Array, members: Mask) -> float:
    """The chance that a member outscores another row, with a tie counting half."""
    inside, outside = scores[members], scores[~members]
    outside.sort()
    twice = outside.searchsorted(inside, "left") + outside.searchsorted(inside, "right")
    return int(twice.sum()) / (2 * len(inside) * len(outside))
