"""A device's side of one stage of trees.

All that it holds follows from its rows and the fleet's forest, so it stores nothing: after a
restart it is sent the forest again.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices, Singles
from fedmocha.core.errors import PeerError
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.losses import make_loss
from fedmocha.core.metrics import Scores, evaluate
from fedmocha.device_agent.client import (
    MODEL_MISMATCH,
    REQUEST_MISMATCH,
    Client,
    Evaluation,
    MakeSolver,
    time_for_work,
)
from fedmocha.device_agent.examples import Examples, stacked_rows
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.request_checks import MALFORMED_STAGE
from fedmocha.device_agent.validation import Validation, beside_naive, in_users_units
from fedmocha.device_agent.weighting import class_weights
from fedmocha.methods.trees.bin_edges import bin_edges_from
from fedmocha.methods.trees.booster import Booster, adapt, routed, scores_of
from fedmocha.methods.trees.check import FEWEST_ROWS_CHECKED, MOST_ROWS_CHECKED, cross_validate
from fedmocha.methods.trees.messages import (
    Boosting,
    Forest,
    Growth,
    Sketch,
    TreeBatch,
    TreeSettings,
)
from fedmocha.methods.trees.terms import (
    FULL_SUM,
    LARGEST_STEP,
    MOST_BATCHES,
    RATE,
    TREES_A_BATCH,
    largest_gradient,
    loss_for,
    prior,
    shrinkages,
)
from fedmocha.models.forest import (
    HALF,
    LEAF,
    MOST_COLUMNS,
    BinEdges,
    Bins,
    Leaves,
    TreeModel,
    as_weights,
    bins_of,
    check_bin_edges,
    columns_of,
    read_halves,
    read_trees,
)
from fedmocha.models.model import model_terms
from fedmocha.preprocessing.quantiles import sketch
from fedmocha.preprocessing.rows import Rows
from fedmocha.preprocessing.schema import outputs
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.messages import FitRequest, FitResult, Setup
from fedmocha.protocol.validation import OF_TRIAL

_NO_SINGLES: Singles = np.empty(0, np.float32)
_NO_DOUBLES: Array = np.empty(0)
_LONGEST_CHECK = 600.0  # Seconds.


class _Held(NamedTuple):
    """A batch, read. Each list has an item for each trial."""

    id: int
    leaves: list[Leaves]
    shared: list[Singles]


class _Replay:
    """The forest's first batches applied to the device's rows, under several shrinkages at once.
    The last shrinkage is infinite, and gives the fleet's own model."""

    def __init__(self, boosters: list[Booster], shrinkages: tuple[float, ...]) -> None:
        self.shrinkages = shrinkages
        self.guesses = [np.stack([each.first_guess()] * len(shrinkages)) for each in boosters]
        self.values: list[list[bytes]] = []
        """For each batch and trial, under the first shrinkage."""
        self.validation: list[Singles] = []
        """Shrinkages × trials × sums: before any batch, and after each."""


