"""The device's own model, fitted on its rows without noise. It never leaves, and is not private.

It is a blend of ridge or logistic fits around the fleet's model and around nothing, weighted by
how well each predicts a row that it was fitted without. So a fleet that is no help does no harm.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.metrics import choices
from fedmocha.data.table import Table
from fedmocha.methods.private.mechanism import SHARPNESS, Batch, batch_of
from fedmocha.models.model import Model
from fedmocha.preprocessing.unseen_classes import ENOUGH_EVIDENCE, share_of_evidence

_RIDGES = {True: (300.0, 30.0, 10.0, 3.0), False: (20.0, 1.25, 0.08, 0.005)}
# What a unit of the fleet's score is worth, by whether there are more than two classes.
_LOG_ODDS = {False: 3.0, True: SHARPNESS}
# What a weaker ridge, or the fleet's model, must gain: later rows differ more than left-out ones.
_HANDICAP = 1.0
_MOST_NEWTON_STEPS = 12
_STEP_SIZES = (1.0, 0.5, 0.1, 0.01, 0.0)
_SETTLED, _LEAST_CURVATURE = 0.01, 1e-6
_LARGEST_WEIGHT = 1e12


def finished(released: Model, rows: Table) -> Model:
    """Where the fit fails, the released one: a device that ended would tell of its rows."""
    if not len(rows):
        return released
    try:
        with np.errstate(all="ignore"):
            weights = _as_far_as_warranted(batch_of(rows, released.transform), released)
    except (np.linalg.LinAlgError, MemoryError):
        return released
    if not np.isfinite(weights).all():
        return released
    loss = "logistic" if released.schema.classes else "squared"
    return replace(released, weights=weights[None], loss=loss, privacy="finished")


def _as_far_as_warranted(batch: Batch, released: Model) -> Array:
    """A first few labels of one class leave the fleet's model as it is."""
    fleets, schema = released.weights[0], released.schema
    if batch.regression:
        return finish(batch, fleets)
    counts = np.bincount(choices(batch.targets.T), minlength=len(schema.classes))
    own = min(share_of_evidence(schema, counts) / ENOUGH_EVIDENCE, 1.0)
    return np.asarray(own * finish(batch, fleets) + (1 - own) * _LOG_ODDS[len(fleets) > 1] * fleets)


def finish(batch: Batch, fleets: Array | None) -> Array:
    """Outputs × weights, the last for the constant. With no `fleets` it is trained alone."""
    x, regression = batch.inputs, batch.regression
    centre, spread = x.mean(axis=0), x.std(axis=0)
    unit = (spread + (spread.mean() or 1.0)) * np.sqrt(x.shape[1]) / 4
    z = np.column_stack([(x - centre) / unit, np.ones(len(x))])
    # A far row is not let outweigh the others at a margin.
    lengths = np.linalg.norm(z, axis=1)
    reach = np.ones(len(x)) if regression else np.median(lengths) / lengths
    ridge, finished = _Ridge(z * reach[:, None]), []
    path = ridge.squared_path if regression else ridge.logistic_path
    for output, y in enumerate(batch.targets.T):
        level = y.mean() if regression else np.log(((y > 0).sum() + 0.5) / ((y < 0).sum() + 0.5))
        priors = [np.append(np.zeros(x.shape[1]), level)]
        if fleets is not None:
            theirs = fleets[output].clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
            priors.append(theirs if regression else theirs * _LOG_ODDS[len(fleets) > 1])
        if fleets is not None and not regression:  # With the device's own share of the class.
            priors.append(np.append(priors[-1][:-1], level - priors[-1][:-1] @ centre))
        losses, models = [], []
        for prior in priors:
            for loss, step in path(y, level + reach * (x @ prior[:-1] + prior[-1] - level)):
                slope = step[:-1] / unit
                models.append(prior + np.append(slope, step[-1] - slope @ centre))
                losses.append(loss)
        odds = np.exp(min(losses) - np.array(losses))
        # Even a small part of a model of noise would decide how a rare class is ranked.
        alone = len(odds) // len(priors)
        if not regression and np.ptp(y) and min(losses[:alone]) < min(losses) + _HANDICAP:
            odds[alone:] = 0
        finished.append(odds @ np.array(models) / odds.sum())
    return np.array(finished)


class _Ridge:
    """Each path gives, for each ridge, the negative log-likelihood of rows that are left out one at
    a time, and the step from the prior whose scores are `start`."""

    def __init__(self, z: Array) -> None:
        self._z, self._gram = z, z @ z.T if len(z) < z.shape[1] else None

    def squared_path(self, y: Array, start: Array) -> Iterator[tuple[float, Array]]:
        weights = np.ones(len(y))
        for ridge in _RIDGES[True]:
            step = self._fit(weights, y - start, ridge)
            left_out = (y - start - self._z @ step) / self._freedom(weights, ridge)
            yield float(left_out @ left_out / (y.var() or 1.0)) / 2, step

    def logistic_path(self, y: Array, start: Array) -> Iterator[tuple[float, Array]]:
        """By Newton's method. A row is left out of the last step alone."""
        step = np.zeros(self._z.shape[1])
        for weakenings, ridge in enumerate(_RIDGES[False]):

            def objective(step: Array, ridge: float = ridge) -> float:
                margins = y * (start + self._z @ step)
                return float(np.logaddexp(0, -margins).sum() + ridge / 2 * step @ step)

            for _ in range(_MOST_NEWTON_STEPS):
                moved, before = self._z @ step, objective(step)
                wrong = np.exp(-np.logaddexp(0, y * (start + moved)))
                weights = np.maximum(wrong * (1 - wrong), _LEAST_CURVATURE)
                pulls = y * wrong / weights
                change = self._fit(weights, moved + pulls, ridge) - step
                step = min((step + size * change for size in _STEP_SIZES), key=objective)
                if before - objective(step) < _SETTLED:
                    break
            left_out = start + self._z @ step - pulls * (1 / self._freedom(weights, ridge) - 1)
            yield float(np.logaddexp(0, -y * left_out).sum()) + _HANDICAP * weakenings, step

    def _square(self, weights: Array, ridge: float) -> Array:
        """Of the weighted rows or of their columns, whichever are fewer."""
        roots = np.sqrt(weights)
        if self._gram is None:
            rows = self._z * roots[:, None]
            square = rows.T @ rows
        else:
            square = self._gram * np.outer(roots, roots)
        return np.asarray(square + ridge * np.eye(len(square)))

    def _fit(self, weights: Array, wanted: Array, ridge: float) -> Array:
        square, roots = self._square(weights, ridge), np.sqrt(weights)
        if self._gram is None:
            return np.asarray(np.linalg.solve(square, (weights * wanted) @ self._z))
        return np.asarray(roots * np.linalg.solve(square, roots * wanted) @ self._z)

    def _freedom(self, weights: Array, ridge: float) -> Array:
        """1 less each row's leverage."""
        inverse = np.linalg.inv(self._square(weights, ridge))
        if self._gram is not None:
            return np.asarray(ridge * inverse.diagonal())
        return np.asarray(1 - weights * np.vecdot(self._z @ inverse, self._z))
