"""The optimiser's queries as requests, and results as its updates."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from fedmocha.coordinator.plan.validation import tuning_scores
from fedmocha.coordinator.stage import Stage
from fedmocha.coordinator.strategy import Aggregation, ByDevice, ModelUpdates
from fedmocha.core.arrays import Array, Indices, Mask, rows_of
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
from fedmocha.protocol.chain import Chain, wholes
from fedmocha.protocol.messages import FitRequest, FitResult
from fedmocha.protocol.outline import Schema
from fedmocha.protocol.stack import Stack, positions_by_key
from fedmocha.protocol.validation import LOSS, OF_TRIAL

_TUNING_THETA = 0.05
_COARSEST = {False: 5, True: 3}  # By whether it is tuning.
# With fewer weights, the rounds that quantisation adds cost more bytes than it saves.
_FEWEST_QUANTISED = 64
_FIRST_BITS = 4  # The first request and result hold whole vectors, and not changes.
# Updates get more bits once their residuals are this share of the gap.
_ALLOWED_SHARE = 0.25


def _kind(requests: Sequence[FitRequest], results: Sequence[FitResult]) -> tuple[Any, ...]:
    """Valid results of one kind have the same shapes, and so have their requests."""
    asked, resync = wholes(requests)[0].payload, wholes(results)[0].resync
    return resync, asked.problems, asked.consensus_id, asked.w.size > 0, asked.consensus.size > 0


def _all_but(positions: Iterable[int], count: int) -> Mask:
    mask = np.ones(count, bool)
    mask[list(positions)] = False
    return mask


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
            [each for each in stage.trials for _ in range(self._outputs)],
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
        self._quantises = stage.quantised and job.method == "splitting" and regularizer.modulus > 0
        self._quantises &= self._size >= _FEWEST_QUANTISED
        self._bits = _COARSEST[stage.tuning] if self._quantises else UNQUANTISED * transform.narrows
        shape = len(names), len(self.optimizer.problems), self._size * bool(self._bits)
        self._exchange = Exchange(transform, self._classes, shape)
        self.bases = np.zeros(len(names), np.uint64)
        """For each row, the state of its device that the optimiser's v is of."""
        reports = (len(self.setup.held_out) + len(stage.held_out)) * stage.tuning
        self._validation = np.full((len(names), reports, len(OF_TRIAL)), np.nan)
        """For each row, the sums of each trial and then of each fold."""

    @property
    def entered(self) -> Mask:
        return self.optimizer.entered

    @property
    def movement(self) -> float:
        return self.optimizer.movement

    @property
    def finished(self) -> bool:
        return not self.optimizer.active

    def configure(self, rows: Indices, ids: range) -> Sequence[DualRequest]:
        optimizer, exchange = self.optimizer, self._exchange
        asked, consensus = optimizer.ask(rows), optimizer.consensus()
        if not len(rows):
            return []
        self.sigma_prime = float(asked.sigma_prime.mean())
        nothing, bits = np.empty((len(rows), 0), np.float32), self._bits
        w: Any = asked.w if asked.w.any() else nothing
        if bits:
            bits = bits if self.bases.any() else max(bits, _FIRST_BITS)
            bits_down = min(bits, _COARSEST[False]) if self._quantises else bits
            w = exchange.send(asked, optimizer.v(rows, asked.problems), ids, bits_down)
        bases: Any = self.bases[rows]
        whole = DualRequest(
            base=bases,
            problems=asked.problems,
            w=nothing if exchange.narrows else w,
            sigma_prime=asked.sigma_prime,
            metric=asked.metric,
            gap_tolerance=asked.gap_tolerance,
            consensus_id=optimizer.consensus_id,
            consensus=nothing,
            bits=bits,
        )
        unscored = consensus[1][rows] if consensus else np.zeros(len(rows), bool)
        if not exchange.narrows and unscored.all() == unscored.any():
            whole.consensus = consensus[0][rows] if consensus and unscored.all() else nothing
            return Stack(whole, len(rows))
        # The requests differ in shape.
        requests = list(Stack(whole, len(rows)))
        for request, row, own in zip(requests, rows.tolist(), w, strict=True):
            request.w = own.copy()  # Or an unanswered request would keep all of w alive.
            if support := exchange.supports[row]:
                request.support = support.id
            if consensus and consensus[1][row]:
                request.consensus = exchange.narrowed(row, consensus[0][row])
        return requests

    def validate(self, row: int, request: FitRequest, result: FitResult) -> str | None:
        asked, found = request.payload, result.payload
        count = len(self.optimizer.problems if result.resync else asked.problems)
        size = self._exchange.size(row, request, result) if asked.bits else self._size
        if size is None:
            return "its update was not over the columns that it was asked about"
        if found.delta_v.size != count * size:
            return f"its update had {found.delta_v.size} values, not {count * size}"
        worked = 0 if result.resync else count
        if not (
            found.dual.size == found.loss.size == found.passes.size == found.theta.size == worked
            and found.residual.size == (worked if asked.bits else 0)
            and found.consensus_loss.size == (worked if asked.consensus.size else 0)
            and found.validation.size == (self._validation[row].size if worked else 0)
        ):
            return "its update had the wrong number of scores"
        return None

    def validate_stack(
        self, rows: Indices, requests: Sequence[FitRequest], results: Sequence[FitResult]
    ) -> list[str | None]:
        """Only sizes are checked here, and in a stack those are all the same."""
        return [self.validate(rows.item(0), requests[0], results[0])] * len(rows)

    def aggregate(
        self,
        rows: Indices,
        requests: Chain[FitRequest],
        results: Chain[FitResult],
        ceilings: Array,
    ) -> Aggregation:
        ceilings = ceilings * max(math.log(self._classes), 1)
        aggregation = Aggregation.blank(len(rows))
        self.optimizer.take_turns(self.in_turns)
        kinds = positions_by_key(map(_kind, requests.parts, results.parts))
        for (resync, *_), parts in sorted(kinds.items(), reverse=True):  # Resynchronisations first.
            group = rows_of(results.starts, np.array(parts))
            if resync:
                for i in group.tolist():
                    if reason := self._resync(rows[i], requests[i], results[i], ceilings[i]):
                        aggregation.rejected[i] = reason
                continue
            order = rows[group].argsort()
            sent = Chain([requests.parts[part] for part in parts], order)
            found = Chain([results.parts[part] for part in parts], order)
            self._aggregate_alike(group[order], rows, sent, found, ceilings, aggregation)
        states = np.array([wholes(part)[0].payload.state for part in results.parts], np.uint64)
        taken = _all_but(aggregation.rejected, len(rows))
        self.bases[rows[taken]] = states.repeat(np.diff(results.starts))[taken]
        entered = self.entered
        self.optimizer.step()
        active = (self.optimizer.problems[number] for number in self.optimizer.active)
        if any(p.allowance > _ALLOWED_SHARE * max(p.primal - p.dual, 0) for p in active):
            self._bits = min(self._bits + 2, UNQUANTISED)
        if (entered != self.entered).any():
            self._reopen()
        return aggregation

    def _resync(
        self, row: int, request: FitRequest, result: FitResult, ceiling: float
    ) -> str | None:
        """Take a device's whole v, or say why not."""
        v = self._exchange.whole(row, result)
        asked = self._as_sent(np.array([row]), Chain([[request]]))
        if request.payload.bits:  # Its w is a change, and the model says what size to expect.
            asked = replace(asked, w=self.optimizer.models(asked.problems)[asked.rows])
        if reason := screen_whole(v, asked, ceiling):
            return reason
        self.optimizer.tell_whole(row, v)
        self._exchange.reset(row, result)
        return None

    def _aggregate_alike(
        self,
        group: Indices,
        rows: Indices,
        requests: Chain[FitRequest],
        results: Chain[FitResult],
        ceilings: Array,
        aggregation: Aggregation,
    ) -> None:
        """The results are of one `_kind`, and have the positions `group` in the round."""
        passes, theta, validation, consensus_loss = parts = [
            results.column(f"payload.{name}")
            for name in ("passes", "theta", "validation", "consensus_loss")
        ]
        figures = np.hstack(parts)
        if not (sound := ((figures >= 0) & (figures < np.inf)).all(axis=1)).all():
            for i in np.flatnonzero(~sound):
                aggregation.rejected[int(group[i])] = fault(bool(np.isfinite(figures[i]).all()))
            if sound.any():
                requests = Chain(requests.parts, requests.order[sound])
                results = Chain(results.parts, results.order[sound])
                self._aggregate_alike(group[sound], rows, requests, results, ceilings, aggregation)
            return
        sent = self._as_sent(rows[group], requests)
        residual: Array | float = 0.0
        if self._bits:
            v = partial(self.optimizer.v, sent.rows, sent.problems)
            asked, delta_v = self._exchange.receive(sent, v, requests, results)
            residual = results.column("payload.residual")
        else:
            asked, delta_v = sent, results.column("payload.delta_v").reshape(sent.w.shape)
        # Where devices share a model, only the scores of the present consensus are of use.
        current = requests[0].payload.consensus_id == self.optimizer.consensus_id
        usable = not self.optimizer.problems[0].tied or (current and consensus_loss.size > 0)
        if not usable:
            consensus_loss[:] = np.nan
        rejections = self.optimizer.tell(
            Updates(
                asked=asked,
                delta_v=delta_v,
                residual=residual,
                share=results.column("payload.dual"),
                loss=results.column("payload.loss"),
                passes=passes,
                theta=theta,
                ceiling=ceilings[group],
                consensus_loss=consensus_loss if consensus_loss.size else None,
            )
        )
        taken = _all_but(rejections.reasons, len(group))
        if self._bits:
            self._exchange.commit(sent, requests, taken)
        for position, reason in rejections.reasons.items():
            aggregation.rejected[int(group[position])] = reason
        for position in group[rejections.doubted.any(axis=1)].tolist():
            aggregation.suspected[position] = CONTRADICTION
        aggregation.passes[group], aggregation.theta[group] = passes.mean(axis=1), theta.max(axis=1)
        if validation.size and usable:
            trials = np.unique(np.array(asked.problems) // self._outputs)
            news = np.append(trials, range(len(self.setup.held_out), self._validation.shape[1]))
            sums = validation.reshape(len(group), -1, len(OF_TRIAL))
            self._validation[np.ix_(asked.rows[taken], news)] = sums[taken][:, news]

    def _as_sent(self, rows: Indices, requests: Chain[FitRequest]) -> Queries:
        first = requests[0].payload
        shape = len(rows), len(first.problems), self._size
        if self._exchange.narrows or not first.w.size:  # Of narrowed rows, the exchange knows w.
            w = np.broadcast_to(0.0, shape)
        else:
            w = requests.column("payload.w").reshape(shape)
        steps = ("payload.sigma_prime", "payload.metric", "payload.gap_tolerance")
        return Queries(rows, first.problems, w, *map(requests.column, steps))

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
        shares = self._validation[:, : len(self.setup.held_out), LOSS]
        by_fold = shares.reshape(len(self.row), len(self.stage.candidates), -1)
        return tuning_scores(by_fold.mean(axis=2).T, self.setup)

    def validation(self, candidate: int) -> Array:
        folds = len(self.stage.held_out)
        of_trials = self._validation[:, candidate * folds : (candidate + 1) * folds]
        return np.dstack([of_trials, self._validation[:, -folds:]]).swapaxes(0, 1)

    def facts(self) -> dict[str, Any]:
        return {"tuned_again": True} if self.stage.tested else {}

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
        same &= self.entered & (self.bases > 0)
        bases, taus = self.bases.copy(), exchange.taus.copy()
        short = ByDevice(self.row, same, lambda row: DualState(bases.item(row), taus[row]))
        return updates._replace(short=short)

    def interim_updates(self, to_beat: float) -> ModelUpdates | None:
        """The leading candidate's, as trained without its first fold."""
        scores = self.scores()
        known = scores[:, ~np.isnan(scores).any(axis=0)]
        if not known.size or known.mean(axis=1).min() > to_beat:
            return None
        trial = int(known.mean(axis=1).argmin()) * len(self.stage.held_out)
        return self._updates(self.weights(trial), self.adaptation(trial))

    def adaptation(self, trial: int = 0) -> Array:
        return np.repeat([self.optimizer.adaptation(n) for n in self._trial(trial)], self._classes)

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
        self.bases = np.append(self.bases, np.uint64(0))[source]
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
        if self._quantises:
            self._bits = max(_COARSEST[self.stage.tuning], self._bits - 2)
        self._reopen()

    def _reopen(self) -> None:
        if not self.stage.tuning or self.finished:
            self.optimizer.keep_to(range(len(self.optimizer.problems)))

    def state(self) -> dict[str, Any]:
        own = {"bases": self.bases.copy(), "validation": self._validation.copy()}
        return self.optimizer.state() | own | {"centres": self._exchange.centres.copy()}

    def restore(self, state: Mapping[str, Any], *, finished: bool) -> None:
        self.bases = state["bases"].copy()
        if (sums := state["validation"]).ndim == 3:
            self._validation = sums.copy()
        else:  # Format 2 has the losses alone.
            self._validation[:, : sums.shape[1], LOSS] = sums
        self.optimizer.restore(state)
        if (centres := state.get("centres")) is not None and centres.size:
            self._exchange.centres = centres.copy()
        if not (finished and self.converged()):
            self._reopen()
