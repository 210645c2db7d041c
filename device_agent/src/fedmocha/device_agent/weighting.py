"""The weight c of each row's loss."""

import numpy as np

from fedmocha.core.arrays import Array, Mask
from fedmocha.core.metrics import choices
from fedmocha.protocol.outline import Schema


def class_weights(targets: Array, schema: Schema, balanced: bool) -> Array:
    """1 for every row or, if `balanced`, what makes the fleet's classes count equally."""
    if not (balanced and schema.classes):
        return np.ones(targets.shape[1])
    own = choices(targets)
    weights: Array = 1 / (len(schema.classes) * np.array(schema.class_shares)[own])
    return weights


def row_weights(by_class: Array, weighting: str, used: Mask | None = None) -> Array:
    """Rows that are not `used` get none."""
    count = len(by_class) if used is None else max(int(used.sum()), 1)
    weights = by_class if used is None else by_class * used
    return weights / count if weighting == "device" else weights
