"""Twenty-three rounds of noisy sums, with steps that follow from the noise, so nothing is tuned."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from statistics import median_low
from typing import Any

import numpy as np

from fedmocha.coordinator.quorum import has_quorum
from fedmocha.coordinator.stage import Stage
from fedmocha.coordinator.strategy import Aggregation, ModelUpdates, Strategy
from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.core.limits import LEAST_EPSILON, MOST_EPSILON
from fedmocha.core.snapshot import nest, unnest
from fedmocha.methods.linear.messages import LinearWeights
from fedmocha.methods.private import frames, score
from fedmocha.methods.private.budget import (
    CENTRE,
    FIRST_GRADIENT,
    SCALE,
    STEPS,
    Budget,
    Sum,
    score_sum,
    sums_of,
)
from fedmocha.methods.private.messages import Frame, Query, Release
from fedmocha.models.model import Model, model_terms
from fedmocha.optimize.steps import take_rows
from fedmocha.preprocessing.schema import outputs
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.messages import FitRequest, FitResult
from fedmocha.protocol.outline import Schema

_NOTHING = np.empty(0, np.float32)
_MOMENTUM = 0.4
# The most that a step may be, beside 1/curvature, and the prior variance of what it estimates: for
# the fleet's model, and then for a device's departure from it. By whether it is a regression.
_STEPS = {False: ((0.7, 2.0), (0.35, 0.15)), True: ((0.2, 0.1), (0.1, 0.008))}
_INTERCEPT_PRIOR = 0.3
_FEWEST_ROWS = 5.0
_MOST_ROUNDS_A_TURN = 6
_MOST_TRIES = 4  # Rounds for which a step waits for a quorum.
# A later batch is trained on only if its noisy count is this many deviations above none.
_CLEARLY_SOME = 3.0
_BATCH_ARRAYS = (
    *("counts", "next", "spent", "exhausted", "replaying", "first"),
    *("w", "speed", "late", "worth"),
)
_KEPT_ARRAYS = ("epsilon", "delta", "earlier", "earlier_rows", "precision", "numbers", "carried")
_SINCE_FORMAT_3 = ("replaying", "first", "carried", "carries", "precision", "score", "worth")
_LAST_NUMBER = 2**30
_NUMBERS = ("batch", "step", "curvature", "empty", "carries")


class PrivateStrategy(Strategy):
    result_type = Release
    patience, needs_quorum = 15.0, True

    def __init__(
        self, stage: Stage, schema: Schema, key: int, names: list[str], entered: Mask
    ) -> None:
        super().__init__(stage, schema, key, names, entered)
        self._regression = not schema.classes
        self._shape = (outputs(schema), Transform(schema, stage.features).size)
        self._score_sum = score_sum(self._shape[0], regression=self._regression)
        self._epsilon, self._delta, self._earlier_rows = np.zeros((3, len(names)))
        self._earlier = np.zeros((len(names), *self._shape))
        self._precision = np.zeros(len(names))
        """The mean of the earlier batches' models, and the sum of their weights in it."""
        self._numbers = np.zeros(len(names))
        """What each device's ledger calls the fleet's batch. One that comes from another fleet, or
        has outlived the coordinator's state, is further on."""
        self._carried = np.zeros((len(names), sum(each.size for each in self._sums(CENTRE))))
        self._carries = 0
        """The first sums of the batches that had too few rows, and how many of those in a row."""
        self._score = np.empty(0)
        """A `NoisyScore` of the last batch that had any rows."""
        self._open(0)

    def _open(self, batch: int) -> None:
        count = len(self.row)
        self._batch, self._step, self._curvature, self._empty = batch, CENTRE, 0.0, False
        self._frame = frames.first_frame(self._shape[1] - 1, self.schema.target_spread)
        self._counts = np.full(count, np.nan)
        self._next, self._spent, self._exhausted = np.zeros((3, count))
        """Each device's gradients so far, the share of its budget, and 1 if it has none left."""
        self._first = np.zeros_like(self._carried)
        self._replaying = np.zeros(count)
        """1 if it had spent this batch before it was first asked."""
        self._w, self._speed, self._late = np.zeros((3, count, *self._shape))
        self._worth = np.ones(count)
        """Of each device's model of this batch, beside what its own rows alone would say."""
        self._pending: dict[int, Array] = {}
        """The sums that have come for the next step."""
        self._framed: set[int] = set()
        self._tries = 0

    def next_batch(self) -> bool:
        if self.finished:
            after = self.weights(), self._rows(), self._prior()[1] + self._batch_precision()
            self._earlier, self._earlier_rows, self._precision = after
            self._numbers = self._numbers + 1
            if self._empty:
                self._carried, self._carries = self._carried + self._first, self._carries + 1
            else:
                self._carried, self._carries = np.zeros_like(self._carried), 0
            self._open(self._batch + 1)
        return True

    @property
    def entered(self) -> Mask:
        return self._rows() > 0

    def _rows(self) -> Array:
        """That each device's model rests on, as far as is known."""
        if self._step <= FIRST_GRADIENT or self._empty:
            return self._earlier_rows
        return np.asarray(self._earlier_rows + np.nan_to_num(self._sizes()))

    def _sizes(self) -> Array:
        sizes, known = self._counts.copy(), np.flatnonzero(~np.isnan(self._counts))
        if len(known):
            noise = self._noise(known, self._sums(CENTRE)[0])
            sizes[known] = np.maximum(frames.shrunk(sizes[known], noise), _FEWEST_ROWS)
        return sizes

    @property
    def finished(self) -> bool:
        return self._step >= STEPS

    def converged(self) -> bool:
        return self.finished

    @property
    def is_whole(self) -> bool:
        return self.finished

    @property
    def workload(self) -> float:
        """A step that a device misses is lost to it, so rounds are patient."""
        return 200.0 if self._step == FIRST_GRADIENT - 1 else 5.0

    def has_work(self, rows: Indices, rounds: Array) -> Mask:
        """One that comes back with its sums still waiting is asked, so that the step is taken."""
        done = np.array([row in self._pending for row in rows.tolist()], bool)
        asked = ~done | ((rounds == 0) & has_quorum(len(self._pending), self._spending))
        asked &= (self._exhausted[rows] == 0) & (rounds < _MOST_ROUNDS_A_TURN)
        return np.asarray(asked & (not self.finished))

    @property
    def _spending(self) -> int:
        """How many devices have some of this batch's budget left."""
        return int((self._exhausted == 0).sum())

    def _sums(self, step: int) -> list[Sum]:
        return sums_of(step, self._shape[1], self._shape[0], regression=self._regression)

    def _rho(self, rows: Indices) -> Array:
        return np.array([Budget(self._epsilon[row], self._delta[row]).rho for row in rows])

    def _noise(self, rows: Indices, each: Sum) -> Array:
        draws = 1 + self._carries if each.kind in ("count", "centre") else 1
        return np.asarray(np.sqrt(draws / (2 * self._rho(rows) * each.share)))

    def configure(self, rows: Indices, ids: range) -> list[Query]:
        queries = list(map(self._query, rows.tolist()))
        if self._step != STEPS - 1:
            return queries
        return [
            replace(query, to_score=own) if query.w.size else query
            for query, own in zip(queries, self.weights()[rows].astype(np.float32), strict=True)
        ]

    def _query(self, row: int) -> Query:
        step, frame = self._step, None if row in self._framed else self._frame
        batch = int(self._numbers[row])
        if self.finished or self._exhausted[row] or row in self._pending:
            return Query(batch, -1, None, _NOTHING)
        if np.isnan(self._counts[row]):
            first = frames.first_frame(self._shape[1] - 1, self.schema.target_spread)
            return Query(batch, CENTRE, first, _NOTHING, carry=self._carries > 0)
        if step < FIRST_GRADIENT:
            return Query(batch, step, self._frame, _NOTHING)
        w = (self._w[row] + _MOMENTUM * self._speed[row]).astype(np.float32)
        return Query(batch, FIRST_GRADIENT + int(self._next[row]), frame, w)

    def validate(self, row: int, request: FitRequest, result: FitResult) -> str | None:
        found, asked = result.payload, request.payload
        if found.step not in (-1, asked.step):
            return "its reply was not to the query"
        if found.batch > _LAST_NUMBER or (found.step >= 0 and found.batch != asked.batch):
            return "its reply was of another batch"
        if found.step < 0 and not found.exhausted:
            return None
        sound = LEAST_EPSILON <= found.epsilon <= MOST_EPSILON and 1e-30 <= found.delta < 1
        if not (sound and 0 <= found.spent <= 1 and (abs(found.values) < 1e12).all()):
            return "its update held NaN, infinity or an impossible budget"
        wanted = sum(each.size for each in self._sums(found.step)) if found.step >= 0 else 0
        # A step that is sent again is as it first was, with or without a score.
        scored = wanted + self._score_sum.size * (found.step >= FIRST_GRADIENT)
        fits = found.values.size in (wanted, scored)
        return None if fits else "its update had the wrong number of values"

    def aggregate(
        self,
        rows: Indices,
        requests: Sequence[FitRequest],
        results: Sequence[FitResult],
        ceilings: Array,
    ) -> Aggregation:
        aggregation = Aggregation.blank(len(rows))
        releases = [result.payload for result in results]
        has_returned = any(each.payload.step < 0 for each in requests)
        for row, request, found in zip(rows.tolist(), requests, releases, strict=True):
            if request.payload.batch == self._numbers[row] and not self.finished:
                self._take(row, request.payload, found)
        # Where most devices are further on, it is the coordinator that has lost its state.
        if (usual := median_low(self._numbers.tolist())) > self._batch and not self.finished:
            self._open(int(usual))
            return aggregation
        self._drop_replays()
        if not self.in_turns or self._has_waited_enough(has_returned=has_returned):
            self._take_step()
        if self._exhausted.all():
            self._step, self._empty = STEPS, self._step <= FIRST_GRADIENT
        return aggregation

    def _has_waited_enough(self, *, has_returned: bool) -> bool:
        """A step that a device misses is lost to it, so all are waited for until a quicker one has
        come back for the next."""
        sent = len(self._pending)
        return sent >= self._spending or (has_returned and has_quorum(sent, self._spending))

    def _take_step(self) -> None:
        if self._step < FIRST_GRADIENT:
            self._prepare()
            return
        gradients = {row: x for row, x in self._pending.items() if not self._exhausted[row]}
        self._pending, size = {}, math.prod(self._shape)
        if not gradients:
            return
        rows = np.array(list(gradients))
        self._next[rows] += 1
        self._descend(rows, np.array([x[:size].reshape(self._shape) for x in gradients.values()]))
        if self.finished:
            self._take_scores({row: x[size:] for row, x in gradients.items() if x.size > size})

    def _take(self, row: int, query: Query, found: Release) -> None:
        if found.batch > query.batch:
            self._numbers[row], self._exhausted[row] = found.batch, ~np.isnan(self._counts[row])
            return
        if found.step >= 0 or found.exhausted:
            self._epsilon[row], self._delta[row] = found.epsilon, found.delta
            self._spent[row], self._exhausted[row] = found.spent, found.exhausted
        values = found.values.astype(np.float64)
        if found.step == CENTRE:
            self._first[row], values = values, values + self._carried[row]
            self._counts[row], self._replaying[row] = values[0], found.spent > 1 - 1e-9
        if found.step < FIRST_GRADIENT:
            self._framed.discard(row)
            if found.step == self._step:
                self._pending[row] = values
        elif found.step == FIRST_GRADIENT + self._next[row]:
            self._framed.add(row)
            self._pending[row] = values

    def _drop_replays(self) -> None:
        """A spent device repeats its sums, which answer the questions that it was asked then. They
        are of use only if that goes for most devices, as when the coordinator's state is lost."""
        heard, replaying = ~np.isnan(self._counts), np.flatnonzero(self._replaying)
        if len(replaying) <= np.count_nonzero(heard & (self._replaying == 0)):
            self._exhausted[replaying], self._counts[replaying] = 1, np.nan
            self._pending = {r: each for r, each in self._pending.items() if r not in replaying}

    def _trust(self, rows: Indices) -> Array:
        """A device with less of a budget than most counts for less."""
        rho = self._rho(rows)
        return np.asarray(np.minimum(rho / np.median(rho), 1))

    def _prepare(self) -> None:
        self._tries += 1
        few = not has_quorum(len(self._pending), self._spending)
        if not self._pending or (few and self._tries < _MOST_TRIES):
            return
        rows, step, frame = np.array(list(self._pending)), self._step, self._frame
        trust, sums = self._trust(rows), self._sums(step)
        size = trust @ self._sizes()[rows]
        total = sum(each * self._pending[row] for row, each in zip(rows, trust, strict=True)) / size
        parts = np.split(np.asarray(total), np.cumsum([each.size for each in sums])[:-1])
        mean = {each.kind: part for each, part in zip(sums, parts, strict=False)}
        noise = {s.kind: float(np.linalg.norm(trust * self._noise(rows, s)) / size) for s in sums}
        self._step, self._tries, self._pending = step + 1, 0, {}
        if step == CENTRE:
            self._frame = frames.centred(frame, mean["centre"], noise["centre"], mean.get("target"))
            if self._batch and mean["count"][0] < _CLEARLY_SOME * noise["count"]:
                self._step, self._empty = STEPS, True
        elif step == SCALE:
            self._frame = frames.scaled(frame, mean["scale"], noise["scale"], mean.get("target"))
        else:
            self._frame, self._curvature = frames.whitened(
                frame, mean.get("moment"), noise.get("moment", 0.0)
            )

    def _descend(self, rows: Indices, gradients: Array) -> None:
        """Each step is as long as the curvature allows, or as the noise does if that is less."""
        (cap, prior), (own_cap, own_prior) = _STEPS[self._regression]
        trust, sizes, inputs = self._trust(rows), self._sizes()[rows], self._shape[1] - 1
        variance = inputs * self._noise(rows, self._sums(FIRST_GRADIENT)[0]) ** 2
        common = np.tensordot(trust, gradients, 1) / (trust @ sizes)
        uncertainty = trust**2 @ variance / (trust @ sizes) ** 2
        priors = np.append(np.full(inputs, own_prior), _INTERCEPT_PRIOR)
        own_uncertainty = (variance / sizes**2)[:, None, None] / priors
        departures = gradients / sizes[:, None, None] - common
        self._speed = _MOMENTUM * self._speed + common / (
            self._curvature / cap + uncertainty / prior
        )
        self._speed[rows] += departures / (self._curvature / own_cap + own_uncertainty)
        self._w = self._w + self._speed
        self._step += 1
        # The model is the mean of the later half of the steps, which has less of their noise.
        averaged = max(self._step - (STEPS + FIRST_GRADIENT) // 2, 1)
        self._late = self._late + (self._w - self._late) / averaged
        self._worth = self._batch_worth()

    def _batch_worth(self) -> Array:
        """Most of a model is the fleet's, so it is only as good as the others' rows allow. And a
        small batch may find its scales so badly that a little of it would spoil a good model."""
        rows, (earlier, precision) = self._rows() - self._earlier_rows, self._prior()
        worth = np.minimum(rows[rows > 0].mean() / np.maximum(rows, 1), 1)
        change = frames.unframed(self._frame, self._late) - earlier
        size, distance = (np.linalg.norm(each, axis=(1, 2)) for each in (earlier, change))
        believable = np.maximum(2 * size / (distance + 1e-300), rows**2 * worth / (precision + 1))
        return np.asarray(worth * np.minimum(believable, 1))

    def _take_scores(self, scores: Mapping[int, Array]) -> None:
        self._score = np.empty(0)
        if not scores:
            return
        rows = np.array(list(scores))
        weights = self._trust(rows) / (self._trust(rows) @ self._sizes()[rows])
        shares = weights[:, None] * np.array(list(scores.values()))
        noises = weights * self._noise(rows, self._score_sum)
        if self._regression:
            # The spread came of two noisy sums, in units of the declared one.
            of_spread = np.linalg.norm(weights * self._noise(rows, self._sums(SCALE)[-1]))
            of_spread *= math.sqrt(2) * score.SPREAD_OVER_DISTANCE * self.schema.target_spread
            noise, spread = float(np.linalg.norm(noises)), self._frame.target_spread
            found = score.of_quantity(shares.sum(), noise, spread, float(of_spread))
        else:
            found = score.of_classes(shares, noises)
        self._score = np.array(found)

    def _batch_precision(self) -> Array:
        """The noise in a mean falls as its rows, so its variance as their square. Weighed by its
        rows alone, a small batch would blur a good model."""
        return np.asarray((self._rows() - self._earlier_rows) ** 2 * self._worth)

    def _prior(self) -> tuple[Array, Array]:
        """A device that was in no earlier batch starts from the fleet's model of those."""
        if not (had := self._precision > 0).any():
            return self._earlier, self._precision
        mean = np.average(self._earlier[had], axis=0, weights=self._earlier_rows[had] + 1)
        usual = np.median(self._precision[had])
        earlier = np.where(had[:, None, None], self._earlier, mean)
        return earlier, np.where(had, self._precision, usual)

    def weights(self, trial: int = 0) -> Array:
        own, (earlier, precision) = self._batch_precision(), self._prior()
        share = (own / np.maximum(own + precision, 1))[:, None, None]
        return np.asarray(share * frames.unframed(self._frame, self._late) + (1 - share) * earlier)

    def adaptation(self) -> Array:
        return np.full(self._shape[0], float(self._rows()[self.entered].mean()) ** 0.5 / 10)

    def _mean(self) -> Array:
        rows = self._rows()
        return np.asarray(np.tensordot(rows, self.weights(), 1) / rows.sum())

    def model_updates(self) -> ModelUpdates:
        """Every device finishes the fleet's model on its own rows, and needs no other."""
        fleet = LinearWeights(self._mean().astype(np.float32))
        return ModelUpdates(dict.fromkeys(self.row, fleet), fleet, {})

    def model(self) -> Model:
        """A device that has given nothing has the fleet's model."""
        has_own = self.entered | (self._precision > 0)
        return Model(
            devices=tuple(self.row),
            weights=np.where(has_own[:, None, None], self.weights(), self._mean()),
            adaptation=self.adaptation(),
            privacy="released",
            **model_terms(self.schema, self.setup),
        )

    def facts(self) -> dict[str, Any]:
        job, devices = self.stage.candidates[0], {}
        for name, row in self.row.items():
            if self._epsilon[row]:
                budget = Budget(float(self._epsilon[row]), float(self._delta[row]))
                # Each row is in one batch, and the most that any has had is what counts.
                share = 1.0 if self._earlier_rows[row] else float(self._spent[row])
                devices[name] = budget._asdict() | {"epsilon_spent": budget.epsilon_after(share)}
        privacy: dict[str, Any] = {"epsilon": job.epsilon, "delta": job.delta, "batch": self._batch}
        if self._score.size:
            privacy["score"] = score.NoisyScore(*self._score.tolist())._asdict()
        privacy["no_new_rows"] = bool(self._empty)
        # After an empty batch, the models are those of the batches before it.
        covered = self._earlier_rows > 0 if self._empty else self._next > 0
        missed = [name for name, row in self.row.items() if self.finished and not covered[row]]
        return {"privacy": privacy | {"missed": missed, "devices": devices}}

    def regroup(self, names: list[str]) -> None:
        source = np.array([self.row.get(name, -1) for name in names], np.intp)
        self.row, self._framed = {name: row for row, name in enumerate(names)}, set()
        moves = enumerate(source.tolist())
        self._pending = {new: self._pending[old] for new, old in moves if old in self._pending}
        for name in _BATCH_ARRAYS + _KEPT_ARRAYS:
            values = getattr(self, f"_{name}")
            fill = {"counts": np.nan, "numbers": self._batch, "worth": 1}.get(name, 0)
            if name in ("w", "speed", "late") and len(values):
                fill = values.mean(axis=0)
            setattr(self, f"_{name}", take_rows(values, source, fill))

    def recall(self, in_use: Model) -> None:
        weighed = self._precision + self._batch_precision()
        if not (had := weighed > 0).any():
            return
        usual = np.median(weighed[had])
        for name, row in self.row.items():
            if not had[row] and name in in_use.positions:
                self._earlier[row], self._precision[row] = in_use.of(name).weights_of(name), usual

    def state(self) -> dict[str, Any]:
        names = (*_BATCH_ARRAYS, *_KEPT_ARRAYS, *_NUMBERS, "score")
        state = {name: np.array(getattr(self, f"_{name}")) for name in names}
        frame = {each.name: np.array(getattr(self._frame, each.name)) for each in fields(Frame)}
        state |= nest("pending", {str(row): each.copy() for row, each in self._pending.items()})
        return state | nest("frame", frame) | {"entered": self.entered.copy()}

    def restore(self, state: Mapping[str, Any], *, finished: bool) -> None:
        devices = len(state["counts"])
        # Checkpoints of format 2 lack these.
        blank = {name: np.array(getattr(self, f"_{name}")) for name in _SINCE_FORMAT_3}
        earlier_format = "precision" not in state
        state = blank | {"numbers": np.full(devices, float(state["batch"])), **state}
        for name in (*_BATCH_ARRAYS, *_KEPT_ARRAYS, *_NUMBERS, "score"):
            value = state[name].item() if name in _NUMBERS else state[name].copy()
            setattr(self, f"_{name}", value)
        if earlier_format:  # It weighed its batches by their rows, and its models stay as they are.
            earlier, own = self._earlier_rows, self._rows() - self._earlier_rows
            self._precision = earlier * np.where(own > 0, own, earlier)
        self._pending = {int(row): x.copy() for row, x in unnest("pending", state).items()}
        frame: dict[str, Any] = unnest("frame", state)
        self._frame = Frame(**{k: v if v.ndim else v.item() for k, v in frame.items()})
