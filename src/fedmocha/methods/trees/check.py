"""A device's check of a forest that was grown without it: would it do better alone?

Both models are cross-validated, since leaf values flatter the rows that they were fitted on. Noisy
labels harm both alike, so they are not taken for a fault of the forest.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask, Singles
from fedmocha.device_agent.meter import Meter
from fedmocha.methods.trees.booster import Booster, routed
from fedmocha.models.forest import LEAF, Bins, Leaves

FEWEST_ROWS_CHECKED, MOST_ROWS_CHECKED = 30, 3000
_FOLDS = 3
_STEPS, _TREES_A_STEP = 12, 8
_STANDARD_ERRORS = 2.5


def cross_validate(
    booster_for: Callable[[Mask], Booster],
    labels: Indices,
    forest: Sequence[tuple[Leaves, Singles]],
    shrinkage: float,
    fleets_bins: Bins,
    own_bins: Bins,
    random: np.random.Generator,
    meter: Meter,
) -> Singles:
    """Its mean error with the forest, and an upper confidence bound of that with its own trees.
    `labels` are the rows' classes, or all the same for a quantity."""
    folds = _folds(labels)
    errors = np.empty((2, len(labels)))
    for fold in range(_FOLDS):
        held_out = folds == fold
        booster = booster_for(~held_out)
        guess = booster.first_guess()
        for leaves, shared in forest:
            booster.apply(routed(fleets_bins, leaves), shared, guess, shrinkage, meter)
        alone = _boost_alone(booster, own_bins, random, meter)
        errors[:, held_out] = booster.errors(guess)[held_out], booster.errors(alone)[held_out]
    noise = np.std(errors[0] - errors[1]) / math.sqrt(len(labels))
    means = errors.mean(axis=1) + np.array([0, _STANDARD_ERRORS * noise])
    return np.asarray(np.minimum(means, 1e38), np.float32)


def _folds(labels: Indices) -> Indices:
    """Consecutive rows of each class, since neighbours in time give each other away."""
    folds = np.empty(len(labels), np.intp)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        folds[rows] = np.arange(len(rows)) * _FOLDS // len(rows)
    return folds


def _boost_alone(booster: Booster, bins: Bins, random: np.random.Generator, meter: Meter) -> Array:
    guess = booster.first_guess()
    for _ in range(_STEPS):
        leaves = np.frombuffer(booster.grow(bins, guess, _TREES_A_STEP, random, meter), LEAF)
        booster.measure(routed(bins, leaves), guess, meter)
    return guess
