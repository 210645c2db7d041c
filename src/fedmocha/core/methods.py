"""Where each method's two halves are found. Only the half that is asked for is imported."""

import importlib
from functools import cache
from typing import Any, Literal

METHODS = {
    "splitting": ("dual", "Dual"),
    "mocha": ("dual", "Dual"),
    "cocoa": ("dual", "Dual"),
    "minibatch-sdca": ("minibatch", "Minibatch"),
    "minibatch-sgd": ("minibatch", "Minibatch"),
    "trees": ("trees", "Trees"),
    "private": ("private", "Private"),
}
"""Each one's folder in `fedmocha.methods`, and what the names of its two classes start with."""


@cache
def half_of(method: str, side: Literal["coordinator", "device"]) -> Any:
    """A subclass of `coordinator.learner.Strategy`, or of `device_agent.work.Work`."""
    folder, name = METHODS[method]
    role = "strategy" if side == "coordinator" else "client"
    module = importlib.import_module(f"fedmocha.methods.{folder}.{role}")
    return getattr(module, name + role.title())
