"""The mathematics of a round: arrays in, arrays out. `optimizer.py` is the place to start."""

from fedmocha.core.job import Penalty, Stepping
from fedmocha.optimize.optimizer import Certificate, Optimizer
from fedmocha.optimize.screening import Queries, Rejections, Updates

__all__ = ["Certificate", "Optimizer", "Penalty", "Queries", "Rejections", "Stepping", "Updates"]
