"""All that a private device computes for others: noisy sums, with one bounded term a row.

Each term is the outer product of two vectors that depend on that row and the query alone. Both are
cut to whole numbers on a grid, and checked there to be no longer than 1. The sum is then exact, so
that one row moves it by at most 1, whatever the row holds and whatever was asked.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Singles
from fedmocha.core.losses import log_softmax
from fedmocha.core.metrics import choices
from fedmocha.data.table import Table
from fedmocha.methods.private.budget import SCORE_WIDTH, Sum
from fedmocha.methods.private.messages import Frame
from fedmocha.methods.private.noise import Noise
from fedmocha.preprocessing.transform import Transform

_GRID = 2**13
_BLOCK_CELLS = 2**18
# A row pulls with all its weight once it is this far on the wrong side of its margin or target.
PULL_WIDTH = 0.5
SHARPNESS = 6.0  # Of the softmax, so that its curvature is about the margin's.


class Batch(NamedTuple):
    """Rows whose budget is spent together."""

    inputs: Array
    """Rows × features, without the constant."""
    targets: Array
    """Rows × outputs."""
    regression: bool


def batch_of(rows: Table, transform: Transform) -> Batch:
    """Every one of the rows, whatever the transform is."""
    rows = replace(rows, window=transform.schema.window)
    with np.errstate(all="ignore"):
        inputs: Array = transform.rows(rows, None).dense(slice(None))[:, :-1].copy()
        return Batch(inputs, transform.targets(rows, None).T, not transform.schema.classes)


def release(batch: Batch, wanted: Sum, frame: Frame, w: Array, rho: float, noise: Noise) -> Singles:
    total = sum(
        (on_grid(left).T @ on_grid(right)).astype(np.int64)
        for left, right in _factors(batch, wanted.kind, frame, w)
    )
    sigma = _GRID**2 / math.sqrt(2 * rho * wanted.share) * (1 + 1e-9)
    noisy = np.array(total, np.int64)
    if wanted.kind == "moment":
        diagonal = noisy.diagonal() + noise.gaussian(math.ceil(sigma), len(noisy))
        # An entry above the diagonal stands for two, so it needs only half of the variance.
        above = noisy[np.triu_indices(len(noisy), 1)]
        above += noise.gaussian(math.ceil(sigma / math.sqrt(2)), len(above))
        noisy = np.concatenate([diagonal, above])
    else:
        noisy = noisy.ravel() + noise.gaussian(math.ceil(sigma), noisy.size)
    return np.asarray(noisy / _GRID**2, np.float32)


def on_grid(vectors: Array) -> Array:
    """Whole numbers, each row of which is no longer than the grid. One that is not finite is 0."""
    with np.errstate(all="ignore"):
        shrunk = vectors / np.maximum(_lengths(vectors), 1)
        whole = np.trunc(np.nan_to_num(shrunk * _GRID, posinf=0, neginf=0))
        return np.asarray(whole * (np.square(whole).sum(axis=1, keepdims=True) <= _GRID**2))


def _lengths(vectors: Array) -> Array:
    return np.asarray(np.sqrt(np.square(vectors).sum(axis=1, keepdims=True)))


def _factors(batch: Batch, kind: str, frame: Frame, w: Array) -> Iterator[tuple[Array, Array]]:
    height = max(_BLOCK_CELLS // batch.inputs.shape[1], 1)
    for start in range(0, max(len(batch.inputs), 1), height):
        span = slice(start, start + height)
        with np.errstate(all="ignore"):
            pair = _terms(batch.inputs[span], batch.targets[span], batch.regression, kind, frame, w)
        yield pair


def _terms(
    inputs: Array, targets: Array, regression: bool, kind: str, frame: Frame, w: Array
) -> tuple[Array, Array]:
    """`einsum`, since a matrix product may round a row otherwise for having other neighbours."""
    ones = np.ones((len(inputs), 1))
    offsets = (targets - frame.target_mean) / frame.target_spread if regression else targets
    if kind == "count":
        return ones, ones
    if kind == "target":
        return ones, _parted(offsets)
    if kind == "score":
        return ones, _outcomes(
            np.einsum("nd,kd->nk", np.hstack([inputs, ones]), w), targets, regression, frame
        )
    z = np.hstack([(inputs - frame.centre) / frame.scale, ones])
    basis = frame.basis.reshape(-1, z.shape[1]).astype(np.float64)
    z += np.einsum("nk,kd->nd", np.einsum("nd,kd->nk", z, basis) * frame.gains, basis)
    z *= frame.gain
    length = _lengths(z)
    u = z / length
    if kind != "gradient":
        return {"centre": (ones, u), "scale": (ones, _parted(u)), "moment": (u, u)}[kind]
    scores = np.einsum("nd,kd->nk", u, w)
    if regression:
        return (offsets - scores * length) / PULL_WIDTH, u
    if len(w) == 1:
        return targets * np.maximum(1 - targets * scores, 0) / PULL_WIDTH, u
    misses: Array = (targets > 0) - np.exp(log_softmax(SHARPNESS * scores, axis=1))
    return misses / PULL_WIDTH, u


def _outcomes(scores: Array, targets: Array, regression: bool, frame: Frame) -> Array:
    """For a quantity, how much nearer the prediction is than the fleet's mean. For classes, a 1
    in one place: that of the row's class, among those that were right or those that were wrong."""
    if regression:
        nearer = abs(targets - frame.target_mean) - abs(targets - scores)
        return np.asarray(nearer / (SCORE_WIDTH * frame.target_spread))
    actual, chosen = choices(targets.T), choices(scores.T)
    places = np.arange(2 * max(targets.shape[1], 2))
    return np.asarray(places == (2 * actual + (chosen != actual))[:, None], np.float64)


def _parted(values: Array) -> Array:
    """The positive parts and then the negative ones, which have the same length as the whole."""
    return np.hstack([np.maximum(values, 0), np.maximum(-values, 0)])
