"""What the round logic asks of a coordinator step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Self

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.core.job import Stepping
from fedmocha.optimize.tasks import Tasks


def take_rows(values: Array | Mask, source: Indices, fill: float | Array) -> Array:
    """The rows that `source` names, with `fill` wherever it is -1."""
    if len(values):
        taken = values.take(source, axis=0).astype(np.float64, copy=False)
    else:
        taken = np.empty((len(source), *values.shape[1:]))
    taken[source < 0] = fill
    return taken


class Step(ABC):
    """Turns the devices' v into their next queries, for one problem.

    Every matrix has a row for each enrolled device, member of the regularizer or not.
    """

    default_theta = 0.01
    """The local accuracy asked for, unless the job gives one."""
    exact_work = False
    """Every device must reach θ, however long it takes: rounds have no deadline."""
    ascends = True
    """An honest update never worsens its subproblem, so one that does is rejected."""
    has_dual = True
    """The devices' v come from feasible dual variables, so a gap can be proven."""

    def __init__(self, stepping: Stepping, tasks: Tasks, shape: tuple[int, int]) -> None:
        self.stepping = stepping
        self.tasks = tasks

    @abstractmethod
    def queries(self, v: Array) -> tuple[Array, Array, Array]:
        """Each device's w, σ′ and M_tt."""

    @abstractmethod
    def shared_model(self, v: Array) -> Array:
        """The step's own estimate of W, in which devices that share a task have equal rows."""

    def absorb(  # noqa: B027
        self, rows: Indices | slice, u: Array, v: Array, passes: Array, theta: Array
    ) -> None:
        """Take in the updates of the devices `rows`; each argument has just their rows.
        A slice is all of them."""

    def close(self, v: Array, gap: float | None) -> None:  # noqa: B027
        """End a round in which some device replied. `gap` is the best proven so far."""

    def stand_in(self, memory: int) -> None:  # noqa: B027
        """Most devices reply in turns. It may keep so many replies of each, or with 0 none."""

    def reset_row(self, row: int) -> None:  # noqa: B027
        """The device's rows have changed."""

    def rest(self) -> None:  # noqa: B027
        """Free what only speeds up an unbroken run of rounds."""

    def regroup(self, tasks: Tasks, source: Indices) -> None:
        """The fleet has changed: row i was row `source[i]`, or is new where that is -1."""
        self.tasks = tasks

    def inherit(self, parent: Self) -> None:  # noqa: B027
        """Start from where a similar problem, on the same devices, ended."""

    def state(self) -> dict[str, Array]:
        return {}

    def restore(self, state: Mapping[str, Array]) -> None:  # noqa: B027
        """Continue from `state()`."""
