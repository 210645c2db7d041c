"""HAR's sitting task, split into training and test rows exactly as `--split random` does it."""

from typing import NamedTuple

import numpy as np

from benchmarks.data import HAR_SITTING, arrays
from fedmocha.data.table import Table
from fedmocha.device_agent.splits import Splits
from fedmocha.preprocessing.cleaning import clean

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
        splits = Splits(clean(Table(x[rows], None, y[rows]), None), None, "random", seed, name)
        train, test = (rows[part] for part in splits.hold_out(TEST_FRACTION, 0))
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
