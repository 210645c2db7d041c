"""Boosting on one device's rows."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices, Mask
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.losses import log_softmax
from fedmocha.data.table import Table
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.weighting import class_weights
from fedmocha.kernels import compiled
from fedmocha.methods.trees.terms import LARGEST_STEP, RATE, TREES_A_BATCH, prior
from fedmocha.models.forest import (
    HALF,
    LEAF,
    MOST_LEAVES,
    ROOT,
    Bins,
    Leaves,
    TreeModel,
    as_weights,
    bins_of,
)
from fedmocha.preprocessing.cleaning import with_targets
from fedmocha.preprocessing.cover import NO_COVER, Cover
from fedmocha.protocol.outline import Schema

_MOST_ROWS_GROWN_ON = 8192
_COLUMN_SHARE, _FEWEST_COLUMNS, _MOST_COLUMNS_TRIED = 0.3, 48, 192
_MOST_RAISED = 0.125
_FLEETS_ROWS = 2  # What the fleet's scale counts for beside a device's rows.
_CELL_FLOPS = 8  # For a row, an output and a tree.
_DEPTH = 5
_LEAST_CHANCE = 1e-300
_LONGEST = 60.0  # Seconds.


class Routed(NamedTuple):
    found: Bins
    """Trees × rows."""
    edges: Indices


def routed(bins: Bins, leaves: Leaves) -> Routed:
    edges = np.append(np.flatnonzero(leaves["parent"] == ROOT), len(leaves)).astype(np.int64)
    splits = leaves["parent"].copy(), leaves["threshold"].copy(), leaves["column"].astype(np.int32)
    found = np.zeros((len(edges) - 1, bins.shape[1]), np.uint8)
    compiled.route(bins, *splits, edges, found)
    return Routed(found, edges)


class Raised(NamedTuple):
    """For each column that is nearly always in its lowest bin, as a word's or a category's is, the
    rows where it is not. A tree is grown on those alone."""

    is_listed: Mask
    rows: Indices
    edges: Indices
    """Of each column's part of `rows`."""


def _raised(bins: Bins) -> Raised:
    counts = np.array([np.count_nonzero(column) for column in bins], np.int64)
    is_listed = counts < _MOST_RAISED * bins.shape[1]
    rows = [np.flatnonzero(bins[column] > 0) for column in np.flatnonzero(is_listed)]
    edges = np.append(0, np.cumsum(counts * is_listed))
    return Raised(is_listed, np.concatenate([edges[:0], *rows]).astype(np.int32), edges)


def _pieces(leaves: Leaves) -> list[slice]:
    """A forest a few trees at a time, so that their routes stay small."""
    starts = [*np.flatnonzero(leaves["parent"] == ROOT)[::TREES_A_BATCH].tolist(), len(leaves)]
    return list(map(slice, starts, starts[1:]))


def scores_of(bins: Bins, leaves: Leaves, weights: Floats) -> Array:
    """What `TreeModel` computes with NumPy alone, and several times sooner."""
    values = np.ascontiguousarray(weights.T, np.float64)
    scores = np.tile(values[-1], (bins.shape[1], 1))
    for piece in _pieces(leaves):
        compiled.add_trees(*routed(bins, leaves[piece]), values[piece], scores)
    return scores.T