class TreesClient(Client):
    """A group of one."""

    cells_for_a_thread = 2**15  # A round goes over them once for each tree.
    request_type: type = Boosting
    model_types: tuple[type, ...] = (Forest,)

    def __init__(
        self,
        setup: Setup,
        examples: Examples,
        before: Client | None,
        make_solver: MakeSolver | None = None,
    ) -> None:
        super().__init__(setup, examples, before)
        (self.transform,), schema, cover = examples.transforms, examples.schema, examples.cover
        self._targets, self._by_class = examples.targets, examples.class_weights
        plain = setup.loss == loss_for(schema) and not setup.features.components
        if not (plain and isinstance(setup.payload, TreeSettings)):
            raise PeerError(MALFORMED_STAGE)
        self._tuning = setup.tuning
        self._validation = Validation(examples, setup.held_out) if setup.tuning else None
        self._used = list(map(examples.trained_on, setup.held_out))
        # With so few rows left out, a trial's figures could be subtracted from the summary's.
        folds = [(examples.folds == fold).sum() for fold in setup.held_out if fold >= 0]
        few = any(0 < rows < cover.fewest_rows for rows in folds)
        self._cover = cover._replace(exact=cover.exact and not few)
        self._bin_edges: BinEdges | None = None
        self._bin_edges_id = 0
        self._batches: list[_Held] = []
        self._measured: _Held | None = None
        self._replay: _Replay | None = None
        if isinstance(before, TreesClient) and before._tuning and before._bin_edges:
            same = (before.transform.schema is schema, before.setup.features == setup.features)
            if all(same) and 0 <= min(setup.parents) <= max(setup.parents) < len(before._used):
                self._take_bin_edges(before._bin_edges, before._bin_edges_id)
                self._batches = [
                    _Held(id, [x[p] for p in setup.parents], [y[p] for p in setup.parents])
                    for id, x, y in before._batches
                ]

    def _design(self) -> Rows:
        return self.examples.fitted.design()

    def _boosters_for(self, bin_edges: BinEdges) -> list[Booster]:
        terms = self.transform.schema, self.setup.balanced, bin_edges.scale, self._cover
        return [Booster(self._targets, x, *terms, self.setup.payload.baseline) for x in self._used]

    def _take_bin_edges(self, bin_edges: BinEdges, id: int) -> None:
        check_bin_edges(bin_edges, self.transform.size - 1)
        self._bins: Bins = bins_of(self._design(), bin_edges)
        self._bin_edges, self._bin_edges_id, self._boosters = (
            bin_edges,
            id,
            self._boosters_for(bin_edges),
        )
        self._batches, self._measured, self._replay = [], None, None

    def fit(
        self,
        members: Sequence[int],
        requests: Sequence[FitRequest[Boosting]],
        meters: Sequence[Meter],
        serial: int,
    ) -> list[FitResult[Growth]]:
        (request,), (meter,) = requests, meters
        asked = request.payload
        if not (
            request.deadline > 0
            and math.isfinite(request.round_trip)
            and asked.shrinkage in shrinkages(self.transform.schema)
            and asked.grow <= TREES_A_BATCH
            and asked.reported <= asked.held + len(asked.settled) <= MOST_BATCHES
        ):
            raise PeerError(REQUEST_MISMATCH)
        if not asked.after:
            return [FitResult(request.id, self._sketch(meter), meter.elapsed())]
        if not self._follow(asked):
            return [FitResult(request.id, Growth(), resync=True)]
        replay = self._replay_under(asked.shrinkage)
        before = len(replay.values)
        # A deadline is meant for one batch, and a device may have many to make up.
        rounds = max(len(self._batches) - before, 1)
        meter.limit(time_for_work(rounds * request.deadline, request.round_trip))
        solved = self._catch_up(replay, meter)
        growth = replace(self._report(asked, replay), applied=len(replay.values) - before)
        if solved and asked.check:
            growth = replace(growth, errors=self._check(asked.shrinkage, meter, self.seed(serial)))
        elif solved:
            growth = self._go_on(asked, replay, growth, meter, self.seed(serial))
        return [FitResult(request.id, growth, meter.elapsed(), solved, theta=float(not solved))]

    def _sketch(self, meter: Meter) -> Growth:
        """Of the rows that the last trial trains on, which are never the test rows. But with a
        clock the columns of all rows are sketched, or no tree could ever split the newest."""
        whole, used = self._design(), self._used[-1]
        design, targets = Rows(whole.matrix[used], whole.offset), self._targets[:, used]
        rows = targets.shape[1]
        if rows < FEWEST_ROWS:
            return Growth(rows, Sketch((), _NO_SINGLES, 0.0))
        columns, cover = _worth_splitting(design, targets), self._cover
        spread = 0.0
        if not self.transform.schema.classes:
            spread = float(np.cov(targets[0], ddof=0, aweights=cover.weights(rows))) ** 0.5
        if self.transform.schema.times and not self.transform.schema.window:
            tested, tests = self.examples.tested([] if self.setup.refit else [0])
            design = stacked_rows([whole, tests.design()]) if tested else whole
            rows = design.matrix.shape[0]
        points = [sketch(block, cover).ravel() for _, block in columns_of(design, columns)]
        meter.spend(len(columns) * rows * math.log2(rows))
        flat = np.concatenate([_NO_SINGLES, *points])
        return Growth(rows, Sketch(tuple(columns.tolist()), flat, spread))

    def _check(self, shrinkage: float, meter: Meter, seed: int) -> Singles:
        """On the rows of its sketch. No round waits for it, so it has no deadline."""
        rows, schema = np.flatnonzero(self._used[-1]), self.transform.schema
        sketched = self._sketch(meter)
        if len(rows) < FEWEST_ROWS_CHECKED or not ((sketch := sketched.sketch) and sketch.columns):
            return _NO_SINGLES
        assert self._bin_edges
        own_edges, random = (
            bin_edges_from([(sketch, sketched.rows)], schema),
            np.random.default_rng(seed),
        )
        rows = np.sort(random.permutation(rows)[:MOST_ROWS_CHECKED])
        design, targets = self._design(), self._targets[:, rows]
        labels = np.unique(targets > 0, axis=1, return_inverse=True)[1].ravel()
        terms = schema, self.setup.balanced, self._bin_edges.scale, self._cover
        meter.limit(meter.elapsed() + _LONGEST_CHECK)
        errors = cross_validate(
            lambda used: Booster(targets, used, *terms),
            labels if schema.classes else np.zeros_like(labels),
            [(each.leaves[-1], each.shared[-1]) for each in self._batches],
            shrinkage,
            self._bins.take(rows, axis=1),
            bins_of(Rows(design.matrix[rows], design.offset), own_edges),
            random,
            meter,
        )
        return errors if schema.classes else np.sqrt(errors)

    def _id_at(self, count: int) -> int:
        return self._batches[count - 1].id if count else self._bin_edges_id

    def _follow(self, asked: Boosting) -> bool:
        """Make the forest here the one that the request speaks of. False if too little is known."""
        if asked.bin_edges and asked.after != self._bin_edges_id:
            self._take_bin_edges(asked.bin_edges, asked.after)
        if asked.held > len(self._batches) or self._id_at(asked.held) != asked.after:
            return False
        for place, batch in enumerate(asked.settled, asked.held):
            if place < len(self._batches) and self._batches[place].id == batch.id:
                continue
            if not (batch.trees or (self._measured and self._measured.id == batch.id)):
                return False
            leaves = self._read(batch).leaves
            if len(batch.shared) != len(leaves):
                raise PeerError(REQUEST_MISMATCH)
            shared = [self._values(*each, 1) for each in zip(batch.shared, leaves, strict=True)]
            self._truncate(place)
            self._batches.append(_Held(batch.id, leaves, shared))
        self._truncate(asked.held + len(asked.settled))
        return True

    def _read(self, batch: TreeBatch) -> _Held:
        if self._measured and self._measured.id == batch.id:
            return self._measured
        if len(batch.trees) != len(self._used):
            raise PeerError(REQUEST_MISMATCH)
        assert self._bin_edges
        return _Held(
            batch.id, [read_trees(x, self._bin_edges, TREES_A_BATCH) for x in batch.trees], []
        )

    def _values(self, data: bytes, leaves: Leaves, rate: float) -> Singles:
        return read_halves(data, (len(leaves), len(self._targets)), rate * LARGEST_STEP)

    def _truncate(self, count: int) -> None:
        del self._batches[count:]
        if self._replay and len(self._replay.values) > count:
            self._replay = None

    def _replay_under(self, shrinkage: float) -> _Replay:
        wanted = (
            shrinkages(self.transform.schema)
            if self._tuning
            else tuple(sorted({shrinkage, math.inf}))
        )
        if self._replay is None or self._replay.shrinkages != wanted:
            self._replay = _Replay(self._boosters, wanted)
            self._validate(self._replay)
        return self._replay

    def _catch_up(self, replay: _Replay, meter: Meter) -> bool:
        """Apply one batch at least, and return whether there was time for all."""
        for count, (_, leaves, shared) in enumerate(self._batches[len(replay.values) :]):
            if count and not meter.grant():
                return False
            values = []
            for trial, booster in enumerate(self._boosters):
                trees = routed(self._bins, leaves[trial])
                tracks = zip(replay.guesses[trial], replay.shrinkages, strict=True)
                own = [booster.apply(trees, shared[trial], *track, meter) for track in tracks]
                values.append(b"" if self._tuning else own[0].astype(HALF).tobytes())
            replay.values.append(values)
            self._validate(replay)
        return True

    def _validate(self, replay: _Replay) -> None:
        if self._validation is None:
            return
        sums = np.empty((len(replay.shrinkages), len(self._used), len(OF_TRIAL)), np.float32)
        for trial, (booster, guesses) in enumerate(
            zip(self._boosters, replay.guesses, strict=True)
        ):
            rows = np.flatnonzero(self.examples.folds == self.setup.held_out[trial])
            for track, losses in enumerate(booster.losses(guesses, rows)):
                scores = booster.scores(guesses[track, rows])
                sums[track, trial] = self._validation.of_trial(scores, losses, rows)
        replay.validation.append(sums)

    def _report(self, asked: Boosting, replay: _Replay) -> Growth:
        growth = Growth(len(self._by_class), reached=len(replay.values))
        if self._validation:
            sums = np.array(replay.validation[asked.reported :], np.float32).ravel()
            return replace(growth, validation=sums, folds=self._validation.of_folds.ravel())
        trials, new = range(len(self._used)), replay.values[asked.reported :]
        growth = replace(growth, values=tuple(b"".join(x[t] for x in new) for t in trials))
        if self.transform.schema.classes:
            return growth
        starts = tuple(float(each.start[0]) for each in self._boosters)
        return replace(growth, starts=starts, scales=tuple(each.scale for each in self._boosters))

    def _go_on(
        self, asked: Boosting, replay: _Replay, growth: Growth, meter: Meter, seed: int
    ) -> Growth:
        """Measure the open batch against the fleet's model, and grow trees on the device's own."""
        own, random = replay.shrinkages.index(asked.shrinkage), np.random.default_rng(seed)
        heaviest = largest_gradient(self.transform.schema, self.setup.balanced)
        # A regression's own model soon fits its noise, which hides what the fleet's still lacks.
        grown_on = own if self.transform.schema.classes or random.random() < 0.5 else -1
        batch = self._read(asked.measure) if asked.measure else None
        self._measured, sums, grown = batch or self._measured, [], []
        for trial, booster in enumerate(self._boosters):
            guesses = replay.guesses[trial]
            guess = guesses[grown_on].copy()
            if batch:
                trees = routed(self._bins, batch.leaves[trial])
                found = booster.measure(trees, guesses[-1].copy(), meter)
                found *= FULL_SUM / (heaviest * growth.rows)
                sums.append(np.clip(found, -FULL_SUM, FULL_SUM).astype(HALF).tobytes())
                if asked.grow:
                    booster.measure(trees, guess, meter)
            if asked.grow:
                grown.append(booster.grow(self._bins, guess, asked.grow, random, meter))
        need = min(self._boosters[0].need(replay.guesses[0][own]) / heaviest, 1.0)
        return replace(growth, sums=tuple(sums), trees=tuple(grown), need=need)

    def recall(self, member: int, payload: Any) -> Any:
        """While tuning goes on, the fleet's forest is one that the device holds."""
        if not (isinstance(payload, Forest) and payload.to_adapt) or payload.bin_edges:
            return payload
        if self._id_at(len(self._batches)) != payload.last:
            return None
        trees = b"".join(each.leaves[0].tobytes() for each in self._batches)
        values = b"".join(each.shared[0].astype(HALF).tobytes() for each in self._batches)
        return replace(payload, bin_edges=self._bin_edges, trees=(trees,), values=(values,))

    def _read_model(self, forest: Forest) -> tuple[BinEdges, list[tuple[Leaves, Any]]]:
        """Each trial's leaves and weights."""
        replay, trials = self._replay, range(len(self._used))
        if forest.shrinkage not in shrinkages(self.transform.schema) or self._tuning:
            raise PeerError(MODEL_MISMATCH)
        if bin_edges := forest.bin_edges:
            check_bin_edges(bin_edges, self.transform.size - 1)
            leaves = [read_trees(x, bin_edges, MOST_BATCHES * TREES_A_BATCH) for x in forest.trees]
            values = list(forest.values)
        elif (
            (bin_edges := self._bin_edges)
            and replay
            and self._id_at(len(replay.values)) == forest.last
        ):
            batches = self._batches[: len(replay.values)]
            joined = (b"".join(each.leaves[t].tobytes() for each in batches) for t in trials)
            leaves = [np.frombuffer(each, LEAF) for each in joined]
            values = [b"".join(each[t] for each in replay.values) for t in trials]
        else:
            raise PeerError(MODEL_MISMATCH)
        if not len(leaves) == len(values) == len(trials):
            raise PeerError(MODEL_MISMATCH)
        parts = zip(leaves, values, self._boosters_for(bin_edges), strict=True)
        own = [(x, as_weights(self._values(v, x, RATE), b.start, b.scale)) for x, v, b in parts]
        return bin_edges, own

    @classmethod
    def fleet_model(
        cls, setup: Setup, transform: Transform, payload: Forest, name: str
    ) -> TreeModel:
        forest, schema = payload, transform.schema
        whole = len(forest.trees) == len(forest.values) == 1
        if not (forest.bin_edges and whole and forest.shrinkage in shrinkages(schema)):
            raise PeerError(MODEL_MISMATCH)
        check_bin_edges(forest.bin_edges, transform.size - 1)
        leaves = read_trees(forest.trees[0], forest.bin_edges, MOST_BATCHES * TREES_A_BATCH)
        shared = read_halves(forest.values[0], (len(leaves), outputs(schema)), LARGEST_STEP)
        start = prior(schema, setup.balanced) if schema.classes else np.zeros(1)
        scale = 1.0 if schema.classes else forest.bin_edges.scale
        return TreeModel(
            devices=(name,),
            weights=as_weights((RATE * shared).astype(HALF), start, scale)[None],
            adaptation=_NO_DOUBLES,
            bin_edges=forest.bin_edges,
            leaves=leaves,
            shared=shared,
            shrinkage=forest.shrinkage,
            **model_terms(schema, setup),
        )

    def model(self, member: int, payload: Forest, name: str, meter: Meter) -> TreeModel:
        if payload.to_adapt:
            fleets = self.fleet_model(self.setup, self.transform, payload, name)
            return adapt(fleets, self.examples.datasets[0].table, name, meter)
        bin_edges, ((leaves, weights), *_) = self._read_model(payload)
        return TreeModel(
            devices=(name,),
            weights=weights[None],
            adaptation=_NO_DOUBLES,
            bin_edges=bin_edges,
            leaves=leaves,
            shared=np.empty((0, len(self._targets)), np.float32),
            shrinkage=payload.shrinkage,
            **model_terms(self.transform.schema, self.setup),
        )

    def evaluate(
        self, members: Sequence[int], payloads: Sequence[Forest], *, breakdown: bool
    ) -> list[Evaluation]:
        (forest,) = payloads
        if forest.to_adapt:
            return [Evaluation()]
        bin_edges, trials = self._read_model(forest)
        bins = self._bins if bin_edges is self._bin_edges else bins_of(self._design(), bin_edges)
        return [self._evaluation(bins, trials, bin_edges, breakdown=breakdown)]

    def _evaluation(
        self,
        bins: Bins,
        trials: Sequence[tuple[Leaves, Array]],
        bin_edges: BinEdges,
        *,
        breakdown: bool,
    ) -> Evaluation:
        """The last trial has not seen the test rows."""
        train = self._scores(
            scores_of(bins, *trials[0]), self._targets, self.examples.fitted.origins
        )
        tested, selected = self.examples.tested([0])
        if not tested:
            return Evaluation(train)
        scores = scores_of(bins_of(selected.design(), bin_edges), *trials[-1])
        targets, alone = selected.targets(), np.zeros(1, np.intp)
        tests = [self._scores(scores, targets, selected.origins, breakdown)]
        tests = beside_naive(tests, self.examples, alone, scores, selected, refit=self.setup.refit)
        return Evaluation(train, *tests)

    def _scores(
        self, scores: Array, targets: Array, origins: Array | None, breakdown: bool = False
    ) -> Scores:
        schema = self.transform.schema
        found = evaluate(
            make_loss(self.setup.loss, self.setup.loss_width),
            scores,
            targets,
            class_weights(targets, schema, self.setup.balanced),
            classes=bool(schema.classes),
            target_gain=self.transform.target_gain,
            floor=self.transform.floor,
            breakdown=breakdown,
            fewest_rows=self.examples.cover.fewest_rows,
        )
        return in_users_units([found], scores, origins)[0]


def _worth_splitting(design: Rows, targets: Array) -> Indices:
    """Of more columns than bin edges can have, those that correlate most with the target."""
    matrix, columns = design.matrix, np.arange(design.matrix.shape[1] - 1)
    if design.sparse:
        filled = np.bincount(matrix.indices[matrix.data != 0], minlength=matrix.shape[1])
        columns = columns[filled[:-1] >= FEWEST_ROWS]
    if len(columns) <= MOST_COLUMNS:
        return columns
    centred, merit = targets - targets.mean(axis=1, keepdims=True), np.empty(len(columns))
    for span, block in columns_of(design, columns):
        merit[span] = ((block @ centred.T) ** 2).sum(axis=1) / (block.var(axis=1) + 1e-30)
    return np.sort(columns[np.argsort(-merit, kind="stable")[:MOST_COLUMNS]])
