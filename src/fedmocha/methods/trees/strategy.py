"""The fleet's forest: bin edges, and then batches of trees that are only ever added to.

A batch is grown in one round, measured in the next, and applied by each device whenever it hears of
it. So a missing result only leaves one device out of a sum, and a device that has been away replays
what it missed.
"""

import math
from collections.abc import Mapping, Sequence, Set
from copy import copy
from dataclasses import astuple, dataclass, field, replace
from itertools import accumulate, pairwise
from statistics import median_low
from typing import Any, Self

import numpy as np

from fedmocha.coordinator.plan.validation import tuning_scores
from fedmocha.coordinator.quorum import has_quorum
from fedmocha.coordinator.stage import Stage
from fedmocha.coordinator.strategy import Aggregation, ByDevice, ModelUpdates, Retired, Strategy
from fedmocha.core.arrays import Array, Indices, Mask, Singles
from fedmocha.core.errors import PeerError
from fedmocha.core.snapshot import unnest
from fedmocha.methods.trees.bin_edges import bin_edges_from
from fedmocha.methods.trees.curves import PATIENCE, best_choice, has_levelled_off
from fedmocha.methods.trees.guards import (
    check_comparison,
    check_model,
    check_sketch,
    read_sums,
    read_validation,
)
from fedmocha.methods.trees.messages import Boosting, Forest, Growth, Sketch, TreeBatch
from fedmocha.methods.trees.say import APART_WAIT, Say, named_devices, period, worth_regrowing
from fedmocha.methods.trees.setup import trees_setup
from fedmocha.methods.trees.terms import (
    FEWEST_TREES,
    FULL_SUM,
    LARGEST_STEP,
    MOST_BATCHES,
    MOST_FURTHER,
    MOST_TUNED_TREES,
    RATE,
    TREES_A_BATCH,
    largest_gradient,
    prior,
    shrinkages,
)
from fedmocha.models.forest import (
    HALF,
    LEAF,
    MOST_LEAVES,
    ROOT,
    BinEdges,
    TreeModel,
    as_weights,
    pack_bin_edges,
    read_trees,
    unpack_bin_edges,
)
from fedmocha.models.model import model_terms
from fedmocha.preprocessing.schema import outputs
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.messages import FitRequest, FitResult
from fedmocha.protocol.outline import Schema
from fedmocha.protocol.validation import LOSS, OF_FOLD, OF_TRIAL

_MOST_TUNED_BATCHES = 72
_UNTUNED_TREES = 500
_MOST_VALUES, _MOST_VALUES_A_DEVICE = 2**27, 2**23
_REPLAYS_A_ROUND = 4  # Batches that take as long to apply as a round takes in all.
_MOST_SKETCHES = 256
_RECENT = 6  # Rounds for which a silent device is still waited for.
_MOST_BARREN = 4  # Rounds in a row in which no device could split its rows.
_MOST_ROWS = 2**40
# In turns, a batch is grown by a few devices and measured by the next few. Later batches make up
# for the others' absence from it.
_BATCHES_A_PERIOD, _FEWEST_MEASURING, _MOST_MEASURING = 6, 5, 20
_LEAST_TRUST = 0.4
_MOST_ROUNDS_A_TURN = 5
_ROUNDS_TO_DELIVER = 3  # Between the check that finds a forest wanting, and growing it again.


@dataclass(slots=True)
class _Grower:
    """What the coordinator knows of one device."""

    heard: float
    """The stage's age when it last got on with its work."""
    size: int = 0
    """Its rows; 0 until it has applied the bin edges."""
    error: float = 1.0
    """The mean size of its gradients."""
    held: int = -1
    """The batches that it has been sent, or -1 if it may lack the bin edges."""
    measured: int = 0
    """The id of the last batch that it has measured."""
    applied: int = -1
    """The batches that it had applied at its last result, which a restart sets back."""
    reported: int = 0
    contributed: bool = False
    """The forest would be another without it."""
    current: bool = False
    """It has contributed from its present rows."""
    outcome: list[bytes] = field(default_factory=list)
    """Its values in each trial or, in tuning, its `Growth.validation` and `Growth.folds`."""
    starts: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    say: Say = field(default_factory=Say)


_STORED = ("size", "held", "reported", "contributed", "current")


def _count(trees: bytes) -> int:
    return trees[:: LEAF.itemsize].count(ROOT)


