"""The losses, each given by the shape of its conjugate.

A loss is data to the solver's kernels, so a new one is a line of `_LOSSES` and compiles nothing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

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

    @property
    def quadratic(self) -> bool:
        """Whether the best dual variables solve one linear system."""
        return self.low == -math.inf and self.high == math.inf


_LOSSES: dict[str, Callable[[float], Loss]] = {
    "hinge": lambda _: Loss(0.0, 1.0, margin=True),
    "smooth-hinge": lambda width: Loss(0.0, 1.0, curvature=width, margin=True),
    "logistic": lambda _: Loss(0.0, 1.0, curvature=4.0, margin=True, entropy=True),
    "squared": lambda _: Loss(-math.inf, math.inf, curvature=1.0),
    "huber": lambda width: Loss(-width, width, curvature=1.0),
}


def make_loss(name: str, width: float) -> Loss:
    """The named loss. `width` is the smooth hinge's smoothing or Huber's delta."""
    if name not in _LOSSES:
        raise InputError(f"loss must be one of {', '.join(_LOSSES)}, not {name!r}")
    return _LOSSES[name](float(width))
