"""The device's own model, fitted on its rows without noise. It never leaves, and is not private.

It is a blend of ridge fits around the fleet's model and around nothing, weighted by how well each
predicts a row that it was fitted without. So a fleet that is no help does no harm.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedmocha.core.arrays import Array, Mask
from fedmocha.data.table import Table
from fedmocha.methods.private.mechanism import Batch, batch_of
from fedmocha.models.model import Model

_RIDGES = {True: (300.0, 30.0, 10.0, 3.0), False: (2.0, 0.4, 0.05)}
# The fleet's scores for classes have no natural size, so they are tried at two.
_TRUST = {True: (1.0,), False: (0.4, 1.0)}
_MOST_NEWTON_STEPS = 12
_LARGEST_WEIGHT = 1e12


def finished(released: Model, rows: Table) -> Model:
    """Where the fit fails, the released one: a device that ended would tell of its rows."""
    if not len(rows):
        return released
    try:
        with np.errstate(all="ignore"):
            weights = finish(batch_of(rows, released.transform), released.weights[0])
    except (np.linalg.LinAlgError, MemoryError):
        return released
    if not np.isfinite(weights).all():
        return released
    return replace(released, weights=weights[None], privacy="finished")


def finish(batch: Batch, fleets: Array | None) -> Array:
    """Outputs × weights, the last for the constant. With no `fleets` it is trained alone."""
    x, regression = batch.inputs, batch.regression
    centre, spread = x.mean(axis=0), x.std(axis=0)
    unit = (spread + (spread.mean() or 1.0)) * np.sqrt(x.shape[1]) / 4
    z = np.column_stack([(x - centre) / unit, np.ones(len(x))])
    # A far row is not let outweigh the others at a margin.
    weight = np.ones(len(x)) if regression else 2 / np.linalg.norm(z, axis=1)
    ridge, finished = _Ridge(z * weight[:, None]), []
    for output, y in enumerate(batch.targets.T):
        priors = [np.append(np.zeros(x.shape[1]), y.mean() * regression)]
        if fleets is not None:
            theirs = fleets[output].clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
            priors += (trust * theirs for trust in _TRUST[regression])
        losses, models = [], []
        for prior in priors:
            for loss, step in ridge.path(y, (x @ prior[:-1] + prior[-1]) * weight, regression):
                slope = step[:-1] / unit
                models.append(prior + np.append(slope, step[-1] - slope @ centre))
                losses.append(loss)
        odds = np.exp((min(losses) - np.array(losses)) / 2)
        finished.append(odds @ np.array(models) / odds.sum())
    return np.array(finished)


class _Ridge:
    def __init__(self, z: Array) -> None:
        self._z, self._gram = z, z @ z.T if len(z) < z.shape[1] else None

    def path(self, y: Array, start: Array, regression: bool) -> Iterator[tuple[float, Array]]:
        """For each ridge, the leave-one-out loss and the step from the prior: under the squared
        loss or, by Newton's method, the squared hinge."""
        used = np.ones(len(y), bool)
        for ridge in _RIDGES[regression]:
            for turn in range(_MOST_NEWTON_STEPS):
                inverse, step = self._fit(used, (y - start)[used], ridge)
                miss = y - start - self._z @ step
                short = y * miss > 0
                if regression or (short == used).all() or turn == _MOST_NEWTON_STEPS - 1:
                    break
                used = short
            left_out = miss[used] / self._freedom(used, inverse, ridge)
            if regression:
                yield float(left_out @ left_out / (y.var() or 1.0)), step
            else:
                yield float(np.square((y[used] * left_out).clip(0, 2)).sum()), step

    def _fit(self, used: Mask, wanted: Array, ridge: float) -> tuple[Array, Array]:
        rows = self._z[used]
        square = rows.T @ rows if self._gram is None else self._gram[np.ix_(used, used)]
        inverse: Array = np.asarray(np.linalg.inv(square + ridge * np.eye(len(square))), float)
        return inverse, inverse @ (wanted @ rows) if self._gram is None else inverse @ wanted @ rows

    def _freedom(self, used: Mask, inverse: Array, ridge: float) -> Array:
        """1 less each row's leverage."""
        if self._gram is not None:
            return ridge * inverse.diagonal()
        return np.asarray(1 - np.vecdot(self._z[used] @ inverse, self._z[used]))
