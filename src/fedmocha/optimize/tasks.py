"""A regularizer as the devices meet it: over those that have entered, some sharing a task."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.core.job import Penalty
from fedmocha.optimize.regularizers import make_regularizer


def _tasks_of(penalty: Penalty, names: Sequence[str], members: Mask) -> tuple[list[str], Indices]:
    """The members' tasks, and each device's place among them or else one past the last."""
    if penalty.regularizer != "global" and not penalty.tasks:  # Each newcomer has this made again.
        own = list(compress(names, members.tolist()))
        return own, np.where(members, members.cumsum() - 1, len(own))
    task_of = penalty.tasks or {}
    tasks = ["" if penalty.regularizer == "global" else task_of.get(name, name) for name in names]
    position = {task: row for row, task in enumerate(dict.fromkeys(compress(tasks, members)))}
    return list(position), np.array([position.get(task, len(position)) for task in tasks])


class Tasks:
    """Maps between matrices with a row for each device and the regularizer's, with one a task.

    A device that is not a member takes no part in the regularizer. Its row is its task's, or else
    the mean of all tasks, which is where it starts from.
    """

    def __init__(
        self, penalty: Penalty, names: Sequence[str], members: Mask, weights: int, classes: int = 1
    ) -> None:
        self.tied = penalty.regularizer in ("global", "intercepts") or penalty.tasks is not None
        """Some devices must agree on some weights."""
        pooled = penalty.regularizer == "global"
        names_of_tasks, self._task_row = _tasks_of(penalty, names, members)
        if pooled:
            assert penalty.lam is not None
            penalty = replace(penalty, regularizer="local", lam=penalty.lam * int(members.sum()))
        self.regularizer = make_regularizer(penalty, names_of_tasks, weights, classes)
        self.members = members
        self._one_to_one = len(names_of_tasks) == len(names)
        self._counts = np.bincount(self._task_row[members])
        self.sharers: Array = np.append(self._counts, 1.0)[self._task_row]
        """For each device, how many train its task. Its τ is multiplied by that."""
        self._by_task = np.flatnonzero(members)[np.argsort(self._task_row[members], kind="stable")]

    def total(self, by_device: Array) -> Array:
        """Each task's sum over its members, as for v."""
        if self._one_to_one:
            return by_device
        starts = self._counts.cumsum() - self._counts
        return np.add.reduceat(by_device[self._by_task], starts)

    def average(self, by_device: Array) -> Array:
        """Each task's mean over its members, as for w."""
        return by_device if self._one_to_one else self.total(by_device) / self._counts[:, None]

    def spread(self, by_task: Array) -> Array:
        """Each device's copy of its task's row, or entry."""
        if self._one_to_one:
            return by_task
        spread: Array = np.concatenate([by_task, by_task.mean(axis=0)[None]])[self._task_row]
        return spread
