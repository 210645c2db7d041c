"""Personalised linear classifiers as they are trained through Flower, in plain NumPy.

The server averages what the devices upload. Rows are multiplied by their ±1 label, so a row is
classified correctly where its score is positive.
"""

from typing import NamedTuple

import numpy as np

_BATCH = 32
_MOST_NEWTON_STEPS = 30


class Recipe(NamedTuple):
    method: str
    """`mean` or `ditto`, by SGD on the hinge; or `newton`: `mean` on the squared hinge, solved."""
    pull: float
    """Of a device's model towards the average."""
    rate: float = 0.0
    epochs: int = 0

    def __str__(self):
        if self.method == "newton":
            return f"mean-regularized, Newton (λ {self.pull:g})"
        name = {"mean": "mean-regularized", "ditto": "Ditto"}[self.method]
        return f"{name}, SGD (λ {self.pull:g}, rate {self.rate:g}, {self.epochs} epochs)"


def signed_rows(x, y, centre):
    return np.column_stack([x - centre, np.ones(len(x), x.dtype)]) * y[:, None]


class Strategy:
    def __init__(self, rows, recipe):
        self.model = np.zeros(rows.shape[1], np.float32)
        self._rows, self._recipe = rows, recipe
        self._random = np.random.default_rng(0)
        self._gram = (rows @ rows.T).astype(np.float64) if recipe.method == "newton" else None

    def fit(self, average):
        """Improves the device's own model, and returns what it uploads."""
        if self._recipe.method == "newton":
            self.model = self._solve(average)
        else:
            self.model = self._descend(self.model, average, self._recipe.pull)
        return self._descend(average, average, 0) if self._recipe.method == "ditto" else self.model

    def linear(self, centre):
        """The model's coef and intercept, for rows that are not centred."""
        return self.model[:-1], self.model[-1] - self.model[:-1] @ centre

    def _descend(self, start, average, pull):
        w = start.copy()
        for _ in range(self._recipe.epochs):
            rows = self._random.permutation(self._rows)
            for first in range(0, len(rows), _BATCH):
                batch = rows[first : first + _BATCH]
                push = (batch @ w < 1).astype(np.float32) @ batch / _BATCH
                w += self._recipe.rate * (push - pull * (w - average))
        return w

    def _solve(self, average):
        rows, gram = self._rows, self._gram
        shortfall, active = 1 - rows @ average, rows @ self.model < 1
        for _ in range(_MOST_NEWTON_STEPS):
            used = active
            system = gram[np.ix_(used, used)] + len(rows) * self._recipe.pull * np.eye(used.sum())
            alpha = np.linalg.solve(system, shortfall[used])
            active = gram[:, used] @ alpha < shortfall
            if (active == used).all():
                break
        return (average + alpha @ rows[used]).astype(np.float32)
