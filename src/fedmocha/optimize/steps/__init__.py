"""The coordinator's steps, by the name of their method."""

from collections.abc import Mapping

from fedmocha.optimize.steps.base import Step, take_rows
from fedmocha.optimize.steps.mocha import Cocoa, Mocha
from fedmocha.optimize.steps.splitting import Splitting

__all__ = ["STEPS", "Step", "take_rows"]

STEPS: Mapping[str, type[Step]] = {"splitting": Splitting, "mocha": Mocha, "cocoa": Cocoa}
