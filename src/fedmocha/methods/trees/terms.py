"""What the coordinator and the devices must agree on."""

import math

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.protocol.outline import Schema

TREES_A_BATCH = 20
MOST_BATCHES = 120
MOST_TUNED_TREES = 1000
# One fold may hold none of what there is to learn, such as a season. So few trees cost little.
FEWEST_TREES = 100
MOST_FURTHER = 200  # The final stage has more rows, and adds half as many trees again, to this.
RATE = 0.1
LARGEST_STEP = 4.0
"""Of a leaf, before the rate."""
FULL_SUM = 4096.0
"""What a sum over all of a device's rows can reach on the wire. It keeps float16 in its range."""


def loss_for(schema: Schema) -> str:
    if not schema.classes:
        return "squared"
    return "softmax" if len(schema.classes) > 2 else "logistic"


def shrinkages(schema: Schema) -> tuple[float, ...]:
    """How much curvature a device needs in a leaf to count as much as the fleet. A row has 1 for
    a quantity, and at most 1/4 for a class."""
    return (2.0, 8.0, 32.0, math.inf) if schema.classes else (8.0, 32.0, 128.0, math.inf)


def largest_gradient(schema: Schema, balanced: bool) -> float:
    """Of a device's mean row, with its weight. A quantity is in the device's own scale."""
    if not schema.classes:
        return 8.0
    return 1 / (len(schema.classes) * min(schema.class_shares)) if balanced else 1.0


def prior(schema: Schema, balanced: bool) -> Array:
    """The classes' scores before any tree. They are the fleet's, so none is ruled out."""
    logs = np.log(schema.class_shares) * (not balanced)
    return np.asarray(np.diff(logs) if len(logs) == 2 else logs - logs.mean())
