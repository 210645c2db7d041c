"""The devices' sums over their test rows, pooled: confused classes, and calibration."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.figures import count
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.metrics import BINS, MOST_CLASSES, Scores
from fedmocha.core.words import quote
from fedmocha.protos.v1.status_pb2 import CalibrationBin, ClassMistakes

_CLASSES_SHOWN = 12
_TOLERATED = 0.03
_LEAST_COVERED = 0.75  # Mistakes gather in the small classes, which go unreported.
_UNREPORTED = f"No device has reported this. It takes sums over {FEWEST_ROWS} test rows or more."


def _pooled(sums: Iterable[Sequence[int]], width: int) -> Array:
    return np.fromiter(chain.from_iterable(sums), np.float64).reshape(-1, width)


def confusions(tests: Sequence[Scores], classes: Sequence[str]) -> tuple[list[ClassMistakes], str]:
    """The classes with the most mistakes, and a note on them."""
    sums = _pooled((each.confusions for each in tests), 5)
    in_reports = int(sums[:, 2].sum())
    sums = sums[(sums[:, [0, 3]] < len(classes)).all(axis=1)]
    if not len(sums):
        return [], _UNREPORTED
    labels = sums[:, 0].astype(np.intp)
    rows, wrong = np.bincount(labels, sums[:, 1]), np.bincount(labels, sums[:, 2])
    mistakes = sum(round(each.error * each.rows) for each in tests)
    covered = f"{in_reports:,} of the {count(mistakes, 'mistake')}"
    if len(classes) <= MOST_CLASSES and in_reports < _LEAST_COVERED * mistakes:
        return [], (
            f"The devices' reports hold only {covered}, and would mislead. A device reports a "
            f"class that it has {FEWEST_ROWS} test rows of, so a larger `test_fraction=` helps."
        )
    reported = np.flatnonzero(rows)
    found = []
    for label in reported[np.argsort(-wrong[reported], kind="stable")][:_CLASSES_SHOWN]:
        own = sums[labels == label]
        rivals = np.bincount(own[:, 3].astype(np.intp), own[:, 4])
        rival, taken = (
            (1 - label, wrong[label]) if len(classes) == 2 else (rivals.argmax(), rivals.max())
        )
        found.append(
            ClassMistakes(
                name=classes[label],
                rows=int(rows[label]),
                wrong=int(wrong[label]),
                taken_for=classes[int(rival)] if taken else "",
                taken=int(taken),
            )
        )
    total = sum(each.rows for each in tests)
    note = f"On {int(rows.sum()):,} of {count(total, 'test row')}."
    if rows.sum() < total:
        note += f" Those hold {covered}."
        note += f" A device reports a class that it has {FEWEST_ROWS} test rows of"
        note += f", and only its {MOST_CLASSES} worst." if len(classes) > MOST_CLASSES else "."
    if len(reported) > len(found):
        note += f" The {len(found)} with the most mistakes, of {len(classes):,} classes."
    return found, note


def calibration(
    tests: Sequence[Scores], classes: Sequence[str]
) -> tuple[list[CalibrationBin], str]:
    """The share that came true for each tenth of probability, and a verdict on it."""
    groups = _pooled((each.calibration for each in tests), 3) / [1, 1, 100]
    if not len(groups):
        if all(each.log_loss is None for each in tests):
            return [], "This loss gives no probabilities. `loss=softmax` does."
        return [], _UNREPORTED
    tenths = np.minimum(BINS * groups[:, 2] // groups[:, 0], BINS - 1).astype(np.intp)
    sums = np.array([np.bincount(tenths, each) for each in groups.T])
    rows, true, expected = sums[:, sums[0] > 0]
    chances, shares = expected / rows, rows / rows.sum()
    off = shares @ np.abs(true / rows - chances)
    by_chance = shares @ np.sqrt(2 / np.pi * chances * np.maximum(1 - chances, 0) / rows)
    if off <= _TOLERATED:
        verdict = "Yes."
    elif off <= 2 * by_chance:
        verdict = "Perhaps: the test rows are too few to tell."
    else:
        verdict = "Only roughly." if off <= 3 * _TOLERATED else "No."
    subject = quote(classes[1]) if len(classes) == 2 else "the predicted class"
    note = (
        f"{verdict} On {count(int(rows.sum()), 'test row')}, the probability of {subject} is off "
        f"by {100 * off:.1f} points on average, where chance alone gives {100 * by_chance:.1f}."
    )
    bins = zip(map(int, rows), chances, true / rows, strict=True)
    return [CalibrationBin(rows=n, probability=p, observed=seen) for n, p, seen in bins], note
