"""How well scores fit targets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Self

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.losses import Loss, log_probabilities, row_losses

MOST_CLASSES = 20
BINS = 10
_MOST_HORIZON_FIGURES = 36
_MEASURES = (
    *("rows", "error", "balanced_error", "auc", "log_loss", "loss", "loss_spread"),
    *("naive_error", "rare_rows", "rare_found"),
)
_measures_of = attrgetter(*_MEASURES)
_SUMS = ("confusions", "calibration", "horizons")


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
    naive_error: float | None = None
    """Of the device's mean target or commonest class."""
    rare_rows: int = 0
    rare_found: int = 0
    """Of the rarer of two classes."""
    horizons: tuple[float, ...] = ()
    """Flat, for each band of a forecast's horizons: as `preprocessing/forecasts/errors.py` says."""

    @property
    def sound(self) -> bool:
        """Whether some rows could have given these figures."""
        if self.rows < 1 or not all(0 <= (each or 0) < math.inf for each in _measures_of(self)):
            return False
        if not self.rows >= self.rare_rows >= self.rare_found:
            return False
        if len(self.horizons) > _MOST_HORIZON_FIGURES or not all(
            0 <= x < 1e150 for x in self.horizons
        ):
            return False
        classes, bins = self.confusions, self.calibration
        if not (classes or bins):
            return True
        if len(classes) not in range(0, 5 * MOST_CLASSES + 1, 5):
            return False
        if len(bins) not in range(0, 3 * BINS + 1, 3):
            return False
        by_class = zip(classes[1::5], classes[2::5], classes[4::5], strict=True)
        by_bin = zip(bins[::3], bins[1::3], bins[2::3], strict=True)
        return (
            self.rows >= max(sum(classes[1::5]), sum(bins[::3]))
            and all(rows > 0 and rows >= wrong >= taken for rows, wrong, taken in by_class)
            and all(rows >= max(1, true, percent / 100) for rows, true, percent in by_bin)
        )

    def to_json(self) -> dict[str, Any]:
        sums = {name: list(each) for name in _SUMS if (each := getattr(self, name))}
        return dict(zip(_MEASURES, _measures_of(self), strict=True)) | sums

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{**values, **{name: tuple(values.get(name, ())) for name in _SUMS}})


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
    fewest_rows: int = FEWEST_ROWS,
) -> list[Scores]:
    """Every measure of models that were trained under `loss`, for devices whose rows lie end to
    end. `scores` and `targets` are outputs × rows, `by_class` has the rows' class weights, and
    `starts` has one offset more than there are devices. A device may have no rows.

    The error is of what a model would predict, which is never below its device's `floor`.
    `breakdown` adds the confusions and the calibration, which are wanted of test rows only. A class
    with under `fewest_rows` rows is left out of the confusions.
    """
    rows = _row_counts(starts)
    # A class's score under the softmax ranks rows only beside the other classes'.
    ranks = log_probabilities(loss, scores) if loss.joint and len(scores) > 1 else scores
    if (floor > -math.inf).any():
        ranks = np.maximum(ranks, np.repeat(floor, rows))
    errors, balanced_errors, areas = _error_measures(ranks, targets, starts, classes=classes)
    losses = row_losses(loss, scores, targets)
    log_losses = _means(losses, starts).tolist() if loss.entropy else [None] * len(rows)
    weighted = losses * by_class
    means = _means(weighted, starts)
    spreads = np.sqrt(np.maximum(_means(weighted**2, starts) - means**2, 0))
    confusions: list[tuple[int, ...]] = [()] * len(rows)
    calibration = confusions.copy()
    for device in np.flatnonzero(rows >= fewest_rows) if breakdown and classes else ():
        own = slice(starts[device], starts[device + 1])
        actual, chosen = choices(targets[:, own]), choices(scores[:, own])
        confusions[device] = _confusions(actual, chosen, fewest_rows)
        if loss.entropy and rows[device] >= FEWEST_ROWS:
            calibration[device] = _calibration(loss, scores[:, own], targets[:, own])
    fields = (rows.tolist(), (errors / target_gain).tolist(), balanced_errors, areas, log_losses)
    return list(map(Scores, *fields, means.tolist(), spreads.tolist(), confusions, calibration))


