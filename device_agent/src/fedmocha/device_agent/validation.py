"""How models do on rows that they were not fitted on, in the user's units and beside the naive
answer: each device's mean target or commonest class, in the rows that they were fitted on."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask, Singles
from fedmocha.core.metrics import Scores, choices
from fedmocha.device_agent.examples import Examples, Selected
from fedmocha.preprocessing.forecasts import errors as forecasts
from fedmocha.protocol.validation import rarer_class

_LARGEST = 1e38  # That float32 holds.


class _Rows(NamedTuple):
    """Of some of a group's devices."""

    targets: Array
    """Outputs × rows."""
    owners: Indices
    """Each row's place in the group."""
    origins: Array | None
    """If they are forecasts."""


class Validation:
    """A tuning stage's sums, in the order of `protocol/validation.py`. They are secretly weighted
    like a summary's, since two versions' folds may differ by a single row."""

    def __init__(self, examples: Examples, held_out: Sequence[int]) -> None:
        self._examples, self._owners = examples, examples.fitted.owners()
        self._weights = examples.cover.milder_weights(len(self._owners))
        self._errors = _RowErrors(examples)
        folds = [self._of_fold(fold) for fold in dict.fromkeys(held_out)]
        self.of_folds: Singles = np.stack(folds, axis=1)
        """Devices × folds × sums."""

    def _of_fold(self, fold: int) -> Singles:
        examples, owners, weights = self._examples, self._owners, self._weights
        rows = _Rows(examples.targets, owners, examples.fitted.origins)
        inside, rare = examples.folds == fold, self._errors.rare(rows)
        naive = self._errors.of_naive(rows, examples.trained_on(fold), weights)
        sums = self._sums(owners, inside * weights, 1, naive, rare)
        # So few rows would be given away, so the naive error of all stands in for theirs.
        few = np.bincount(owners, inside) < examples.cover.fewest_rows
        of_all = self._sums(owners, weights, 1, naive)
        sums[few, 1], sums[few, 2] = (sums[:, 0] * of_all[:, 1] / of_all[:, 0])[few], 0
        return sums

    def of_trial(self, scores: Array, losses: Array, rows: Indices) -> Singles:
        """Devices × sums. `rows` are all that some devices have in the fold that is held out."""
        examples, owners = self._examples, self._owners[rows]
        origins = examples.fitted.origins
        own = _Rows(examples.targets[:, rows], owners, None if origins is None else origins[rows])
        errors = self._errors.of(scores, own)
        enough = np.bincount(owners)[owners] >= examples.cover.fewest_rows
        found = self._errors.rare(own) & enough & (errors == 0)
        shares = self._sums(owners, examples.class_weights[rows], losses)
        shares /= examples.fitted.sizes[:, None]
        return np.hstack([shares, self._sums(owners, self._weights[rows], errors, found)])

    def _sums(self, owners: Indices, weights: Array, *figures: Array | Mask | int) -> Singles:
        devices = len(self._examples.datasets)
        sums = [np.bincount(owners, weights * each, devices) for each in figures]
        return np.asarray(np.minimum(sums, _LARGEST).T, np.float32)


def beside_naive(
    tests: Sequence[Scores],
    examples: Examples,
    members: Indices,
    scores: Array,
    tested: Selected,
    *,
    refit: bool,
) -> list[Scores]:
    """The members' scores on their test rows, which lie end to end, with what they leave out."""
    sizes = [each.rows for each in tests]
    rows, places = _Rows(tested.targets(), members.repeat(sizes), tested.origins), tested.owners()
    errors, used = _RowErrors(examples), examples.trained_on(0 if refit else -1)
    naive = np.bincount(places, errors.of_naive(rows, used, np.ones(len(used)))) / sizes
    if rows.origins is not None:
        tests = _with_horizons(tests, examples, scores[0], tested)
    rare = errors.rare(rows)
    found = rare & (errors.of(scores, rows) == 0)
    figures = (
        (naive if examples.schema.classes else np.sqrt(naive)).tolist(),
        *(np.bincount(places[each], minlength=len(tests)).tolist() for each in (rare, found)),
    )
    return [
        replace(test, naive_error=error, rare_rows=rare_rows, rare_found=rare_found)
        for test, error, rare_rows, rare_found in zip(tests, *figures, strict=True)
    ]


def in_users_units(found: Sequence[Scores], scores: Array, origins: Array | None) -> list[Scores]:
    """Of devices whose rows lie end to end. Each forecast is learned in a scale of its own."""
    if origins is None:
        return list(found)
    sizes = np.array([each.rows for each in found])
    squares = forecasts.squared_errors(scores[0], origins)
    means = np.bincount(np.arange(len(found)).repeat(sizes), squares, len(found)) / sizes.clip(1)
    return [replace(each, error=float(x)) for each, x in zip(found, np.sqrt(means), strict=True)]


def _with_horizons(
    tests: Sequence[Scores], examples: Examples, predicted: Array, tested: Selected
) -> list[Scores]:
    schema, found = examples.schema, []
    assert schema.outlook is not None and tested.origins is not None
    terms = schema.outlook.steps, examples.cover.fewest_rows
    for test, (start, end) in zip(tests, pairwise(tested.starts.tolist()), strict=True):
        own = predicted[start:end], tested.origins[start:end]
        found.append(replace(test, horizons=forecasts.by_horizon(*own, *terms)))
    return found


def _naive_answers(examples: Examples, used: Mask, weights: Array) -> Array:
    """Outputs × devices. A mean of targets serves as a score for classes too, being highest for
    the commonest."""
    firsts, weights = examples.starts[:-1], weights * used
    totals = np.add.reduceat(examples.targets * weights, firsts, axis=1)
    return np.asarray(totals / np.maximum(np.add.reduceat(weights, firsts), 1e-300))


class _RowErrors:
    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        self._classes, self._rarer = examples.schema.classes, rarer_class(examples.schema)
        self._gains = np.array([each.target_gain for each in examples.transforms])
        self._floors = np.array([each.floor for each in examples.transforms])

    def of(self, scores: Array, rows: _Rows) -> Array:
        """1 for each mistake, or each squared error."""
        if self._classes:
            return np.asarray(choices(scores) != choices(rows.targets), np.float64)
        if rows.origins is not None:
            return forecasts.squared_errors(scores[0], rows.origins)
        misses = np.maximum(scores[0], self._floors[rows.owners]) - rows.targets[0]
        return np.asarray((misses / self._gains[rows.owners]) ** 2)

    def of_naive(self, rows: _Rows, used: Mask, weights: Array) -> Array:
        """From the fitted rows that are `used`; for a forecast, of the better of its last value and
        its last season."""
        if rows.origins is None:
            return self.of(_naive_answers(self._examples, used, weights)[:, rows.owners], rows)
        both = forecasts.naive_squared_errors(rows.origins)
        better = np.argmin([np.bincount(rows.owners, each) for each in both], axis=0)
        return np.asarray(both[better[rows.owners], np.arange(len(rows.owners))])

    def rare(self, rows: _Rows) -> Mask:
        if self._rarer is None:
            return np.zeros(len(rows.owners), bool)
        return np.asarray(choices(rows.targets) == self._rarer)
