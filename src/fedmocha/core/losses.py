"""The losses, each given by the shape of its conjugate.

A loss is data to the solver's kernels, so a new one is a line of `_LOSSES` and compiles nothing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.errors import InputError


class Loss(NamedTuple):
    """loss(score, y) = max over b in [low, high] of b·(y − score) − curvature/2 · b².

    A row of weight c has the dual variable α = c·b.
    """

    low: float
    high: float
    curvature: float = 0.0
    """The loss is (1/curvature)-smooth; at 0 it has a corner."""
    margin: bool = False
    """Targets are ±1, and it is y·b that lies in [low, high]."""
    entropy: bool = False
    """The binary entropy of y·b stands in place of b·y − curvature/2 · b²."""
    joint: bool = False
    """The classes make one problem, and the entropy is of them all. That is the softmax."""

    @property
    def quadratic(self) -> bool:
        """Whether the best dual variables solve one linear system."""
        return self.low == -math.inf and self.high == math.inf


_LOSSES: dict[str, Callable[[float], Loss]] = {
    "hinge": lambda _: Loss(0.0, 1.0, margin=True),
    "smooth-hinge": lambda width: Loss(0.0, 1.0, curvature=width, margin=True),
    "logistic": lambda _: Loss(0.0, 1.0, curvature=4.0, margin=True, entropy=True),
    "softmax": lambda _: Loss(0.0, 1.0, curvature=2.0, margin=True, entropy=True, joint=True),
    "squared": lambda _: Loss(-math.inf, math.inf, curvature=1.0),
    "huber": lambda width: Loss(-width, width, curvature=1.0),
}


def make_loss(name: str, width: float) -> Loss:
    """The named loss. `width` is the smooth hinge's smoothing or Huber's delta."""
    if name not in _LOSSES:
        raise InputError(f"loss must be one of {', '.join(_LOSSES)}, not {name!r}")
    return _LOSSES[name](float(width))


# A row counts as partly wrong within this share of the typical margin.
_SOFTNESS = 0.15


def log_softmax(scores: Array, axis: int) -> Array:
    logs = scores - scores.max(axis=axis, keepdims=True)
    logs -= np.log(np.exp(logs).sum(axis=axis, keepdims=True))
    return np.asarray(logs)


def log_probabilities(loss: Loss, scores: Array) -> Array:
    """Classes × rows. Those of the logistic loss are each against the rest, scaled to sum to 1."""
    if len(scores) == 1:
        return np.asarray(-np.logaddexp(0, np.vstack([scores, -scores])))
    return log_softmax(scores if loss.joint else -np.logaddexp(0, -scores), axis=0)


def row_losses(
    loss: Loss, scores: Array, targets: Array, *, soft: bool = False, owners: Indices | None = None
) -> Array:
    """The measure that a model is judged by, for each row, from outputs × rows. Lower is better.

    A loss scores itself, unless it is a hinge, which rewards large weights: then mistakes count.
    Where they are too few to choose by, `soft` counts a near miss in part. What is near
    depends on the device, so `owners` has each row's if there are several.
    """
    if not loss.margin:
        size = np.abs(scores - targets).sum(axis=0)
        inner = np.minimum(size, loss.high)
        return np.asarray(inner * (size - inner / 2))
    single = len(scores) == 1
    if loss.entropy and single:
        return np.asarray(np.logaddexp(0, -targets[0] * scores[0]))
    if loss.entropy:
        return np.asarray(-np.where(targets > 0, log_probabilities(loss, scores), 0).sum(axis=0))
    if single:
        margins = targets[0] * scores[0]
    else:
        rival = np.where(targets > 0, -np.inf, scores).max(axis=0)
        margins = np.where(targets > 0, scores, 0).sum(axis=0) - rival
    if not soft:
        return np.asarray(margins <= 0, np.float64)
    owners = np.zeros(len(margins), np.intp) if owners is None else owners
    typical = _SOFTNESS * np.bincount(owners, abs(margins))[owners] / np.bincount(owners)[owners]
    return np.asarray((1 - np.tanh(margins / (2 * np.where(typical > 0, typical, 1)))) / 2)
