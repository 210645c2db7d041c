"""What the coordinator refuses in a device's result. Each function may raise `PeerError`."""

import math
from collections.abc import Sequence

import numpy as np

from fedmocha.core.arrays import Singles
from fedmocha.core.errors import PeerError
from fedmocha.methods.trees.messages import Boosting, Growth, Sketch, TreeBatch
from fedmocha.methods.trees.terms import FULL_SUM, LARGEST_STEP, RATE, shrinkages
from fedmocha.models.forest import LEAF, MOST_COLUMNS, ROOT, read_halves
from fedmocha.preprocessing.quantiles import group_sizes
from fedmocha.preprocessing.schema import outputs
from fedmocha.protocol.outline import Schema
from fedmocha.protocol.validation import LOSS, OF_FOLD, OF_TRIAL


def check_sketch(sketch: Sketch, rows: int, width: int, ceiling: float) -> None:
    columns = sketch.columns
    if not (
        len(set(columns)) == len(columns) <= MOST_COLUMNS
        and max(columns, default=-1) < width
        and sketch.points.size == len(columns) * len(group_sizes(rows))
        and np.isfinite(sketch.points).all()
        and 0 <= sketch.spread <= 10 * math.sqrt(ceiling)
    ):
        raise PeerError("its sketch of its columns was malformed")


def read_sums(data: bytes, trees: bytes, schema: Schema) -> Singles:
    roots = np.flatnonzero(np.frombuffer(trees, LEAF)["parent"] == ROOT)
    sums = read_halves(data, (len(trees) // LEAF.itemsize, 2, outputs(schema)), FULL_SUM)
    # A regression's gradients have no bound of their own, and so are only cut leaf by leaf.
    bounded = sums if schema.classes else sums[:, 1]
    if roots.size and not (
        sums[:, 1].min() >= 0 and np.add.reduceat(abs(bounded), roots).max() <= 1.01 * FULL_SUM
    ):
        raise PeerError("its sums in the leaves were more than its rows can give")
    return sums


def read_validation(
    asked: Boosting, growth: Growth, trials: int, schema: Schema, ceiling: float
) -> list[bytes]:
    """Of a tuning stage: the sums of its trials, and those of its folds."""
    count = max(growth.reached + 1 - asked.reported, 0) * len(shrinkages(schema)) * trials
    sizes = growth.validation.size, growth.folds.size
    figures = np.append(growth.validation, growth.folds)
    sound = ((figures >= 0) & (figures < np.inf)).all()
    if not (sound and sizes == (count * len(OF_TRIAL), trials * len(OF_FOLD))):
        raise PeerError("its scores were too few, too many, negative or not finite")
    sums = growth.validation.reshape(count, len(OF_TRIAL)).copy()
    # So that no one device can decide for the fleet.
    most = min(2 * ceiling * max(math.log(outputs(schema)), 1), 1e38)
    sums[:, LOSS] = np.minimum(sums[:, LOSS], most)
    return [sums.tobytes(), growth.folds.tobytes()]


def check_comparison(asked: Boosting, growth: Growth) -> None:
    if growth.errors.size not in (0, 2 * asked.check) or not (growth.errors >= 0).all():
        raise PeerError("its check of the forest was malformed")


def check_model(
    growth: Growth, trials: int, batches: Sequence[TreeBatch], schema: Schema, largest: float
) -> None:
    """`batches` are those that it reports on, and `largest` bounds its starts and scales."""
    if not (
        len(growth.values) == trials
        and len(growth.starts) == len(growth.scales) == (0 if schema.classes else trials)
        and all(abs(start) <= largest for start in growth.starts)
        and all(0 < scale <= largest for scale in growth.scales)
    ):
        raise PeerError("its model was malformed, or far beyond its targets")
    for trial, data in enumerate(growth.values):
        size = sum(len(each.trees[trial]) for each in batches)
        read_halves(data, (size // LEAF.itemsize, outputs(schema)), RATE * LARGEST_STEP)
