"""A device's own forest, for the baseline of training alone. It is grown as the fleet's is: until
the newest fold gains no more, and then further on all rows."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Mask
from fedmocha.device_agent.client import Evaluation, time_for_work
from fedmocha.device_agent.meter import ClockMeter, Meter
from fedmocha.methods.trees.bin_edges import bin_edges_from
from fedmocha.methods.trees.booster import Booster, routed
from fedmocha.methods.trees.client import TreesClient
from fedmocha.methods.trees.curves import has_levelled_off
from fedmocha.methods.trees.messages import Alone
from fedmocha.methods.trees.terms import (
    FEWEST_TREES,
    MOST_FURTHER,
    MOST_TUNED_TREES,
    TREES_A_BATCH,
    shrinkages,
)
from fedmocha.models.forest import LEAF, Leaves, as_weights, bins_of
from fedmocha.protocol.messages import FitRequest, FitResult


class AloneClient(TreesClient):
    request_type, model_types = Alone, (Alone,)
    _meter: Meter
    """Of the request under way."""
    _forest: tuple[Leaves, Array]

    def fit(
        self,
        members: Sequence[int],
        requests: Sequence[FitRequest[Any]],
        meters: Sequence[Meter],
        serial: int,
    ) -> list[FitResult[Any]]:
        (request,), (self._meter,) = requests, meters
        self._meter.limit(time_for_work(request.deadline, request.round_trip))
        solved = all(self._meter.grant() for _ in self._batches_grown)
        seconds = self._meter.elapsed()
        return [FitResult(request.id, Alone(), seconds, solved, theta=float(not solved))]

    def evaluate(
        self, members: Sequence[int], payloads: Sequence[Any], *, breakdown: bool
    ) -> list[Evaluation]:
        self._meter = ClockMeter()
        self._meter.limit(math.inf)
        for _ in self._batches_grown:  # Any are left only if the device has been restarted.
            pass
        assert self._bin_edges
        return [self._evaluation(self._bins, [self._forest], self._bin_edges, breakdown=breakdown)]

    @cached_property
    def _batches_grown(self) -> Iterator[None]:
        """Pauses after each, so that the work can span rounds."""
        sketched, schema = self._sketch(self._meter), self.transform.schema
        sketch = sketched.sketch
        found = [(sketch, sketched.rows)] if sketch and sketch.columns else []
        self._bin_edges = bin_edges_from(found, schema)
        self._bins = bins_of(self._design(), self._bin_edges)
        random = np.random.default_rng(self.seed(0))

        held_out = self.examples.folds == 0
        booster, rows = self._booster(~held_out), np.flatnonzero(held_out)
        guess, batches = booster.first_guess(), list[Leaves]()
        losses = [booster.losses(guess[None], rows) @ self._by_class[rows]]
        while len(batches) < MOST_TUNED_TREES // TREES_A_BATCH:
            batches.append(self._grow(booster, guess, random))
            self._apply(booster, guess, batches[-1])
            losses.append(booster.losses(guess[None], rows) @ self._by_class[rows])
            yield
            if has_levelled_off(np.array(losses)):
                break

        del batches[int(np.argmin(losses)) :]
        further = min(len(batches) // 2, MOST_FURTHER // TREES_A_BATCH)
        booster, values = self._booster(np.ones_like(held_out)), []
        guess = booster.first_guess()
        for place in range(max(len(batches) + further, FEWEST_TREES // TREES_A_BATCH)):
            if place == len(batches):
                batches.append(self._grow(booster, guess, random))
            values.append(self._apply(booster, guess, batches[place]))
            yield
        weights = as_weights(np.concatenate(values), booster.start, booster.scale)
        self._forest = np.concatenate(batches), weights

    def _booster(self, used: Mask) -> Booster:
        assert self._bin_edges
        terms = self.transform.schema, self.setup.balanced, self._bin_edges.scale
        return Booster(self._targets, used, *terms, baseline="local")

    def _grow(self, booster: Booster, guess: Array, random: np.random.Generator) -> Leaves:
        if not len(self._bins):
            return np.empty(0, LEAF)
        return np.frombuffer(
            booster.grow(self._bins, guess, TREES_A_BATCH, random, self._meter), LEAF
        )

    def _apply(self, booster: Booster, guess: Array, leaves: Leaves) -> Array:
        nothing_shared = np.zeros((len(leaves), len(self._targets)))
        least_shrinkage = shrinkages(self.transform.schema)[0]
        trees = routed(self._bins, leaves)
        return booster.apply(trees, nothing_shared, guess, least_shrinkage, self._meter)
