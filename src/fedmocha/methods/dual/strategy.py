"""The optimiser's queries as orders, and replies as its updates."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar, Self

import numpy as np

from fedmocha.coordinator.stage import Stage
from fedmocha.coordinator.strategy import Aggregation, ModelUpdates
from fedmocha.core.arrays import Array, Indices, Mask, Singles, apart, joined
from fedmocha.core.job import REGRESSION_LOSSES
from fedmocha.core.relationships import average
from fedmocha.methods.dual.compression import UNQUANTISED, models_of
from fedmocha.methods.dual.exchange import Exchange
from fedmocha.methods.dual.messages import DualRequest, DualResult, DualSettings, DualState
from fedmocha.methods.linear.strategy import LinearStrategy
from fedmocha.models.model import Model
from fedmocha.optimize import Certificate, Optimizer, Queries, Updates
from fedmocha.optimize.screening import CONTRADICTION, fault, screen_whole
from fedmocha.optimize.steps import STEPS, Step, take_rows
from fedmocha.preprocessing.schema import outputs
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.messages import FitRequest, FitResult
from fedmocha.protocol.outline import Schema

_NOTHING: Singles = np.empty(0, np.float32)
_TUNING_THETA = 0.05
_COARSEST = {False: 5, True: 3}  # By whether it is tuning.
# With fewer weights, the rounds that rounding adds cost more bytes than it saves.
_FEWEST_QUANTISED = 64
_FIRST_BITS = 4  # The first order and reply hold whole vectors, and not changes.
# Updates get finer once their remainders are this share of the gap.
_ALLOWED_SHARE = 0.25


def _stack(parts: Sequence[Any]) -> Array:
    return np.array(joined(parts), np.float64).reshape(len(parts), -1)


class DualStrategy(LinearStrategy):
    """A problem is one trial for one class, or under the softmax for all, trial by trial."""

    result_type = DualResult
    steps: ClassVar[Mapping[str, type[Step]]] = STEPS

    def __init__(
        self, stage: Stage, schema: Schema, key: int, names: list[str], entered: Mask
    ) -> None:
        super().__init__(stage, schema, key, names, entered)
        job = stage.candidates[0]
        step = self.steps[job.method]
        settings = DualSettings(
            gamma=job.gamma if job.method in ("mocha", "cocoa") else 1.0,
            theta=job.theta or (_TUNING_THETA if stage.tuning else step.default_theta),
            max_passes=job.max_passes,
            batch=job.batch,
            step_size=job.step_size,
        )
        self.setup = stage.setup(schema, key, settings)
        self._classes = outputs(schema) if job.loss == "softmax" else 1
        """Of one problem."""
        self._outputs = outputs(schema) // self._classes
        """Problems of one trial."""
        self._transform = transform = Transform(schema, stage.features)
        self._size = len(transform.used) * self._classes
        self.optimizer = Optimizer(
            [each for each in stage.candidates for _ in range(len(stage.held_out) * self._outputs)],
            names,
            self._size,
            replace(job, tol=stage.tolerance),
            classes=self._classes,
            step=step,
            entered=entered,
            precision=np.float32,
        )
        regularizer = self.optimizer.problems[0].step.tasks.regularizer
        # The paper's step is kept as the paper has it.
        self._rounds = stage.quantised and job.method == "splitting" and regularizer.modulus > 0
        self._rounds &= self._size >= _FEWEST_QUANTISED
        self._bits = _COARSEST[stage.tuning] if self._rounds else UNQUANTISED * transform.narrows
        shape = len(names), len(self.optimizer.problems), self._size * bool(self._bits)
        self._exchange = Exchange(transform, self._classes, shape)
        self.bases = [0] * len(names)
        """For each row, the state of its device that the optimiser's v is of."""
        self._validation = np.full((len(names), len(self.setup.held_out) * stage.tuning), np.nan)

    @property
    def entered(self) -> Mask:
        return self.optimizer.entered

    @property
    def movement(self) -> float:
        return self.optimizer.movement

    @property
    def finished(self) -> bool:
        return not self.optimizer.active

    def configure(self, rows: Indices, ids: range) -> list[DualRequest]:
        optimizer = self.optimizer
        asked, consensus = optimizer.ask(rows), optimizer.consensus()
        if len(rows):
            self.sigma_prime = float(asked.sigma_prime.mean())
        exchange, bits, sent = self._exchange, self._bits, [_NOTHING] * len(rows)
        if bits and len(rows):
            bits = max(bits, _FIRST_BITS * (not any(self.bases)))
            v = optimizer.v(rows, asked.problems)
            sent = list(
                exchange.send(
                    asked,
                    v,
                    ids,
                    min(bits, _COARSEST[False]) if self._rounds else bits,
                )
            )
        elif asked.w.any():
            # Copies, or one unanswered order would keep the whole round's matrix alive.
            sent = [each.copy() for each in asked.w]
        steps = map(apart, (asked.sigma_prime, asked.metric, asked.gap_tolerance))
        return [
            DualRequest(
                base=self.bases[row],
                problems=asked.problems,
                w=w,
                sigma_prime=sigma_prime,
                metric=metric,
                gap_tolerance=gap_tolerance,
                consensus_id=optimizer.consensus_id,
                consensus=exchange.narrowed(row, consensus[0][row])
                if consensus and consensus[1][row]
                else _NOTHING,
                bits=bits,
                support=support.id if (support := exchange.supports[row]) else 0,
            )
            for row, w, sigma_prime, metric, gap_tolerance in zip(
                rows.tolist(), sent, *steps, strict=True
            )
        ]

    def validate(self, row: int, request: FitRequest, result: FitResult) -> str | None:
        count = len(self.optimizer.problems if result.resync else request.payload.problems)
        size = self._exchange.size(row, request, result) if request.payload.bits else self._size
        if size is None:
            return "its update was not over the columns that it was asked about"
        if result.payload.delta_v.size != count * size:
            return f"its update had {result.payload.delta_v.size} values, not {count * size}"
        worked = 0 if result.resync else count
        if (
            not result.payload.dual.size
            == result.payload.loss.size
            == result.payload.passes.size
            == result.payload.theta.size
            == worked
            or result.payload.residual.size != (worked if request.payload.bits else 0)
            or result.payload.consensus_loss.size
            != (worked if request.payload.consensus.size else 0)
            or result.payload.validation.size != (self._validation.shape[1] if worked else 0)
        ):
            return "its update had the wrong number of scores"
        return None

    def aggregate(
        self,
        rows: Indices,
        requests: Sequence[FitRequest],
        results: Sequence[FitResult],
        ceilings: Array,
    ) -> Aggregation:
        ceilings = ceilings * max(math.log(self._classes), 1)
        aggregation = Aggregation({}, {}, *np.full((2, len(rows)), np.nan))
        alike: defaultdict[tuple[Any, ...], list[int]] = defaultdict(list)
        for i, (request, result) in enumerate(zip(requests, results, strict=True)):
            if not result.resync:
                alike[request.payload.problems, result.payload.consensus_loss.size].append(i)
                continue
            v, asked = (
                self._exchange.whole(rows[i], result),
                self._as_sent(rows[i : i + 1], [request]),
            )
            if request.payload.bits:  # Its w is a change, and the model says what size to expect.
                asked = replace(
                    asked, w=self.optimizer.models(request.payload.problems)[asked.rows]
                )
            if reason := screen_whole(v, asked, ceilings[i]):
                aggregation.rejected[i] = reason
            else:
                self.optimizer.tell_whole(rows[i], v)
                self._exchange.reset(rows[i], result)
        for group in map(np.array, alike.values()):
            self._aggregate_alike(
                group[rows[group].argsort()], rows, requests, results, ceilings, aggregation
            )
        for i, (row, result) in enumerate(zip(rows.tolist(), results, strict=True)):
            if i not in aggregation.rejected:
                self.bases[row] = result.payload.state
        entered = self.entered
        self.optimizer.step()
        active = (self.optimizer.problems[number] for number in self.optimizer.active)
        if any(p.allowance > _ALLOWED_SHARE * max(p.primal - p.dual, 0) for p in active):
            self._bits = min(self._bits + 2, UNQUANTISED)
        if (entered != self.entered).any():
            self._reopen()
        return aggregation

    def _aggregate_alike(
        self,
        group: Indices,
        rows: Indices,
        requests: Sequence[FitRequest],
        results: Sequence[FitResult],
        ceilings: Array,
        aggregation: Aggregation,
    ) -> None:
        """The replies at these positions are to the same problems, and of the same shape."""
        own = [results[i] for i in group.tolist()]
        passes, theta, validation, consensus_loss = parts = [
            _stack(list(map(attrgetter(f"payload.{name}"), own)))
            for name in ("passes", "theta", "validation", "consensus_loss")
        ]
        figures = np.hstack(parts)
        if not (sound := ((figures >= 0) & (figures < np.inf)).all(axis=1)).all():
            for i in np.flatnonzero(~sound):
                aggregation.rejected[int(group[i])] = fault(bool(np.isfinite(figures[i]).all()))
            if sound.any():
                self._aggregate_alike(group[sound], rows, requests, results, ceilings, aggregation)
            return
        sent = [requests[i] for i in group.tolist()]
        asked, usable = self._as_sent(rows[group], sent), np.ones(len(group), bool)
        residual: Array | float = 0.0
        if self._bits:
            v = partial(self.optimizer.v, asked.rows, asked.problems)
            asked, delta_v = self._exchange.receive(asked, v, sent, own)
            residual = _stack([result.payload.residual for result in own])
        else:
            delta_v = _stack([result.payload.delta_v for result in own]).reshape(asked.w.shape)
        if self.optimizer.problems[0].tied:
            current = [
                request.payload.consensus_id == self.optimizer.consensus_id for request in sent
            ]
            usable = np.array(current) & bool(consensus_loss.size)
            consensus_loss[~usable] = np.nan
        rejections = self.optimizer.tell(
            Updates(
                asked=asked,
                delta_v=delta_v,
                residual=residual,
                share=_stack([result.payload.dual for result in own]),
                loss=_stack([result.payload.loss for result in own]),
                passes=passes,
                theta=theta,
                ceiling=ceilings[group],
                consensus_loss=consensus_loss if consensus_loss.size else None,
            )
        )
        if self._bits:
            taken = [i for i in range(len(group)) if i not in rejections.reasons]
            self._exchange.commit(asked.rows[taken], [sent[i] for i in taken], asked.tau[taken])
        aggregation.rejected.update(
            (int(group[i]), reason) for i, reason in rejections.reasons.items()
        )
        aggregation.suspected.update(
            dict.fromkeys(group[rejections.doubted.any(axis=1)].tolist(), CONTRADICTION)
        )
        aggregation.passes[group], aggregation.theta[group] = passes.mean(axis=1), theta.max(axis=1)
        if validation.size:
            usable[list(rejections.reasons)] = False
            trials = np.unique(np.array(asked.problems) // self._outputs)
            self._validation[np.ix_(asked.rows[usable], trials)] = validation[usable][:, trials]

    def _as_sent(self, rows: Indices, requests: Sequence[FitRequest]) -> Queries:
        problems = requests[0].payload.problems
        zero = np.zeros(len(problems) * self._size, np.float32)
        if self._exchange.narrows:  # Then it is the exchange that knows w.
            w: Any = np.broadcast_to(zero, (len(rows), len(zero)))
        else:
            w = _stack(
                [request.payload.w if request.payload.w.size else zero for request in requests]
            )
        return Queries(
            rows=rows,
            problems=problems,
            w=w.reshape(len(rows), -1, self._size),
            sigma_prime=_stack([request.payload.sigma_prime for request in requests]),
            metric=_stack([request.payload.metric for request in requests]),
            gap_tolerance=_stack([request.payload.gap_tolerance for request in requests]),
        )

    def prune(self, hopeless: Sequence[bool] = ()) -> None:
        optimizer, each = self.optimizer, self._outputs
        # A problem that had finished has not, if its bounds have been voided since.
        judged = optimizer.active if self.stage.tuning else range(len(optimizer.problems))
        unfinished = [number for number in judged if not optimizer.problems[number].proven]
        if not self.stage.tuning:
            optimizer.keep_to(() if self.converged() else unfinished)
            return
        # A trial's classes are scored together, so they stop together.
        trials = {number // each for number in unfinished}
        trials = {t for t in trials if not (hopeless and hopeless[t // len(self.stage.held_out)])}
        optimizer.keep_to(number for number in judged if number // each in trials)

    def converged(self) -> bool:
        optimizer, trials = self.optimizer, range(len(self.setup.held_out))
        gaps = (optimizer.certificate(self._trial(number)).gap for number in trials)
        settled = all(problem.step.tasks.regularizer.settled for problem in optimizer.problems)
        return settled and all(gap is not None and gap <= self.stage.tolerance for gap in gaps)

    def certificate(self) -> Certificate:
        optimizer = self.optimizer
        return optimizer.certificate(optimizer.active if self.stage.tuning else self._trial(0))

    def scores(self) -> Array:
        """A trial's score is its fold's part of the device's mean."""
        folds = len(self.stage.held_out)
        scores: Array = self._validation.reshape(len(self.row), -1, folds).sum(axis=2).T
        scores *= self.setup.folds / folds
        # The reported error of a regression is each device's RMSE.
        return np.sqrt(2 * scores) if self.setup.loss in REGRESSION_LOSSES else scores

    def weights(self, trial: int = 0) -> Array:
        models = self.optimizer.models(self._trial(trial))
        used = models.reshape(len(models), -1, self._size // self._classes)
        if used.shape[2] == self._transform.size:
            return used
        weights = np.zeros((*used.shape[:2], self._transform.size))
        weights[:, :, self._transform.used] = used
        return weights

    def model_updates(self) -> ModelUpdates:
        """Where a device's best model is the last that it reached, it need not be sent."""
        updates, exchange, optimizer = super().model_updates(), self._exchange, self.optimizer
        if not exchange.centres.size:
            return updates
        v = optimizer.v(np.arange(len(self.row)), range(len(optimizer.problems)))
        last, best = models_of(exchange.centres, exchange.taus, v), optimizer.models()
        same = np.all(last == best.astype(np.float32), axis=(1, 2)) & exchange.taus.all(axis=1)
        for name in updates.own:
            if same[row := self.row[name]] and self.bases[row]:
                updates.short[name] = DualState(self.bases[row], exchange.taus[row].copy())
        return updates

    def adaptation(self) -> Array:
        return np.repeat([self.optimizer.adaptation(n) for n in self._trial(0)], self._classes)

    def model(self) -> Model:
        problems = self.optimizer.problems[: self._outputs]
        relationships = average([problem.relationships() for problem in problems])
        return replace(super().model(), relationships=relationships)

    def _trial(self, number: int) -> range:
        return range(number * self._outputs, (number + 1) * self._outputs)

    def inherit(self, before: Self) -> None:
        self._exchange.inherit(before._exchange)
        for number, problem in enumerate(self.optimizer.problems):
            trial, output = divmod(number, self._outputs)
            if (parent := self.stage.parents[trial]) >= 0:
                problem.inherit(before.optimizer.problems[parent * self._outputs + output])

    def regroup(self, names: list[str]) -> None:
        source = np.array([self.row.get(name, -1) for name in names], np.intp)
        self.row = {name: row for row, name in enumerate(names)}
        self.bases = [self.bases[row] if row >= 0 else 0 for row in source]
        self._validation = take_rows(self._validation, source, np.nan)
        self.optimizer.regroup(names, source)
        self._exchange.regroup(source)
        for problem in self.optimizer.problems if names else ():
            problem.distrust(source < 0)  # One that returns may still start warm.
        self._reopen()

    def reset_row(self, row: int, *, continues: bool) -> None:
        self.bases[row] = 0
        self.optimizer.reset_row(row)
        self._exchange.reset(row)
        if self._rounds:
            self._bits = max(_COARSEST[self.stage.tuning], self._bits - 2)
        self._reopen()

    def _reopen(self) -> None:
        if not self.stage.tuning or self.finished:
            self.optimizer.keep_to(range(len(self.optimizer.problems)))

    def state(self) -> dict[str, Any]:
        own = {"bases": np.array(self.bases, np.uint64), "validation": self._validation.copy()}
        return self.optimizer.state() | own | {"centres": self._exchange.centres.copy()}

    def restore(self, state: Mapping[str, Any], *, finished: bool) -> None:
        self.bases, self._validation = state["bases"].tolist(), state["validation"].copy()
        self.optimizer.restore(state)
        if (centres := state.get("centres")) is not None and centres.size:
            self._exchange.centres = centres.copy()
        if not (finished and self.converged()):
            self._reopen()
