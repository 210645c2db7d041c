"""A method as the coordinator sees it. `methods/base.py` adds the device's half.

The command line and the agent import this module, so it imports nothing heavy.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

from fedmocha.core.job import Job

if TYPE_CHECKING:
    from fedmocha.coordinator.strategy import Strategy


class CoordinatorMethod(ABC):
    """Holds no state: there is one object for each method, in `methods/registry.py`."""

    names: tuple[str, ...]
    """Its variants, as `method=` and `Setup.method` name them."""

    def implied_by(self, job: Job) -> bool:
        """Whether an option other than `method=` selects it."""
        return False

    @abstractmethod
    def strategy_type(self) -> type[Strategy]:
        """The coordinator's half. Import it here, so that an agent never loads it."""


Methods = Mapping[str, CoordinatorMethod]


def method_name(job: Job, methods: Methods) -> str:
    """The first method that the job's options imply, or else the one that `method=` names."""
    return next((name for name, method in methods.items() if method.implied_by(job)), job.method)
