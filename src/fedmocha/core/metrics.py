"""How well scores fit targets."""

from dataclasses import dataclass

import numpy as np

from fedmocha.core.arrays import Array, Mask
from fedmocha.core.losses import Loss, row_losses


@dataclass(frozen=True, slots=True)
class Scores:
    """How well a model does on some rows. A measure that does not apply is None."""

    rows: int
    error: float
    """The share of rows wrong, or their RMSE."""
    balanced_error: float | None
    auc: float | None
    log_loss: float | None = None
    loss: float | None = None
    """The mean of the measure that the job optimises, by which models are compared."""
    loss_spread: float | None = None
    """Its standard deviation over the rows."""


def evaluate(
    loss: Loss,
    scores: Array,
    targets: Array,
    by_class: Array,
    *,
    classes: bool,
    target_gain: float = 1.0,
) -> Scores:
    """Every measure of a model that was trained under `loss`, with the rows' class weights."""
    plain, losses = score(scores, targets, classes), row_losses(loss, scores, targets)
    weighed = losses * by_class
    mean = float(weighed.sum()) / plain.rows
    return Scores(
        rows=plain.rows,
        error=plain.error / target_gain,
        balanced_error=plain.balanced_error,
        auc=plain.auc,
        log_loss=float(losses.sum()) / plain.rows if loss.entropy else None,
        loss=mean,
        loss_spread=max(float(weighed @ weighed) / plain.rows - mean**2, 0.0) ** 0.5,
    )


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
