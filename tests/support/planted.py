"""Small fleets whose true models are known, for the tests of the paper's claims."""

import numpy as np

from fedmocha.core.job import CLASSIFICATION_LOSSES
from fedmocha.data.table import Table


def fleet_of(models, rows, loss, seed=0, noise=0.3):
    """A device for each row of `models`, whose last entry is the intercept."""
    rng = np.random.default_rng(seed)
    fleet = {}
    for t, model in enumerate(models):
        x = rng.normal(size=(rows + t % 3, len(model) - 1))
        y = x @ model[:-1] + model[-1] + noise * rng.normal(size=len(x))
        fleet[f"d{t}"] = Table(x, None, np.sign(y) if loss in CLASSIFICATION_LOSSES else y)
    return fleet


def random_fleet(devices, features, loss, rows=12, seed=0):
    rng = np.random.default_rng(seed)
    models = rng.normal(size=features + 1) + 0.5 * rng.normal(size=(devices, features + 1))
    return fleet_of(models, rows, loss, seed + 1)


def design(table):
    return np.column_stack([table.numbers, np.ones(len(table))])
