"""The coordinator's steps, by the name of their method."""

from collections.abc import Mapping

from fedmocha.coordinator.steps.base import Step
from fedmocha.coordinator.steps.mocha import Cocoa, Mocha
from fedmocha.coordinator.steps.splitting import Splitting

Steps = Mapping[str, type[Step]]

STEPS: Steps = {"splitting": Splitting, "mocha": Mocha, "cocoa": Cocoa}