def evaluate(
    loss: Loss,
    scores: Array,
    targets: Array,
    by_class: Array,
    *,
    target_gain: float = 1.0,
    floor: float = -math.inf,
    **options: Any,
) -> Scores:
    """`evaluate_each`, for one device."""
    starts, gains, floors = np.array([0, len(by_class)]), np.array([target_gain]), np.array([floor])
    return evaluate_each(
        loss, scores, targets, by_class, starts, target_gain=gains, floor=floors, **options
    )[0]


def score(scores: Array, targets: Array, classes: bool) -> Scores:
    """One device's measures that need no loss."""
    starts = np.array([0, scores.shape[1]])
    errors, balanced_errors, areas = _error_measures(scores, targets, starts, classes=classes)
    return Scores(scores.shape[1], float(errors[0]), balanced_errors[0], areas[0])


def choices(scores: Array) -> Indices:
    """Each row's class, from outputs × rows of scores or of targets."""
    return np.asarray(scores[0] > 0 if len(scores) == 1 else scores.argmax(axis=0), np.intp)


def _confusions(actual: Indices, chosen: Indices, fewest_rows: int) -> tuple[int, ...]:
    """Of the classes with the most mistakes."""
    wrong, rows = actual != chosen, np.bincount(actual)
    mistakes = np.bincount(actual[wrong], minlength=len(rows))
    worst = np.argsort(-mistakes, kind="stable")
    sums: list[int] = []
    for label in worst[rows[worst] >= fewest_rows][:MOST_CLASSES]:
        rivals = np.bincount(chosen[wrong & (actual == label)], minlength=1)
        rival = (rivals.argmax(), rivals.max()) if rivals.max() > (fewest_rows > 1) else (0, 0)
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


def _error_measures(
    scores: Array, targets: Array, starts: Indices, *, classes: bool
) -> tuple[Array, list[float | None], list[float | None]]:
    """Each device's error, balanced error and AUC. The last two need rows of two classes."""
    if not classes:
        errors = np.sqrt(_means((scores[0] - targets[0]) ** 2, starts))
        return errors, [None] * len(errors), [None] * len(errors)
    members = targets > 0
    if len(scores) == 1:
        wrong = (scores[0] > 0) != members[0]
        members = np.vstack([members, ~members])
    else:
        wrong = ~members[scores.argmax(axis=0), np.arange(starts[-1])]
    sizes = np.array([_sums(each, starts) for each in members])
    misses = np.array([_sums(each & wrong, starts) for each in members]) / np.maximum(sizes, 1)
    areas = [_areas(scores[c], members[c], sizes[c], starts) for c in range(len(scores))]
    present = np.count_nonzero(sizes, axis=0)
    balanced_errors = misses.sum(axis=0) / np.maximum(present, 1)
    mean_areas = np.sum(areas, axis=0) / np.maximum(present if len(scores) > 1 else 1, 1)
    both = np.array([balanced_errors, mean_areas], object)
    both[:, present < 2] = None
    return _means(wrong, starts), both[0].tolist(), both[1].tolist()


def _areas(scores: Array, members: Mask, sizes: Array, starts: Indices) -> Array:
    """On each device, the chance that a member outscores another row, with a tie counting half."""
    rows, keys = _row_counts(starts), scores
    if len(rows) > 1:
        # Complex numbers sort by their real part first, which keeps the devices apart.
        keys = np.repeat(np.arange(len(rows), dtype=complex), rows)
        keys.imag = scores
    inside, outside = np.sort(keys[members]), np.sort(keys[~members])
    twice = outside.searchsorted(inside, "left") + outside.searchsorted(inside, "right")
    inside_starts = np.append(0, sizes.cumsum()).astype(np.intp)
    of_earlier_devices = (starts - inside_starts)[:-1]
    wins = _sums(twice, inside_starts) / 2 - sizes * of_earlier_devices
    return np.asarray(wins / np.maximum(sizes * (rows - sizes), 1))


def _row_counts(starts: Indices) -> Indices:
    return starts[1:] - starts[:-1]


def _sums(values: Any, starts: Indices) -> Array:
    """Over each device's rows."""
    has_rows = _row_counts(starts) > 0
    sums = np.zeros(len(has_rows))
    sums[has_rows] = np.add.reduceat(values, starts[:-1][has_rows], dtype=np.float64)
    return sums


def _means(values: Any, starts: Indices) -> Array:
    return np.asarray(_sums(values, starts) / np.maximum(_row_counts(starts), 1))