class Booster:
    """One trial. A guess is what some model says of each row, in the form that the kernels have."""

    def __init__(
        self,
        targets: Array,
        used: Mask,
        schema: Schema,
        balanced: bool,
        fleets_scale: float,
        cover: Cover = NO_COVER,
        baseline: str = "",
    ) -> None:
        self._classes, self._rows = bool(schema.classes), np.flatnonzero(used).astype(np.int32)
        self._weight = class_weights(targets, schema, balanced) * used
        # Few rows reach a leaf, so its sums would differ from the last version's by one or two.
        self._weight *= cover.milder_weights(len(used))
        if self._classes:
            self.start, self.scale = prior(schema, balanced), 1.0
            target = (targets > 0).astype(np.float64)
            if baseline in ("local", "intercepts"):
                self.start = _own_prior(target, self._weight, self.start)
        else:
            start, self.scale = _start_and_scale(targets[0, used], schema, fleets_scale, cover)
            if baseline == "global":
                start, self.scale = 0.0, fleets_scale
            self.start, target = np.array([start]), (targets - start) / self.scale
        self._target = np.ascontiguousarray(target.T)
        self._all = np.ones(len(targets), bool)
        # That a device never labelled a class is no evidence against it.
        self._labelled = self._target[used].any(axis=0) if len(targets) > 1 else self._all
        if self._classes and len(targets) == 1:
            self._labelled = self._all & (0 < self._target[used].sum() < len(self._rows))
        self._grown_on: Bins | None = None

    def first_guess(self) -> Array:
        guess = np.exp(self.start) if self._classes else np.zeros(1)
        return np.tile(guess / guess.sum() if len(guess) > 1 else guess, (len(self._target), 1))

    def apply(
        self, trees: Routed, shared: Floats, guess: Array, shrinkage: float, meter: Meter
    ) -> Array:
        """Add the trees to the guess, and return the device's values in them."""
        values = shared.astype(np.float64)
        personal = np.logical_and(self._labelled, shrinkage < math.inf)
        self._boost(trees, guess, personal, shrinkage, values, meter)
        return values

    def measure(self, trees: Routed, guess: Array, meter: Meter) -> Array:
        """The sums of gradients and curvatures in each leaf. The fleet's values are not known yet,
        so the guess moves by the device's own, lest every tree correct the same error."""
        values = np.zeros((trees.edges[-1], len(self.start)))
        return self._boost(trees, guess, self._all, 1.0, values, meter)

    def _boost(
        self,
        trees: Routed,
        guess: Array,
        personal: Mask,
        shrinkage: float,
        values: Array,
        meter: Meter,
    ) -> Array:
        sums, counts = np.zeros((len(values), 2, values.shape[1])), np.zeros(len(values), np.int64)
        rows = self._target, self._weight, guess, self._classes
        terms = shrinkage, RATE, LARGEST_STEP, FEWEST_ROWS
        compiled.boost(*trees, *rows, personal, *terms, values, sums, counts)
        meter.spend(_CELL_FLOPS * guess.size * len(trees.found))
        return sums

    def _chances(self, guess: Array) -> Array:
        return guess / (1 + guess) if self._classes and guess.shape[-1] == 1 else guess

    def need(self, guess: Array) -> float:
        if len(self._rows) < 2 * FEWEST_ROWS:
            return 0.0
        errors = np.abs(self._target - self._chances(guess))
        return float((self._weight @ errors).mean()) / len(self._rows)

    def losses(self, guesses: Array, rows: Indices) -> Array:
        """Guesses × those rows: the log loss, or half of the squared error."""
        guesses, target = guesses[:, rows], self._target[rows]
        if not self._classes:
            return np.asarray((self.scale * (guesses - target)[..., 0]) ** 2 / 2)
        if target.shape[1] == 1:
            return np.asarray(np.log1p(np.where(target > 0, 1 / guesses, guesses))[..., 0])
        return np.asarray(
            -np.log(np.minimum(guesses[:, np.arange(len(rows)), target.argmax(1)], 1))
        )

    def scores(self, guess: Array) -> Array:
        """Outputs × rows, as a model has them."""
        if not self._classes:
            return np.asarray(self.start + self.scale * guess.T)
        return np.asarray(np.log(np.maximum(guess.T, _LEAST_CHANCE)))

    def errors(self, guess: Array) -> Array:
        """For each row: whether its class is mistaken, or the squared error."""
        if not self._classes:
            return np.asarray((self.scale * (guess - self._target)[:, 0]) ** 2)
        if guess.shape[1] == 1:
            return np.asarray((guess > 1)[:, 0] != self._target[:, 0], np.float64)
        return np.asarray(guess.argmax(axis=1) != self._target.argmax(axis=1), np.float64)

    def grow(
        self, bins: Bins, guess: Array, count: int, random: np.random.Generator, meter: Meter
    ) -> bytes:
        """Up to `count` trees: one at least is tried, and the others while there is time."""
        chances = self._chances(guess)
        hessian = (chances * (1 - chances)).mean(axis=1) if self._classes else np.ones(len(guess))
        slopes = np.column_stack([self._target - chances, hessian]) * self._weight[:, None]
        tried = min(max(round(_COLUMN_SHARE * len(bins)), _FEWEST_COLUMNS), _MOST_COLUMNS_TRIED)
        table, trees = np.zeros((MOST_LEAVES, 3), np.int32), b""
        table[0, 0] = ROOT
        if bins is not self._grown_on:
            self._grown_on, self._raised = bins, _raised(bins)
        for _ in range(count):
            rows = self._rows.copy()
            if len(rows) > _MOST_ROWS_GROWN_ON:
                rows = np.sort(random.choice(rows, _MOST_ROWS_GROWN_ON, replace=False))
            columns = random.permutation(len(bins))[:tried].astype(np.int64)
            draws = random.random((2 * MOST_LEAVES, len(columns)))
            size = compiled.grow(
                bins, self._raised, rows, columns, slopes, FEWEST_ROWS, draws, table
            )
            if size > 1:
                trees += np.array(list(map(tuple, table[:size].tolist())), LEAF).tobytes()
            meter.spend(_DEPTH * len(rows) * len(columns) * (slopes.shape[1] + 1))
            if not meter.grant():
                break
        return trees


