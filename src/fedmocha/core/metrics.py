"""How well scores fit targets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.losses import Loss, log_probabilities, row_losses

MOST_CLASSES = 20
BINS = 10
_MEASURES = ("rows", "error", "balanced_error", "auc", "log_loss", "loss", "loss_spread")
_SUMS = ("confusions", "calibration")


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
    confusions: tuple[int, ...] = ()
    """Flat, for each class: its position, rows, mistakes, commonest rival, mistakes for that."""
    calibration: tuple[int, ...] = ()
    """Flat, for each group of like probabilities: rows, those that came true, summed per cent."""

    @property
    def sound(self) -> bool:
        """Whether some rows could have given these figures."""
        classes, bins = self.confusions, self.calibration
        if len(classes) not in range(0, 5 * MOST_CLASSES + 1, 5):
            return False
        if len(bins) not in range(0, 3 * BINS + 1, 3):
            return False
        by_class = zip(classes[1::5], classes[2::5], classes[4::5], strict=True)
        by_bin = zip(bins[::3], bins[1::3], bins[2::3], strict=True)
        return (
            self.rows >= max(1, sum(classes[1::5]), sum(bins[::3]))
            and all(0 <= (getattr(self, name) or 0) < math.inf for name in _MEASURES)
            and all(rows > 0 and rows >= wrong >= taken for rows, wrong, taken in by_class)
            and all(rows >= max(1, true, percent / 100) for rows, true, percent in by_bin)
        )

    def to_json(self) -> dict[str, Any]:
        sums = {name: list(each) for name in _SUMS if (each := getattr(self, name))}
        return {name: getattr(self, name) for name in _MEASURES} | sums

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{**values, **{name: tuple(values.get(name, ())) for name in _SUMS}})


def evaluate(
    loss: Loss,
    scores: Array,
    targets: Array,
    by_class: Array,
    *,
    classes: bool,
    target_gain: float = 1.0,
    floor: float = -math.inf,
    breakdown: bool = False,
) -> Scores:
    """Every measure of a model that was trained under `loss`, with the rows' class weights.

    `breakdown` adds the confusions and the calibration, which are wanted of test rows only. The
    error is of what the model would predict, which is never below the `floor`.
    """
    breakdown = breakdown and classes and scores.shape[1] >= FEWEST_ROWS
    # A class's score under the softmax ranks rows only beside the other classes'.
    ranks = log_probabilities(loss, scores) if loss.joint and len(scores) > 1 else scores
    ranks = ranks if floor == -math.inf else np.maximum(ranks, floor)
    plain, losses = score(ranks, targets, classes), row_losses(loss, scores, targets)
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
        confusions=_confusions(choices(targets), choices(scores)) if breakdown else (),
        calibration=_calibration(loss, scores, targets) if breakdown and loss.entropy else (),
    )


def evaluate_each(
    loss: Loss,
    scores: Array,
    targets: Array,
    by_class: Array,
    starts: Indices,
    *,
    classes: bool,
    target_gain: Array,
    floor: Array,
    breakdown: bool = False,
) -> list[Scores]:
    """The scores of devices whose rows lie end to end, with a gain and a floor for each."""
    return [
        evaluate(
            loss,
            scores[:, start:end],
            targets[:, start:end],
            by_class[start:end],
            classes=classes,
            target_gain=float(target_gain[device]),
            floor=float(floor[device]),
            breakdown=breakdown,
        )
        for device, (start, end) in enumerate(pairwise(starts))
    ]


def choices(scores: Array) -> Indices:
    """Each row's class, from outputs × rows of scores or of targets."""
    return np.asarray(scores[0] > 0 if len(scores) == 1 else scores.argmax(axis=0), np.intp)


def _confusions(actual: Indices, chosen: Indices) -> tuple[int, ...]:
    """Of the classes with the most mistakes."""
    wrong, rows = actual != chosen, np.bincount(actual)
    mistakes = np.bincount(actual[wrong], minlength=len(rows))
    worst = np.argsort(-mistakes, kind="stable")
    sums: list[int] = []
    for label in worst[rows[worst] >= FEWEST_ROWS][:MOST_CLASSES]:
        rivals = np.bincount(chosen[wrong & (actual == label)], minlength=1)
        rival = (rivals.argmax(), rivals.max()) if rivals.max() > 1 else (0, 0)
        sums += map(int, (label, rows[label], mistakes[label], *rival))
    return tuple(sums)


def _calibration(loss: Loss, scores: Array, targets: Array) -> tuple[int, ...]:
    """By tenths of the probability of the last of two classes, or else of the likeliest class."""
    logs, actual = log_probabilities(loss, scores), choices(targets)
    claimed = np.ones_like(actual) if len(logs) == 2 else logs.argmax(axis=0)
    chances = np.exp(logs[claimed, np.arange(len(actual))])
    order = chances.argsort()
    starts = [0]
    for edge in chances[order].searchsorted(np.arange(1, BINS) / BINS):
        # A tenth with too few rows joins its neighbour.
        if min(edge - starts[-1], len(order) - edge) >= FEWEST_ROWS:
            starts.append(edge)
    each_row = np.column_stack([np.ones(len(order)), claimed == actual, 100 * chances])
    return tuple(map(int, np.add.reduceat(each_row[order], starts).round().ravel()))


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
