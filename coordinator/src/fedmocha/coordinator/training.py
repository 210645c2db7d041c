"""A job under way: its stages in turn, each a run of rounds and then a delivery of models."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import compress
from typing import Any

import numpy as np

from fedmocha.coordinator import intake
from fedmocha.coordinator.census import Census, held_out_spreads
from fedmocha.coordinator.continual.champion import Champion
from fedmocha.coordinator.delivery import Delivery
from fedmocha.coordinator.history import History, Outcome, RoundRecord
from fedmocha.coordinator.member import Member, MemberStatus, Roster
from fedmocha.coordinator.membership import Membership
from fedmocha.coordinator.plan import stopping
from fedmocha.coordinator.plan.plan import Plan
from fedmocha.coordinator.quorum import has_quorum
from fedmocha.coordinator.scheduler import Group, Scheduler, Sends
from fedmocha.coordinator.strategy import ModelUpdates, Strategy
from fedmocha.coordinator.turns import Laps, Turns
from fedmocha.core.arrays import Indices, Mask
from fedmocha.core.snapshot import Snapshot
from fedmocha.models.model import Model
from fedmocha.protocol.messages import Challenge, EvaluateRequest, EvaluateResult, FitResult
from fedmocha.protocol.outline import Schema

log = logging.getLogger(__name__)

_ROUNDS_BETWEEN_OFFERS = 10
# Single-precision vectors never get stiller than this.
_STILL = 1e-6
_MOMENT = 1e-3  # Seconds.


class Phase(Enum):
    ROUNDS = auto()
    DELIVERY = auto()
    DONE = auto()


_NEXT = {
    Phase.ROUNDS: (Phase.ROUNDS, Phase.DELIVERY),
    Phase.DELIVERY: (Phase.ROUNDS, Phase.DONE),
    Phase.DONE: (Phase.ROUNDS,),
}


class Training:
    def __init__(
        self,
        plan: Plan,
        members: Membership,
        scheduler: Scheduler,
        history: History,
        champion: Champion,
        saved: Snapshot | None = None,
        *,
        succeeds: bool = False,
        challenged: bool = False,
    ) -> None:
        self.plan, self._members, self._scheduler, self._history = plan, members, scheduler, history
        self._timing, self._roster = scheduler.timing, Roster(members.enrolled(), members.timings)
        self._attendance, self._needs_regroup = members.attendance, False
        """Some device that is enrolled is not in the roster yet."""
        self.phase, self.revision = Phase.ROUNDS, 0

        # Rounds
        self.seconds: float = saved.values["seconds"] if saved else 0.0
        self._counted_until: float | None = None
        """The time up to which `seconds` has been counted; None until rounds begin or resume."""
        self._first_round: int = saved.values.get("first_round", 0) if saved else scheduler.number
        """Of this spell of training, which `max_rounds` limits."""
        self._stalled = False
        """The devices that answer have nothing left to learn without the others."""
        self._expected: set[str] = set()
        """Devices that are about to be configured, and that the next round waits a while for."""
        self._expected_by, self._expected_in_round = -math.inf, scheduler.number

        # Models
        self._champion = champion
        self._models_schema: Schema | None = None
        """One for all models of a stage, by which they are known to be alike."""
        self.succeeds = succeeds
        """The devices have an earlier training's models, and keep them until these are ready."""
        self.challenged = challenged
        """And until these have been compared with those."""
        self._delivery, self.deliveries = Delivery(), 0
        self._offered_at_seconds, self._offered_in_round = self.seconds, scheduler.number
        self._delivery_ends = math.inf

        if saved and "names" in saved.values:
            self._restore(saved.values, saved.arrays)
        else:
            self._begin_stage(None)

    @property
    def converged(self) -> bool:
        over = self.phase is not Phase.ROUNDS and not self.challenged
        over &= self.plan.stage.final and self.strategy.finished
        return over and bool(self.strategy.entered.any())

    def is_held_up(self) -> bool:
        """Rounds can get no further until absent devices return."""
        at_hand = self._roster.at_hand()
        if self.phase is not Phase.ROUNDS or at_hand.all():
            return False
        return self._stalled or self._too_few(at_hand)

    @property
    def laps(self) -> Laps | None:
        """How far it has come, if the devices take turns."""
        if self.phase is Phase.DONE or not self._too_few_present():
            return None
        heard = self._turns.heard if self.phase is Phase.ROUNDS else self._delivery.answered
        return Laps(self._turns.laps, len(heard))

    @property
    def is_expecting(self) -> bool:
        return bool(self._expected)

    @property
    def may_take_rows(self) -> bool:
        """Whether the devices have models of their present rows, as good as are to be had soon."""
        if self.succeeds or self._expected or not self.plan.stage.final:
            return False
        long = self._offered_in_round - self._expected_in_round >= _ROUNDS_BETWEEN_OFFERS
        return self.phase is Phase.DONE or self._stalled or long or self.strategy.in_turns

    @property
    def challenges(self) -> list[Challenge] | None:
        """What the devices have found, once it is time for the verdict."""
        in_turns = self.strategy.in_turns and self.plan.stage.final
        if self.challenged and (self.phase is Phase.DONE or (in_turns and self._most_answered())):
            return list(self._delivery.challenges.values())
        return None

    @property
    def wake_at(self) -> float:
        if self.phase is Phase.ROUNDS and self._expected and not self._scheduler.is_busy:
            return self._expected_by
        if self.phase is Phase.ROUNDS:
            return self._scheduler.wake_at if self._roster or self._needs_regroup else math.inf
        if self.phase is Phase.DONE:
            return self._remind_at
        if self._awaits_sleepers():
            return self._remind_at
        return min(self._remind_at, self._delivery_ends) if self._delivery.awaited else -math.inf

    def _most_answered(self) -> bool:
        return has_quorum(len(self._delivery.answered), len(self._roster))

    def _awaits_sleepers(self) -> bool:
        """A verdict on new models takes most devices' scores, and a baseline takes all."""
        if self.plan.stage.final and (not self.challenged or self._most_answered()):
            return False
        asleep = np.flatnonzero(self._roster.column("asleep") & self.strategy.entered).tolist()
        names, answered = self._roster.names, self._delivery.answered
        return any(names[row] not in answered for row in asleep)

    @property
    def _remind_at(self) -> float:
        if not self._delivery.awaited:
            return math.inf
        usual = min(self._scheduler.deadline, self._timing.first_deadline)
        return self._delivery.offered_at + max(self._timing.resend_after, usual)

    def _enter(self, phase: Phase) -> None:
        assert phase in _NEXT[self.phase]
        self.phase = phase
        self.revision += 1

    def configure(self, device: Member, now: float) -> Sends:
        """Bring a device that has just connected up to date."""
        strategy, delivery, name = self.strategy, self._delivery, device.name
        sends: Sends = [(name, self._members.configure(device)), (name, strategy.setup)]
        if device.status is MemberStatus.ENROLLED and name not in strategy.row:
            self._needs_regroup = True
            self._resume()
        self._expected.discard(name)
        self._scheduler.expect(device)
        has_turn = self.phase is Phase.ROUNDS and device.status is MemberStatus.ENROLLED
        if has_turn:
            self._give_work(device)
        if has_turn and strategy.in_turns:
            self._turns.unserved.add(device.number)
            return sends
        is_asked_for_scores = self.phase is Phase.DELIVERY and device.timing.sleeps
        if (self.succeeds and not is_asked_for_scores) or name in delivery.outdated:
            return sends
        if is_asked_for_scores:
            self._delivery_ends = self._time_for_scores(np.array([device.number]), now)
        may_have_model = self._scheduler.number > 0 and self.plan.stage.final
        if delivery.id is None and may_have_model and self._has_models_to_offer():
            done = self.phase is Phase.DONE
            self._begin_delivery(strategy.model_updates(), settled=done, scored=delivery.current)
            delivery.current = done
        return sends + delivery.offer([device], now)

    def _give_work(self, device: Member) -> None:
        """It has come, or has new rows. Unless they take turns, that is news for the others too."""
        self._turns.begin(device.number)
        if not self.strategy.in_turns:
            self._turns.begin_all()
            self._stalled = False

    def has_nothing_for(self, devices: Iterable[Member], now: float) -> list[Member]:
        """Those that have done the work that is useful now, and have taken the newest model."""
        if self.phase is Phase.DELIVERY and now >= self.wake_at:
            return []  # The next tick may bring new work, or new models.
        row, waiting = self.strategy.row, self._delivery.awaited | self._expected
        free = [each for each in devices if each.configured and each.name not in waiting]
        if self.phase is not Phase.ROUNDS or not free:
            return free
        resting, unserved = self._turns.resting(self._roster, self.strategy), self._turns.unserved
        return [
            each
            for each in free
            if each.status is not MemberStatus.ENROLLED
            or (each.name in row and resting[row[each.name]] and each.number not in unserved)
        ]

    def expect(self, names: Iterable[str], now: float) -> None:
        """These have been asked for their newest rows, or have only just left."""
        self._expected.update(names)
        patience = self.strategy.patience or self._timing.first_deadline
        self._expected_by, self._stalled = now + patience, False
        self._expected_in_round = self._scheduler.number

    def do_without(self, device: Member) -> None:
        self._expected.discard(device.name)

    def lose(self, device: Member, now: float) -> None:
        """Its stream has ended."""
        self.release(device)
        self.do_without(device)
        at_work = self.phase is Phase.ROUNDS and device.name in self.strategy.row
        if at_work and self.strategy.patience and not device.timing.sleeps:
            self.expect([device.name], now)
        if at_work and not self._scheduler.is_open:
            self._scheduler.look_again_by(now)  # Its silence begins to count.

    def next_batch(self) -> bool:
        if going_on := self.strategy.next_batch():
            self._turns = Turns()
            self._resume()
        return going_on

    def release(self, device: Member) -> None:
        """The device's stream has ended, or is starting afresh."""
        self._scheduler.withdraw(device.number)
        self._delivery.release(device)
        self._turns.end(device.number)

    def restart(self, device: Member, *, continues: bool) -> None:
        """The device's rows have changed."""
        if device.name in self.strategy.row:
            if self._champion.model is None:  # Or many devices' changes would each copy the models.
                self.secure_progress()
            self._scheduler.discard({device.number})
            has_drifted = device.online is not None and device.online.drifted
            if self.strategy.sets_apart and (has_drifted or not continues):
                self.strategy.set_apart(self._members.apart())
            self.strategy.reset_row(self.strategy.row[device.name], continues=continues)
            self._delivery.outdated.add(device.name)
            self._turns.quiet.clear()
            self._resume()

    def remove(self, devices: Iterable[Member]) -> None:
        """Erase the vectors of devices that are no longer enrolled."""
        gone = [device for device in devices if device.name in self.strategy.row]
        self._scheduler.discard({device.number for device in gone})
        for device in gone:
            self._delivery.withdraw(device.name)
            self._champion.withdraw(device.name)
            self._turns.forget(device.number)
        if gone:
            self._turns.begin_all()
            self._regroup()
            self._resume()

    def _regroup(self) -> None:
        self.secure_progress()
        self._roster = Roster(self._members.enrolled(), self._members.timings)
        self._needs_regroup, self._census = False, Census(self._members)
        self._turns.quiet.clear()
        self.strategy.regroup(self._roster.names)
        if in_use := self._champion.settled and self._champion.model:
            self.strategy.recall(in_use)
        self.strategy.set_apart(self._members.apart())

    def _resume(self) -> None:
        if self.phase is not Phase.ROUNDS:
            self._counted_until, self._first_round = None, self._scheduler.number
        if self.phase is not Phase.ROUNDS or not self.strategy.in_turns:
            self._turns.begin_all()
        self._enter(Phase.ROUNDS)
        self._delivery.current = self._stalled = False
        self._scheduler.stop_resting()

    def take_fit_results(
        self, numbers: Sequence[int], results: Sequence[FitResult], times: Sequence[float]
    ) -> None:
        """One result or a stack of them, each with its device's number and its time of arrival."""
        self._delivery.informed.update(self._scheduler.receive(numbers, results, times))

    def results_before_change(self, numbers: Sequence[int]) -> int:
        return self._scheduler.results_before_change(numbers)

    def take_evaluate_result(self, device: Member, result: EvaluateResult) -> None:
        self._members.record_error(device, self._delivery.acknowledge(device, result))
        self.revision += self.phase is not Phase.DELIVERY

    def tick(self, now: float) -> Sends:
        if now >= self.wake_at:
            # Without those, the round may have to stay open.
            intake.refuse_invalid(self._scheduler, self._roster, self.strategy, self._members)
        if now < self.wake_at:
            return []
        if now >= self._expected_by:
            self._expected.clear()
        if self.phase is not Phase.ROUNDS:
            return self._deliver(now)
        if self._counted_until is None:
            self._counted_until = now
            if self.strategy.patience and not self.plan.wide:
                roster = self._roster
                away = ~roster.present() & ~self._attendance.sleepers(roster.numbers)
                self.expect(compress(roster.names, away), now)
        return self._close(now) if self._scheduler.has_round_to_close(now) else self._open(now)

    def _open(self, now: float) -> Sends:
        if self._needs_regroup:
            self._regroup()
        scheduler, limit, sends = self._scheduler, self.plan.job.max_rounds or math.inf, []
        if self._expected:
            return []
        spent = scheduler.number - self._first_round
        if not self.plan.stage.final and spent >= limit / 2 - 1:
            self.plan.hurry()  # Half of the rounds allowed are kept for the job's own fit.
            sends = self._begin_stage(self.strategy if self.strategy.stops_itself else None)
        if spent >= limit:
            return self._conclude(now)
        if not self._roster:
            return []
        if not self._delivery.informed:  # Nobody has been here, and an outage is no device's fault.
            lull = self._attendance.usual_lull(self._roster.numbers)
            self._attendance.count_silence(
                self._roster, np.zeros(len(self._roster), bool), min(self._elapse(now), lull)
            )
        self._note_attendance()
        roster, strategy = self._roster, self.strategy
        resting = self._turns.resting(roster, strategy)
        sends += self._end_turns(resting, now)
        patient = self.plan.method.waits_for_all(self.plan.stage.candidates[0])
        sends += scheduler.open(roster, strategy, resting, now, waits_for_all=patient)
        if resting.any() and not scheduler.is_open:
            self._wait_for_the_silent(resting, now)
        return sends

    def _note_attendance(self) -> None:
        in_turns = self._too_few_present()
        if in_turns != self.strategy.in_turns:
            self.strategy.in_turns, self._stalled = in_turns, False
            self._turns.begin_all()
            self._turns.unserved.clear()

    def _too_few_present(self) -> bool:
        return self._too_few(self._roster.present())

    def _too_few(self, present: Mask) -> bool:
        """To decide for the fleet. A fit that can be made good later is left to those that are
        present, unless the others are known to be on their way."""
        may_go_ahead = self.plan.stage.final and not self.strategy.needs_quorum
        if present.all() or (may_go_ahead and not self._roster.column("asleep").any()):
            return False
        return not has_quorum(int(present.sum()), self._attendance.counted_on(self._roster))

    def _elapse(self, now: float) -> float:
        elapsed = 0.0 if self._counted_until is None else now - self._counted_until
        self._counted_until = now
        self.seconds += elapsed
        return elapsed

    def _set_aside_the_silent(self) -> bool:
        silent = self._attendance.long_overdue(self._roster)
        for device in silent:
            log.warning("%s has stopped replying, and is left out until it is back", device.name)
            self._members.move(device, MemberStatus.FORGOTTEN)
        self.remove(silent)
        return bool(silent)

    def _wait_for_the_silent(self, resting: Mask, now: float) -> None:
        """There is no round until one of them is back, or is no longer waited for."""
        self._attendance.count_silence(self._roster, resting, self._elapse(now))
        has_quorum_now = self.strategy.in_turns and not self._too_few_present()
        if self._set_aside_the_silent() or has_quorum_now:
            self._scheduler.stop_resting()
            return
        silent = self._roster.numbers[~resting]
        self._scheduler.look_again_by(now + self._attendance.patience_left(silent) + _MOMENT)

    def _close(self, now: float) -> Sends:
        roster, scheduler, in_turns = self._roster, self._scheduler, self.strategy.in_turns
        elapsed, resting = self._elapse(now), self._turns.resting(roster, self.strategy)
        excused = resting | roster.column("asleep") | (in_turns & ~roster.present())
        had_answers, worth = bool(scheduler.answers), scheduler.worth() if in_turns else {}
        aggregation = intake.aggregate(scheduler, roster, self.strategy, self._members)
        outcomes = scheduler.close(aggregation, roster.numbers[~excused], now)
        heard = roster.column("last_round") == scheduler.number
        replied = int(heard.sum())
        self._record(outcomes, replied)
        if in_turns:
            self._turns.count(worth, roster.numbers[heard])
        if replied or resting.any():
            self._attendance.count_silence(self._roster, heard | resting, elapsed)
        if not replied:
            if resting.any():
                self._set_aside_the_silent()
            if not (had_answers or resting.any()):
                return self._open(now)
            scheduler.rest(now)  # Those that are asked may well fail again.
            return []
        self.revision += 1
        self._delivery.current = False
        present = roster.present()
        if in_turns:
            still = self._is_still() and not self.strategy.stops_itself
            self._turns.note_movement(roster.numbers[heard], len(roster), still=still)
            self._turns.end_lap_if_due(
                self._attendance.counted_on(self._roster), roster.numbers[present]
            )
        # A device that is about to join changes the problem.
        if not self._needs_regroup and self._is_over(heard):
            return self._conclude(now)
        if self._set_aside_the_silent() or in_turns:
            return self._open(now)
        return self._go_on(heard, resting, Outcome.LATE in outcomes, now)

    def _is_over(self, heard: Mask) -> bool:
        roster, strategy, progress = self._roster, self.strategy, self._progress
        if strategy.in_turns:
            counted_on = self._attendance.counted_on(roster)
            return progress.is_over_in_turns(strategy, roster, counted_on, self._turns.laps)
        if not strategy.stage.final and self._too_few_present():
            return False
        return progress.is_over(strategy, roster, heard, self.plan.best_score)

    def _is_still(self) -> bool:
        """Of the job's own fit: more rounds with the same devices would gain nothing."""
        strategy, stage = self.strategy, self.plan.stage
        least = max(stage.tolerance / (10 if strategy.in_turns else 100), _STILL)
        return stage.final and (strategy.movement <= least or strategy.converged())

    def _go_on(self, heard: Mask, resting: Mask, late: bool, now: float) -> Sends:
        """Open the next round, now or after a rest."""
        strategy, scheduler, stage = self.strategy, self._scheduler, self.plan.stage
        incomplete = not (heard | resting).all()
        due = scheduler.stragglers_due(
            len(self._roster), strategy.movement, late, now, final=stage.final
        )
        stalled = incomplete and self._is_still()
        just_stalled, self._stalled = stalled and not self._stalled, stalled
        if stalled:
            self._turns.rest(self._roster.numbers[heard])
        else:
            self._turns.begin_all()
        sends = self._offer_progress(now, just_stalled=just_stalled)
        if self.phase is not Phase.ROUNDS:
            return sends
        waits = due is not None or stopping.awaits_a_first_result(strategy, self._roster)
        if incomplete and waits and not stalled:
            scheduler.rest(now, due)
            return sends
        scheduler.stop_resting()
        return sends + self._open(now)

    def _record(self, outcomes: Indices, replied: int) -> None:
        record = RoundRecord(
            round=self._scheduler.number,
            seconds=self.seconds,
            activity=self.plan.stage.activity,
            **self.strategy.certificate()._asdict(),
            deadline=self._scheduler.deadline,
            sigma_prime=self.strategy.sigma_prime,
            replied=replied,
            enrolled=len(self._roster),
            outcomes=outcomes.tobytes(),
        )
        self._history.add(record)

    def _has_models_to_offer(self) -> bool:
        has_earlier = self._champion.settled or self.challenged
        return bool(self.strategy.entered.any()) and (self.strategy.is_whole or not has_earlier)

    def _offer_progress(self, now: float, *, just_stalled: bool) -> Sends:
        due = self.seconds - self._offered_at_seconds >= self._timing.offer_every
        due &= self._scheduler.number - self._offered_in_round >= _ROUNDS_BETWEEN_OFFERS
        due |= just_stalled and math.isfinite(self._timing.offer_every)
        if not (due and self.plan.stage.final and self._has_models_to_offer()):
            return []
        if not self.challenged:
            return self._offer(now)
        # The verdict takes most of the fleet, so those that are present and slow are waited for.
        entered, present = int(self.strategy.entered.sum()), int(self._roster.present().sum())
        too_early = self._members.are_most(present) and not self._members.are_most(entered)
        return [] if too_early else self._conclude(now)

    def _end_turns(self, resting: Mask, now: float) -> Sends:
        """A device whose turn is over is sent the newest model, which it may have to last on."""
        if not self._turns.unserved:
            return []
        roster, stage = self._roster, self.plan.stage
        rows = [
            row for row in np.flatnonzero(resting) if roster.numbers[row] in self._turns.unserved
        ]
        self._turns.unserved.difference_update(roster.numbers[rows].tolist())
        if not (devices := [roster.devices[row] for row in rows]):
            return []
        if stage.tuning:
            return self._offer_interim(devices, now)
        is_ready = self._is_at_rest() or not self.succeeds
        if stage.final and is_ready and self._has_models_to_offer():
            return self._offer(now, devices)
        return []

    def _offer_interim(self, devices: list[Member], now: float) -> Sends:
        """The baselines that share one model suit few devices."""
        suits = self.plan.wide and self.plan.stage.baseline in (None, "local")
        if not suits or self.succeeds or self._champion.settled:
            return []
        if (updates := self.strategy.interim_updates(self.plan.best_score)) is None:
            return []
        self._begin_delivery(updates, settled=False)
        return self._delivery.offer(devices, now)

    def _is_at_rest(self) -> bool:
        """More rounds would improve the models little, for now."""
        if not self.strategy.in_turns:
            return self._stalled and self.strategy.is_whole
        is_quiet = has_quorum(len(self._turns.quiet), len(self._roster))
        return (is_quiet or self._turns.laps >= stopping.LAPS_TO_SETTLE) and self.strategy.is_whole

    def _offer(self, now: float, devices: Iterable[Member] | None = None) -> Sends:
        if not self.strategy.entered.any():
            return []
        self._offered_at_seconds, self._offered_in_round = self.seconds, self._scheduler.number
        final = self.plan.stage.final
        challenge = self.challenged and final
        settled = self._is_at_rest() or self.phase is not Phase.ROUNDS
        self._begin_delivery(self.strategy.model_updates(), settled=settled)
        self._delivery.current, self._delivery.outdated = not challenge, set()
        if final and not challenge:
            self.succeeds, self.deliveries = False, self.deliveries + 1
        if devices is None:
            return self._delivery.offer(self._members.devices.values(), now)
        return self._delivery.offer(devices, now)

    def _begin_delivery(
        self, updates: ModelUpdates, *, settled: bool, scored: bool = False
    ) -> None:
        stage, is_turn = self.plan.stage, self.strategy.in_turns and self.phase is Phase.ROUNDS
        is_fresh = self._census.refresh(self._roster, self.strategy, self.plan, may_lag=is_turn)
        request = EvaluateRequest(
            id=self._scheduler.take_ids(1)[0],
            stage=self.strategy.setup.key,
            payload=None,
            keep=(stage.final and not self.challenged) or stage.tuning,
            challenge=stage.final and self.challenged,
            settled=settled,
            fleet_rows=self._census.rows,
            fleet_devices=self._census.devices,
            terms=self._census.terms,
            divided=self._census.divided,
        )
        self._delivery.begin(self.strategy, request, updates, self._census.spreads, scored=scored)
        if not (request.keep and stage.final):
            return
        if not is_fresh:
            self._champion.pass_over(request.id)
        elif model := self.model():
            self._champion.offer(model, self.strategy.facts(), settled=settled, id=request.id)

    def model(self) -> Model | None:
        """As it is now, whether or not anybody has been offered it."""
        if not (self.plan.stage.final and self.strategy.entered.any()):
            return None
        model = self.strategy.model()
        # A device that came after the schema was agreed may lack columns that the others all have.
        lacking = {name for device in self._roster.devices for name in device.absent}
        optional = (*model.schema.optional, *sorted(lacking.difference(model.schema.optional)))
        if self._models_schema is None or self._models_schema.optional != optional:
            self._models_schema = replace(model.schema, optional=optional)
        scaling, spreads = self._members.scaling(), held_out_spreads(self._roster, self.plan)
        return replace(model, schema=self._models_schema, scaling=scaling, spreads=spreads)

    def secure_progress(self) -> None:
        """The strategy may be about to lose models, and they are the best that there are so far."""
        if not self._champion.settled and (model := self.model()):
            self._champion.offer(model, self.strategy.facts(), settled=False)

    def promote(self, now: float) -> Sends:
        """The challenge is won, so the devices are to have these models."""
        self.challenged, self._counted_until = False, None
        self._enter(Phase.ROUNDS)
        self._delivery.cancel()
        self._scheduler.stop_resting()
        return self._conclude(now) if self.strategy.finished else self._offer(now)

    def _conclude(self, now: float) -> Sends:
        """The stage needs no more rounds, or may have none."""
        self._scheduler.clear()
        self._turns.unserved.clear()
        self.plan.wide |= self.strategy.in_turns
        if self.plan.stage.tuning:
            self.plan.scored(self.strategy, self._roster.numbers, len(self._members.devices))
            return self._begin_stage(self.strategy) + self._open(now)
        self._delivery_ends = self._time_for_scores(
            self._roster.numbers[self._roster.present()], now
        )
        self._enter(Phase.DELIVERY)
        return self._offer(now)

    def _time_for_scores(self, numbers: Indices, now: float) -> float:
        slowest = float(np.nanmax(self._members.timings["round_trip"][numbers], initial=0.0))
        return now + self._timing.first_deadline + 2 * slowest

    def _deliver(self, now: float) -> Sends:
        """Repeat the requests that stay unanswered, and move on once none is or time is up."""
        awaited = self._delivery.awaited
        is_over = not awaited or now >= self._delivery_ends
        if self.phase is Phase.DELIVERY and is_over and not self._awaits_sleepers():
            if not self.plan.stage.final:
                self.plan.fitted(converged=self.strategy.converged())
                return self._begin_stage(None) + self._open(now)
            self._enter(Phase.DONE)
        if now < self._remind_at:
            return []
        return self._delivery.offer(map(self._members.named, sorted(awaited)), now, again=True)

    def _begin_stage(self, before: Strategy | None) -> Sends:
        entered = np.zeros(len(self._roster), bool)
        stage = self.plan.stage
        related = issubclass(self.plan.method.strategy_type(), type(before))
        before = before if related and max(stage.parents) >= 0 else None
        if before:
            # Those who kept up stay in the regularizer, so that it need not be learned again.
            punctual = self._members.timings["punctual"][self._roster.numbers]
            entered = before.entered & (self._roster.present() & punctual | before.in_turns)
            entered = entered if entered.any() else before.entered
        self._make_strategy(self._roster.names, entered)
        if before:
            self.strategy.inherit(before)
        self._scheduler.clear()
        self._enter(Phase.ROUNDS)
        self._delivery.cancel()
        names = [name for name, device in self._members.devices.items() if device.configured]
        return [Group(names, [self.strategy.setup] * len(names))] if names else []

    def _make_strategy(self, names: list[str], entered: Mask) -> None:
        stage = replace(self.plan.stage, quantised=self._timing.bytes_cost)
        assert self._members.schema is not None
        # Models are handed on, and rare labels are not to go with them.
        schema = replace(self._members.schema, rare_labels=())
        kind = self.plan.method.strategy_type()
        self.strategy: Strategy = kind(stage, schema, self.plan.key, names, entered)
        self.strategy.set_apart(self._members.apart())
        self.strategy.in_turns = self.plan.wide
        self._models_schema, self._turns = None, Turns()
        self._census, self._progress = Census(self._members), stopping.Progress()

    def has_scored(self, device: Member) -> bool:
        """Whether the device's scores are of the best model, and not of an earlier one."""
        if self.strategy.in_turns and device.name in self._delivery.answered:
            return self.plan.stage.final and not self.challenged  # It is the one that it holds.
        current = self.plan.stage.final and self._delivery.current
        scored = device.name in self.strategy.row and device.name not in self._delivery.unscored
        return current and scored

    def snapshot(self) -> Snapshot:
        takes_turns = self.strategy.in_turns and not self.challenged
        values = {
            "names": list(self.strategy.row),
            "done": self.phase is Phase.DONE and not self.challenged,
            "first_round": self._first_round,
            "delivered": self._delivery.current and not self._delivery.unscored,
            "seconds": self.seconds,
            "sweeps": self._progress.sweeps,
            "turns": self._turns.to_json(),
            "answered": sorted(self._delivery.answered) if takes_turns else [],
        }
        return Snapshot(values, self.strategy.state())

    def _restore(self, values: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        self._make_strategy(values["names"], state["entered"].copy())
        same = values["names"] == self._roster.names
        self.strategy.restore(state, finished=same and values["done"])
        self._progress.sweeps, self._turns = values["sweeps"], Turns(values.get("turns"))
        if answered := values.get("answered"):
            self._delivery.answered, self.strategy.in_turns = set(answered), True
        # Checkpoints of the earlier formats have a champion only while the fleet retrains.
        if retired := self.strategy.retired:
            model = replace(retired.model, scaling=self._members.scaling())
            self._champion.offer(model, retired.facts, settled=True)
        elif self._champion.model is None and values["done"] and (done := self.model()):
            self._champion.offer(done, self.strategy.facts(), settled=True)
        self.strategy.retired = None
        if not same:
            self._regroup()
        elif values["done"] and self.strategy.converged():
            self.phase, self._delivery.current = Phase.DONE, values["delivered"]
