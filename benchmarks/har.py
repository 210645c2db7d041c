"""HAR's sitting task, split into training and test rows exactly as `--test-fraction` does it."""

from typing import NamedTuple

import numpy as np

from benchmarks.data import HAR_SITTING, arrays
from fedmocha.device_agent.splits import hold_out

TEST_FRACTION = 0.25


class Phone(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray


def split(seed):
    x, labels, owner = arrays("har")
    y, phones = np.where(labels == HAR_SITTING, 1, -1).astype(x.dtype), {}
    for device in np.unique(owner):
        rows, name = np.flatnonzero(owner == device), str(device)
        train, test = (rows[part] for part in hold_out(len(rows), TEST_FRACTION, 0, seed, name))
        phones[name] = Phone(x[train], y[train], x[test], y[test])
    return phones


def error(phones, models):
    """The mean share of test rows wrong, given each device's coef and intercept."""
    return np.mean(
        [
            np.mean((phones[name].test_x @ coef + intercept) * phones[name].test_y <= 0)
            for name, (coef, intercept) in models.items()
        ]
    )