def _values(outcome: list[bytes], fleets: bytes, trial: int) -> bytes:
    """A device's own, and the fleet's in the batches that it has not reported."""
    own = outcome[trial] if outcome else b""
    return own + fleets[len(own) :]


class TreesStrategy(Strategy):
    result_type = Growth
    stops_itself = sets_apart = True

    def __init__(
        self, stage: Stage, schema: Schema, key: int, names: list[str], entered: Mask
    ) -> None:
        super().__init__(stage, schema, key, names, entered)
        job, self._trials = stage.candidates[0], range(len(stage.held_out))
        self._outputs, self._shrinkages = outputs(schema), shrinkages(schema)
        self.setup = trees_setup(stage, schema, key)
        self._sums_of_a_batch = len(self._shrinkages), len(self._trials), len(OF_TRIAL)
        self._width = Transform(schema, self.setup.features).size - 1
        self._shrinkage, self._wanted = self._shrinkages[1], MOST_TUNED_TREES
        if not stage.tuning:
            self._wanted = min(_UNTUNED_TREES, self._within_rounds(job.max_rounds))
        self._age = 0.0
        """In rounds. One with few results counts for less, or a quick device would soon be taken
        for the whole fleet."""
        self._moved = True
        self._regrowing = False
        """A forest that replaces a finished one is nobody's model until it is whole."""
        self._regrowths = 0
        """For devices that were underserved."""
        self._set_apart: set[str] = set()
        """By the coordinator, and not by a check."""
        self._validation = np.empty((0, 2))
        """From tuning, to be shown: how many trees, and the mean score with so many."""
        self._members = [_Grower(0.0) for _ in names]
        self._start_afresh()

    @staticmethod
    def _within_rounds(max_rounds: int | None) -> int:
        """The trees that a final stage has time for, in its half of the rounds."""
        return TREES_A_BATCH * max((max_rounds or 4 * MOST_BATCHES) // 2 - 4, 2)

    def _start_afresh(self) -> None:
        self._bin_edges: BinEdges | None = None
        self._bin_edges_id, self._barren, self._stopped = 0, 0.0, False
        self._sketches: dict[int, tuple[Sketch, int]] = {}
        self._batches: list[TreeBatch] = []
        self._open: TreeBatch | None = None
        self._sums: list[Array] = []
        self._grown: list[list[bytes]] = []
        self._tries = 0
        """The results that devices which are apart have sent for their next batch."""
        self._regrow_at = math.inf
        self._members = [_Grower(self._age, say=x.say.in_next_forest()) for x in self._members]

    def _renew(self) -> None:
        self._regrowing |= self.stage.final and self._stopped and bool(self.entered.any())
        self._start_afresh()

    @property
    def entered(self) -> Mask:
        return np.array([each.size > 0 and not self._regrowing for each in self._members], bool)

    @property
    def is_whole(self) -> bool:
        return self._stopped

    @property
    def movement(self) -> float:
        return float(self._moved)

    @property
    def workload(self) -> float:
        """A stage that inherits a forest starts with every device's replay of it."""
        return max(len(self._batches) / _REPLAYS_A_ROUND, 1.0) if self._age == 0 else 1.0

    @property
    def finished(self) -> bool:
        if self.stage.final:
            checked = not any(map(self._is_to_check, self._members))
            return super().finished and checked and self._regrow_at == math.inf
        if not self.stage.tuning:
            return self._stopped
        if not self._stopped:
            return False
        best = self._choice()[0]
        reached = [each.reported >= best for each in self._recent()]
        return has_quorum(sum(reached), len(reached)) if self.in_turns else all(reached)

    def converged(self) -> bool:
        behind = (each.size and each.reported < len(self._batches) for each in self._members)
        return self._stopped and not (self.stage.final and any(behind))

    def _sharing(self) -> list[_Grower]:
        """Those whose sums make the fleet's leaf values."""
        return [each for each in self._members if not each.say.apart] or self._members

    def _recent(self) -> list[_Grower]:
        if self.in_turns:
            return self._sharing()
        return [each for each in self._sharing() if each.heard > self._age - _RECENT]

    def _measuring(self) -> int:
        """In turns: how many devices a batch takes."""
        sharing = len(self._sharing())
        share = min(max(sharing // _BATCHES_A_PERIOD, _FEWEST_MEASURING), _MOST_MEASURING)
        return min(share, math.ceil(2 * sharing / 3))

    def has_work(self, rows: Indices, rounds: Array) -> Mask:
        busy = [self._has_work(self._members[row]) for row in rows.tolist()]
        return np.asarray(np.array(busy, bool) & (rounds < _MOST_ROUNDS_A_TURN))

    def _has_work(self, member: _Grower) -> bool:
        if self._bin_edges is None:
            return not member.current
        if not member.size or min(member.reported, member.applied) < len(self._batches):
            return True
        if self._open:
            return member.measured != self._open.id
        return not self._stopped or self._is_to_check(member) or self._regrow_at < math.inf

    def _is_awaited(self, member: _Grower) -> bool:
        return member.say.apart and member.heard > self._age - APART_WAIT

    def _is_to_check(self, member: _Grower) -> bool:
        return self._stopped and self.stage.final and member.say.owes_check(max(member.size, 1))

    def _says(self) -> list[Say]:
        return [each.say for each in self._members]

    @property
    def _period(self) -> int:
        """Tuning is for those that share."""
        return 0 if self.stage.tuning else period(self._says(), self._wanted)

    def _is_apart(self, batch: int) -> bool:
        """Whether the batch at this place is for the devices that are apart."""
        every = self._period
        return every > 0 and batch % every == 0

    def _waits_for_trees(self) -> bool:
        """A slow device may send one tree at a time."""
        sent = max([self._tries, *map(len, self._grown)])
        place = len(self._batches) + bool(self._open)
        lacking = self._is_apart(place) and sent < min(self._room(), TREES_A_BATCH)
        return lacking and any(map(self._is_awaited, self._members))

    def _shrinkage_of(self, member: _Grower) -> float:
        if self.stage.baseline:  # It has the fleet's values alone.
            return math.inf
        return self._shrinkages[0] if member.say.apart else self._shrinkage

    def _id_at(self, count: int) -> int:
        return self._batches[count - 1].id if count else self._bin_edges_id

    def _room(self) -> int:
        """How many more trees are wanted, beyond those that are fixed or being measured."""
        batches = [*self._batches, self._open] if self._open else self._batches
        most = _MOST_TUNED_BATCHES if self.stage.tuning else MOST_BATCHES
        if len(batches) >= most or self._barren >= _MOST_BARREN:
            return 0
        values = min(_MOST_VALUES // max(len(self._members), 1), _MOST_VALUES_A_DEVICE)
        wanted = self._wanted
        if every := self._period:
            wanted += wanted // (every - 1)
        wanted = min(wanted, max(values // (MOST_LEAVES * self._outputs), TREES_A_BATCH))
        return max(wanted - sum(max(map(_count, each.trees)) for each in batches), 0)

    def configure(self, rows: Indices, ids: range) -> list[Boosting]:
        members = [self._members[row] for row in rows.tolist()]
        return list(map(self._boosting, members, self._growers(members, ids.start % 2**32)))

    def _growers(self, members: list[_Grower], seed: int) -> list[int]:
        """How many trees each is to grow. They are drawn by the size of their remaining error."""
        count = min(self._room(), TREES_A_BATCH) - max(map(len, self._grown), default=0)
        if self.in_turns:
            count = min(count, len(members) * math.ceil(TREES_A_BATCH / self._measuring()))
        if not (members and self._bin_edges and count > 0) or self._stopped:
            return [0] * len(members)
        rows = np.array([max(member.size, 1) for member in members], np.float64)
        needs = np.minimum(rows, 10 * np.median(rows)) * [each.error for each in members] + 1e-9
        if self._waits_for_trees():
            needs *= [each.say.apart for each in members]
        elif not all(each.say.apart for each in self._members):
            needs *= [not each.say.apart for each in members]
        if not needs.any():
            return [0] * len(members)
        random = np.random.default_rng([self.stage.candidates[0].seed, seed])
        return list(random.multinomial(count, needs / needs.sum()).tolist())

    def _boosting(self, member: _Grower, grow: int) -> Boosting:
        held, unmeasured = max(member.held, 0), self._open and self._open.id != member.measured
        settled, measure = self._batches[held:], self._open if unmeasured else None
        return Boosting(
            bin_edges=self._bin_edges if member.held < 0 else None,
            held=held,
            after=self._id_at(held),
            settled=tuple(replace(x, trees=()) if x.id == member.measured else x for x in settled),
            reported=member.reported,
            measure=measure,
            grow=grow,
            shrinkage=self._shrinkage_of(member),
            forest=self._bin_edges_id,
            check=self._is_to_check(member),
        )

    def validate(self, row: int, request: FitRequest, result: FitResult) -> str | None:
        asked, growth = request.payload, result.payload
        if result.resync:
            return "it did not know a forest that it was sent whole" if asked.bin_edges else None
        if not (
            (growth.sketch is None) == bool(asked.after)
            and bool(asked.after) <= growth.rows <= _MOST_ROWS
            and growth.reached <= asked.held + len(asked.settled)
            and 0 <= growth.need <= 1
            and len(growth.sums) in (0, len(self._trials) * bool(asked.measure))
            and len(growth.trees) in (0, len(self._trials) * bool(asked.grow))
        ):
            return "its update was not the work that was asked for"
        return None

    def aggregate(
        self,
        rows: Indices,
        requests: Sequence[FitRequest],
        results: Sequence[FitResult],
        ceilings: Array,
    ) -> Aggregation:
        aggregation = Aggregation.blank(len(rows))
        self._age += math.sqrt(len(rows) / len(self._members))
        self._moved, tried = False, False
        everybody_shares = len(self._sharing()) == len(self._members)
        for i, (row, request, result) in enumerate(
            zip(rows.tolist(), requests, results, strict=True)
        ):
            member, asked, growth = self._members[row], request.payload, result.payload
            if asked.forest != self._bin_edges_id:
                continue  # It is about a forest that is no more.
            if result.resync:
                member.held, member.applied, member.measured = -1, -1, 0
                continue
            try:
                if growth.sketch:
                    self._take_sketch(row, growth.sketch, growth.rows, ceilings[i])
                else:
                    shares = everybody_shares or not member.say.apart
                    self._take(member, asked, growth, ceilings[i], shares=shares)
            except PeerError as error:
                aggregation.rejected[i] = str(error)
            else:
                aggregation.passes[i] = growth.applied * TREES_A_BATCH
                aggregation.theta[i] = not result.solved
                self._tries += bool(growth.trees) and member.say.apart
                tried |= bool(growth.trees) and (everybody_shares or not member.say.apart)
        if tried:
            share = len(rows) / len(self._members) if self.in_turns else 1
            self._barren = 0 if any(self._grown) else self._barren + share
        self._advance(requests[0].id)
        self._regrowing &= not self._stopped
        self._regrow_if_underserved()
        return aggregation

    def _regrow_if_underserved(self) -> None:
        """Not at once, so that the others are first offered the forest that they have finished."""
        rounds_left = (self.stage.candidates[0].max_rounds or math.inf) / 2 - self._age
        in_time = rounds_left > APART_WAIT + 3 * len(self._batches)
        if not (self._stopped and in_time and worth_regrowing(self._says(), self._regrowths)):
            self._regrow_at = math.inf
        elif self._age < self._regrow_at:
            self._regrow_at = min(self._regrow_at, self._age + _ROUNDS_TO_DELIVER)
        else:
            self._regrowths += 1
            self._renew()
            for member in self._members:
                member.say.apart |= member.say.underserved

    def _take_sketch(self, row: int, sketch: Sketch, rows: int, ceiling: float) -> None:
        check_sketch(sketch, rows, self._width, ceiling)
        member = self._members[row]
        wanted = member.say.apart or row in self._sketches or len(self._sketches) < _MOST_SKETCHES
        if sketch.columns and wanted:
            self._sketches[row] = sketch, rows
        member.heard, member.contributed, member.current = self._age, True, True
        member.say.steps = 1

    def _take(
        self, member: _Grower, asked: Boosting, growth: Growth, ceiling: float, *, shares: bool
    ) -> None:
        """Nothing changes unless all of the result is sound."""
        assert self._bin_edges
        outcome = self._outcome(asked, growth, ceiling)
        trees = [read_trees(each, self._bin_edges, asked.grow) for each in growth.trees]
        measured = zip(growth.sums, asked.measure.trees if asked.measure else (), strict=False)
        sums = [read_sums(*each, self.schema) for each in measured]
        end = asked.held + len(asked.settled)
        further = growth.reached > member.applied
        self._moved |= further
        if further or sums or (growth.reached == end and not asked.measure):
            member.heard = self._age
        before = member.outcome or [b""] * len(outcome)
        if self.stage.tuning:
            # The sums at `reported` come again, since they are the only ones before any batch.
            kept = 4 * math.prod(self._sums_of_a_batch) * asked.reported if outcome[0] else None
            before = [before[0][:kept], b""]
        member.outcome = [old + new for old, new in zip(before, outcome, strict=True)]
        member.size, member.held, member.error = growth.rows, end, growth.need
        member.applied, member.reported = growth.reached, max(member.reported, growth.reached)
        member.starts, member.scales = growth.starts, growth.scales
        if asked.check:
            if growth.reached == end:
                member.say.take_check(growth.errors, growth.rows)
        elif sums and asked.measure:
            member.measured = asked.measure.id
            if self._open and self._open.id == member.measured:
                weight = shares * (growth.rows if self.setup.weighting == "row" else 1)
                member.say.count_batch(asked.grow, max(map(_count, growth.trees), default=0))
                self._sums = [x + weight * own for x, own in zip(self._sums, sums, strict=True)]
                member.contributed = member.current = True
        if any(map(len, trees)) and not self._stopped:
            self._grown = self._grown or [[] for _ in self._trials]
            for grown, leaves in zip(self._grown, trees, strict=True):
                starts = np.flatnonzero(leaves["parent"] == ROOT).tolist()
                grown += [leaves[a:b].tobytes() for a, b in pairwise([*starts, len(leaves)])]
            member.contributed = member.current = True

    def _outcome(self, asked: Boosting, growth: Growth, ceiling: float) -> list[bytes]:
        assert self._bin_edges
        if self.stage.tuning:
            return read_validation(asked, growth, len(self._trials), self.schema, ceiling)
        largest = 10 * (math.sqrt(ceiling) + self._bin_edges.scale)
        check_comparison(asked, growth)
        batches = self._batches[asked.reported : growth.reached]
        check_model(growth, len(self._trials), batches, self.schema, largest)
        return list(growth.values)

    def _advance(self, id: int) -> None:
        """Take the next step, once a quorum of the active devices has done its part. `id` has
        named nothing yet."""
        recent = self._recent()
        if self._bin_edges is None:
            awaited = any(self._is_awaited(each) and not each.current for each in self._members)
            sketched = sum(each.current for each in recent)
            if recent and has_quorum(sketched, len(recent)) and not awaited:
                self._bin_edges, self._bin_edges_id, self._moved = self._agree_bin_edges(), id, True
            return
        if self._open:
            measured = sum(each.measured == self._open.id for each in recent)
            enough = self.in_turns and measured >= self._measuring()
            if not (enough or (measured and has_quorum(measured, len(recent)))):
                return
            self._fix_leaf_values(self._open)
        room = 0 if self._stopped or self._has_levelled_off() else self._room()
        if room and self._waits_for_trees():
            return
        if room and any(self._grown):
            for member in self._members:
                if member.say.apart and not self._is_awaited(member):
                    member.say.steps = 0  # So this forest does not count as grown for it.
            count = min(room, TREES_A_BATCH)
            self._open = TreeBatch(id, tuple(b"".join(each[:count]) for each in self._grown), ())
            shapes = ((len(x) // LEAF.itemsize, 2, self._outputs) for x in self._open.trees)
            self._sums, self._moved = list(map(np.zeros, shapes)), True
            self._tries = 0
        if not (room or self._stopped):
            for member in self._members:
                if not member.say.took_part(len(self._batches)):
                    member.say.vouched = 0
        self._grown, self._stopped = [], not room

    def _agree_bin_edges(self) -> BinEdges:
        sketches, self._sketches = self._sketches, {}
        found = [sketches[row] for row in sorted(sketches)]
        if apart := [sketches[row] for row in sorted(sketches) if self._members[row].say.apart]:
            share = (len(found) - len(apart)) // 2  # They count for a third.
            found += apart * (share // len(apart) - 1)
        return bin_edges_from(found, self.schema)

    def _fix_leaf_values(self, batch: TreeBatch) -> None:
        unit = largest_gradient(self.schema, self.setup.balanced) / FULL_SUM
        if self.setup.weighting != "row":
            unit *= median_low([each.size for each in self._members if each.size] or [1])
        if self._is_apart(len(self._batches)):
            unit = 0.0  # The others validated a number of trees, and more would overfit.
        trust = 1.0
        if self.in_turns:  # A few devices' sums are a noisy guide to the fleet's.
            measured = np.mean([each.measured == batch.id for each in self._sharing()])
            trust = max(math.sqrt(measured), _LEAST_TRUST)
        steps = (trust * unit * sums[:, 0] / (unit * sums[:, 1] + 1) for sums in self._sums)
        shared = (np.clip(x, -LARGEST_STEP, LARGEST_STEP).astype(HALF).tobytes() for x in steps)
        self._batches.append(replace(batch, shared=tuple(shared)))
        self._open, self._moved = None, True

    def _curves(self) -> tuple[Indices, Array]:
        """The rows that have scores, and those × batches × shrinkages as far as most of them
        have come. One that is behind keeps its last."""
        sharing = set(map(id, self._sharing()))
        rows = [row for row, x in enumerate(self._members) if x.outcome and id(x) in sharing]
        members = [self._members[row] for row in rows]
        reached = [each.reported for each in self._recent() if each.outcome]
        length = 1 + median_low(reached or [each.reported for each in members] or [0])
        curves = np.empty((len(rows), length, len(self._shrinkages)))
        for curve, member in zip(curves, members, strict=True):
            own = self._sums_of(member)[:length, ..., LOSS].mean(axis=2)
            curve[: len(own)], curve[len(own) :] = own, own[-1]
        if self.stage.baseline:
            curves[:] = curves[..., -1:]
        return np.array(rows, np.intp), tuning_scores(curves, self.setup)

    def _sums_of(self, member: _Grower) -> Singles:
        """Batches × shrinkages × trials × sums."""
        return np.frombuffer(member.outcome[0], np.float32).reshape(-1, *self._sums_of_a_batch)

    def _choice(self) -> tuple[int, int]:
        return best_choice(self._curves()[1])

    def _has_levelled_off(self) -> bool:
        if not self.stage.tuning or not len(curves := self._curves()[1]):
            return False
        means = curves.mean(axis=0)
        if len(means) > PATIENCE:
            self._shrinkage = self._shrinkages[means[-1, :-1].argmin()]
        # In turns the loss rises and falls with whose turn it is.
        return has_levelled_off(means, 2 * PATIENCE if self.in_turns else PATIENCE)

    def _validation_curve(self, shrinkage: int) -> Array:
        if not len(curves := self._curves()[1]):
            return np.empty((0, 2))
        trees = np.cumsum([0, *(_count(each.trees[0]) for each in self._batches)])
        return np.array(list(zip(trees, curves[:, :, shrinkage].mean(axis=0), strict=False)))

    def validation(self, candidate: int) -> Array:
        sums, (length, shrinkage) = super().validation(candidate), self._choice()
        for row in self._curves()[0]:
            if (member := self._members[row]).reported >= length:
                of_folds = np.frombuffer(member.outcome[1], np.float32).reshape(len(sums), -1)
                sums[:, row] = np.hstack([self._sums_of(member)[length, shrinkage], of_folds])
        return sums

    def inherit(self, before: Self) -> None:
        """The forest as far as it helped. Each device finds its values in it again, on all of its
        rows, and then some more trees are grown."""
        if not (before.stage.tuning and before._bin_edges):
            return
        (length, shrinkage), parents = before._choice(), self.stage.parents
        self._validation = before._validation_curve(shrinkage)
        self._bin_edges, self._bin_edges_id = before._bin_edges, before._bin_edges_id
        self._batches = [
            TreeBatch(x.id, *(tuple(part[p] for p in parents) for part in (x.trees, x.shared)))
            for x in before._batches[:length]
        ]
        kept = sum(_count(each.trees[0]) for each in self._batches)
        # Tuning that ran out of rounds has not seen where the trees stop helping.
        wanted = FEWEST_TREES if before._stopped else self._wanted
        most = self._within_rounds(self.stage.candidates[0].max_rounds)
        self._wanted = kept + min(max(wanted - kept, min(kept // 2, MOST_FURTHER)), most)
        self._shrinkage = self._shrinkages[shrinkage] if length else self._shrinkages[-2]
        if self._set_apart:  # The others have validated a length and a shrinkage, and that is all.
            self._start_afresh()
            return
        for name, member in zip(self.row, self._members, strict=True):
            if name in before.row:
                old = before._members[before.row[name]]
                member.held, member.error = min(old.held, length), old.error
                member.contributed, member.current = old.contributed, old.current
                if old.say.took_part(len(before._batches)):
                    member.say = Say(steps=1 + length, vouched=old.size)

    def regroup(self, names: list[str]) -> None:
        """A forest that a device helped to shape goes with it, and is grown again."""
        if any(each.contributed for each in self._keep(names)) or self._bin_edges is None:
            self._renew()
        self._renew_if_outgrown()

    def _keep(self, names: list[str]) -> list[_Grower]:
        """Returns the others."""
        before = dict(zip(self.row, self._members, strict=True))
        self._members = [before.pop(x) if x in before else _Grower(self._age) for x in names]
        self.row = {name: row for row, name in enumerate(names)}
        return list(before.values())

    def set_apart(self, names: Set[str]) -> None:
        for name in names ^ self._set_apart:
            if name in self.row:
                self._members[self.row[name]].say.apart = name in names
        self._set_apart = {name for name in names if name in self.row}

    def reset_row(self, row: int, *, continues: bool) -> None:
        old = self._members[row]
        say = old.say if continues else Say(apart=old.say.apart)
        self._members[row] = _Grower(
            self._age, contributed=old.contributed, current=old.current and continues, say=say
        )
        self._sketches.pop(row, None)
        self._renew_if_outgrown()

    def _renew_if_outgrown(self) -> None:
        """Once half of the devices have had no say in the forest."""
        current = sum(each.current for each in self._members)
        if self._bin_edges and 2 * current <= len(self._members):
            # Nor do the length and the shrinkage that the others validated speak for them.
            self._renew()
            self._shrinkage = min(self._shrinkage, self._shrinkages[1])
            self._wanted = max(self._wanted, _UNTUNED_TREES // 2)

    def _joined(self, trial: int) -> tuple[bytes, bytes]:
        """The trees and the fleet's values."""
        trees = b"".join(each.trees[trial] for each in self._batches)
        return trees, b"".join(each.shared[trial] for each in self._batches)

    def _fleets_values(self, trial: int) -> bytes:
        values = RATE * np.frombuffer(self._joined(trial)[1], HALF).astype(float)
        return bytes(values.astype(HALF).tobytes())

    def weights(self, trial: int = 0) -> Array:
        weights, fleets = [], self._fleets_values(trial)
        for member in self._members:
            start, scale = np.zeros(1), 1.0
            if self.schema.classes:
                start = prior(self.schema, self.setup.balanced)
            elif member.starts:
                start, scale = np.array([member.starts[trial]]), member.scales[trial]
            values = np.frombuffer(_values(member.outcome, fleets, trial), HALF)
            values = values.reshape(-1, self._outputs)
            weights.append(as_weights(values, start, scale))
        return np.array(weights)

    def model_updates(self) -> ModelUpdates:
        trees, shared = zip(*map(self._joined, self._trials), strict=True)
        short = Forest(self._id_at(len(self._batches)), self._shrinkage)
        whole = replace(short, bin_edges=self._bin_edges, trees=trees)
        fleet = replace(whole, trees=trees[:1], values=shared[:1], to_adapt=True)
        members, count = self._members, len(self._batches)
        outcomes = [each.outcome for each in members]
        shrinkages = list(map(self._shrinkage_of, members))
        fleets = list(map(self._fleets_values, self._trials))

        def own(row: int) -> Forest:
            values = tuple(_values(outcomes[row], each, t) for t, each in enumerate(fleets))
            return replace(whole, values=values, shrinkage=shrinkages[row])

        has_own = np.array([each.size > 0 for each in members], bool)
        holds = has_own & [each.reported == each.applied == count for each in members]
        return ModelUpdates(
            ByDevice(self.row, has_own, own),
            fleet,
            ByDevice(self.row, holds, lambda row: replace(short, shrinkage=shrinkages[row])),
        )

    def interim_updates(self, to_beat: float) -> ModelUpdates | None:
        """The forest so far, in which each device finds its own values."""
        curves = self._curves()[1]
        if not (self._batches and len(curves)) or curves.mean(axis=0).min() > to_beat:
            return None
        trees, shared = self._joined(0)
        short = Forest(self._id_at(len(self._batches)), self._shrinkage, to_adapt=True)
        whole = replace(short, bin_edges=self._bin_edges, trees=(trees,), values=(shared,))
        members = zip(self.row, self._members, strict=True)
        holders = (name for name, each in members if each.applied == len(self._batches))
        return ModelUpdates({}, whole, dict.fromkeys(holders, short))

    def model(self) -> TreeModel:
        setup, entered, (trees, shared) = self.setup, self.entered, self._joined(0)
        assert self._bin_edges
        return TreeModel(
            devices=tuple(name for name, row in self.row.items() if entered[row]),
            weights=self.weights()[entered],
            **model_terms(self.schema, setup),
            adaptation=np.array([1 / self._shrinkage]),
            bin_edges=self._bin_edges,
            leaves=np.frombuffer(trees, LEAF),
            shared=np.frombuffer(shared, HALF).astype(np.float32).reshape(-1, self._outputs),
            shrinkage=self._shrinkage,
        )

    def facts(self) -> dict[str, Any]:
        count = sum(_count(each.trees[0]) for each in self._batches)
        shrinkage = None if self._shrinkage == math.inf else self._shrinkage
        named = named_devices(dict(zip(self.row, self._says(), strict=True)))
        curve = [[int(trees), error] for trees, error in self._validation.tolist()]
        return {"trees": {"count": count, "pull": shrinkage, "validation": curve, **named}}

    def state(self) -> dict[str, Any]:
        """Without the sketches, and the trees that are not fixed: those are asked for again."""
        members, batches = self._members, self._batches
        state: dict[str, Any] = {
            "entered": self.entered,
            "pull": np.array(self._shrinkage),
            "progress": np.array([self._wanted, self._stopped]),
            "says": np.array([astuple(each.say) for each in members], np.int64),
            "validation": self._validation,
            "regrowths": np.array(self._regrowths),
            "regrowing": np.array(self._regrowing),
        }
        if self._bin_edges is None:
            return state
        parts = [part for each in batches for part in (*each.trees, *each.shared)]
        parts += [part for each in members for part in each.outcome]
        levels = [x for each in members for x in (*each.starts, *each.scales)]
        facts = [[getattr(each, name) for name in _STORED] for each in members]
        return state | {
            **pack_bin_edges(self._bin_edges),
            "ids": np.array([self._bin_edges_id, *(each.id for each in batches)], np.uint64),
            "members": np.array(facts, np.int64).reshape(-1, len(_STORED)),
            "levels": np.array(levels),
            "sizes": np.array(list(map(len, parts)), np.int64),
            "parts": np.frombuffer(b"".join(parts), np.uint8),
        }

    def restore(self, state: Mapping[str, Any], *, finished: bool) -> None:
        if former := unnest("former", state):  # Release 0.2.0 kept the retired forest here.
            old = copy(self)
            old.restore(former, finished=True)
            if old.entered.any():
                self.retired = Retired(old.model(), old.facts())
        self._regrowing = bool(state.get("regrowing", self.retired is not None))
        self._shrinkage = float(state["pull"])
        self._wanted, stopped = state["progress"].tolist()
        self._start_afresh()
        self._validation = state.get("validation", self._validation)
        self._regrowths = int(state.get("regrowths", 0))
        for member, stored in zip(self._members, state.get("says", ()), strict=False):
            steps, vouched, underserved, apart = stored.tolist()
            member.say = Say(steps * ("ids" in state), vouched, bool(underserved), bool(apart))
        if "ids" not in state:
            return
        self._bin_edges, self._stopped = unpack_bin_edges(state), bool(stopped)
        data, edges = state["parts"].tobytes(), accumulate(state["sizes"].tolist(), initial=0)
        parts, levels = (data[a:b] for a, b in pairwise(edges)), iter(state["levels"].tolist())

        def take(items: Any) -> tuple[Any, ...]:
            return tuple(next(items) for _ in self._trials)

        self._bin_edges_id, *ids = state["ids"].tolist()
        self._batches = [TreeBatch(id, take(parts), take(parts)) for id in ids]
        for member, facts in zip(self._members, state["members"].tolist(), strict=True):
            for name, value in zip(_STORED, facts, strict=True):
                setattr(member, name, value)
            if "says" not in state and member.current:  # Release 0.2.0 kept no count.
                member.say = Say(steps=1 + len(ids), vouched=member.size)
            elif "says" not in state and finished:
                member.say = Say(vouched=member.size)
            if member.size:
                if not self.stage.tuning:
                    member.outcome = list(take(parts))
                elif "says" in state:
                    member.outcome = [next(parts), next(parts)]
                else:
                    member.outcome = self._outcome_from_losses(next(parts))
                if not (self.stage.tuning or self.schema.classes):
                    member.starts, member.scales = take(levels), take(levels)

    def _outcome_from_losses(self, data: bytes) -> list[bytes]:
        """Release 0.2.0 kept only those, summed over the trials."""
        trials = len(self._trials)
        losses = np.frombuffer(data, np.float32).reshape(-1, len(self._shrinkages), 1)
        sums = np.full((len(losses), *self._sums_of_a_batch), np.nan, np.float32)
        sums[..., LOSS] = losses / trials
        return [sums.tobytes(), np.full((trials, len(OF_FOLD)), np.nan, np.float32).tobytes()]