def _own_prior(target: Array, weight: Array, fleets: Array) -> Array:
    """A device's own shares of the classes, to which the fleet's add a row or two."""
    if len(target) == 1:
        target, fleets = np.vstack([1 - target, target]), np.append(0, fleets)
    logs = np.log(target @ weight + _FLEETS_ROWS * np.exp(log_softmax(fleets, axis=0)))
    return np.asarray(np.diff(logs) if len(logs) == 2 else logs - logs.mean())


def _start_and_scale(
    values: Array, schema: Schema, fleets_scale: float, cover: Cover
) -> tuple[float, float]:
    """A device's own level and size, each drawn towards the fleet's where its rows are few."""
    count = len(values)
    if count < FEWEST_ROWS:
        return 0.0, fleets_scale
    weights = cover.weights(count)
    mean = float(np.average(values, weights=weights))
    spread = float(np.average((values - mean) ** 2, weights=weights)) ** 0.5
    spread = max(spread, fleets_scale / 1000)
    scale = spread * (fleets_scale / spread) ** (_FLEETS_ROWS / (count + _FLEETS_ROWS))
    between = count * (schema.target_spread or fleets_scale) ** 2
    return mean * between / (between + scale**2), scale


def adapt(model: TreeModel, table: Table, name: str, meter: Meter) -> TreeModel:
    """A model for a device that took no part, found as a member's is. Once the meter has run out,
    the remaining trees keep the fleet's values."""
    weights, transform = model.weights_of(None), model.transform
    if len(table) and len(model.shared) == len(model.leaves):
        table = with_targets(table)
        targets, known = transform.targets(table, None), transform.labelled(table)
        used = np.ones(len(table), bool) if known is None else known
        booster = Booster(targets, used, model.schema, model.balanced, model.bin_edges.scale)
        bins, guess = bins_of(transform.rows(table, None), model.bin_edges), booster.first_guess()
        values = RATE * model.shared.astype(np.float64)
        meter.limit(_LONGEST)
        for piece in _pieces(model.leaves):
            if meter.grant():
                trees = routed(bins, model.leaves[piece])
                values[piece] = booster.apply(
                    trees, model.shared[piece], guess, model.shrinkage, meter
                )
        weights = as_weights(values.astype(HALF), booster.start, booster.scale)
    return replace(model, devices=(name,), weights=weights[None], scaling={})
