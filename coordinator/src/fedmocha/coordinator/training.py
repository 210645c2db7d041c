"""A job under way: its stages, their rounds, and the models that come of them."""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fedmocha.coordinator.course import Course
from fedmocha.coordinator.delivery import Delivery
from fedmocha.coordinator.device import Device
from fedmocha.coordinator.fit import Fit
from fedmocha.coordinator.goal import stage_for
from fedmocha.coordinator.history import History
from fedmocha.coordinator.pacing import Pacer, is_still
from fedmocha.coordinator.record import Outcome, RoundRecord
from fedmocha.coordinator.roster import Roster
from fedmocha.coordinator.rounds import Rounds, Sends
from fedmocha.coordinator.steps import Steps
from fedmocha.coordinator.verdict import still_active, tolerance, too_few_present, tuning_outcome
from fedmocha.core.arrays import Mask
from fedmocha.core.job import Job
from fedmocha.core.messages import Receipt, Reply
from fedmocha.core.snapshot import nest, unnest

log = logging.getLogger(__name__)

_ROUNDS_BETWEEN_OFFERS = 10


class Training:
    """Is `running` rounds, `delivering` a stage's models, or `done`."""

    def __init__(
        self,
        job: Job,
        roster: Roster,
        course: Course,
        rounds: Rounds,
        history: History,
        steps: Steps,
        run: int,
    ) -> None:
        assert roster.schema is not None
        self.course, self.rounds, self.run = course, rounds, run
        self.mode = "running"
        self.seconds = 0.0
        self.delivery: Delivery | None = None
        self.delivered = False
        """The models on offer are the best that there are."""
        self.wake_at = -math.inf
        self.revision = 0
        self._job, self._roster, self._schema = job, roster, roster.schema
        self._history, self._steps, self._timing = history, steps, rounds.timing
        self._devices = roster.enrolled()
        self._regroup = False
        self._sweeps, self._pacer = 0.0, Pacer()
        self._clock: float | None = None
        self._offered = (0.0, 0)
        self._patience_ends = self._remind_at = math.inf

    @property
    def converged(self) -> bool:
        return self.mode != "running" and self.fit.goal.final and not self.fit.active

    @property
    def _tol(self) -> float:
        return tolerance(self.fit.goal)

    def begin_stage(self, before: Fit | None = None) -> None:
        goal, names = self.course.goal, [device.name for device in self._devices]
        warm = before is not None and max(goal.parents) >= 0
        entered = np.zeros(len(names), bool)
        if before is not None and warm:
            # Those who kept up stay in the regularizer, so that it need not be learned again.
            entered = before.entered & np.array([d.briefed and d.punctual for d in self._devices])
            if not entered.any():
                entered = before.entered
        self._make_fit(names, entered)
        if before is not None and warm:
            self.fit.inherit(before)
        self.rounds.clear()
        self.mode, self.delivery, self._sweeps = "running", None, 0.0

    def _make_fit(self, names: list[str], entered: Mask) -> None:
        goal = self.course.goal
        stage = stage_for(goal, self._schema, self._steps, self.run, self.course.place)
        self.fit = Fit(goal, stage, self._schema, self._steps, names, entered)

    def brief(self, device: Device) -> Sends:
        """Bring a device that has just connected up to date."""
        device.briefed = True
        schema = self._roster.schema_for(device)
        sends: Sends = [(device.name, schema), (device.name, self.fit.stage)]
        if device.standing == "enrolled" and device.name not in self.fit.row:
            self._regroup = True
            self._resume()
        if self.delivery is None and self.fit.goal.final and self.fit.entered.any():
            self.delivery = Delivery(self.fit, self.rounds.take_ids(1))
            if self.delivered:  # These are the models that were scored before a restart.
                self.delivery.unscored.clear()
            self.delivered = self.mode == "done"
        if self.rounds.closes_at is None or self.rounds.unattended:
            self.wake_at = -math.inf
        return sends + (self.delivery.offer([device]) if self.delivery else [])

    def release(self, device: Device) -> None:
        """The device's stream has ended, or is starting afresh."""
        device.briefed = False
        self.rounds.withdraw(device.name)
        if self.delivery:
            self.delivery.unacknowledged.discard(device.name)
        if self.mode == "delivering" or self.rounds.closes_at is not None:
            self.wake_at = -math.inf

    def restart(self, device: Device) -> None:
        """The device's rows have changed."""
        if device.name in self.fit.row:
            self.rounds.discard(device.name)
            self.fit.reset_row(device.name)
            self._resume()

    def remove(self, devices: Iterable[Device]) -> None:
        """Erase the vectors of devices that are no longer enrolled."""
        gone = [device for device in devices if device.name in self.fit.row]
        for device in gone:
            self.rounds.discard(device.name)
            if self.delivery:
                self.delivery.withdraw(device.name)
        if gone:
            self._rearrange()
            self._resume()

    def _rearrange(self) -> None:
        self._regroup, self._devices = False, self._roster.enrolled()
        self.fit.rearrange([device.name for device in self._devices])

    def _resume(self) -> None:
        if self.mode != "running":
            self.mode, self._clock = "running", None
        self.delivered, self.wake_at = False, -math.inf
        self._pacer.reset()
        self.revision += 1

    def take_reply(self, device: Device, reply: Reply, now: float) -> None:
        if self.mode == "running":
            counted = self.rounds.accept(self.fit, device, reply, now)
            if self.rounds.closes_at is not None:
                self.wake_at = self.rounds.due(now)
            elif counted:
                self.wake_at = now
                self._pacer.reset()

    def take_receipt(self, device: Device, receipt: Receipt) -> None:
        if self.delivery:
            self.delivery.acknowledge(device, receipt)
            self.revision += self.mode == "done"
            if self.mode == "delivering" and not self.delivery.unacknowledged:
                self.wake_at = -math.inf

    def tick(self, now: float) -> Sends:
        if now < self.wake_at:
            return []
        if self.mode != "running":
            return self._deliver(now)
        if self._clock is None:
            self._clock = now
        if self.rounds.closes_at is None:
            return self._open(now)
        if not self.rounds.unattended:
            self.wake_at = self.rounds.due(now)
            if now < self.wake_at:
                return []
        elif now < self.rounds.closes_at:
            self.rounds.closes_at = None  # Nobody was there to be asked, and now somebody may be.
            return self._open(now)
        return self._close(now)

    def _open(self, now: float) -> Sends:
        if self._regroup:
            self._rearrange()
        limit, sends = self._job.max_rounds or math.inf, []
        if not self.fit.goal.final and self.rounds.number >= limit / 2 - 1:
            # Half of the rounds allowed are kept for the job's own fit.
            while not self.course.goal.final:
                self.course.advance(None)
            sends = self._next_stage(None)
        if self.rounds.number >= limit:
            return self._conclude(now)
        if not self._devices:
            self.wake_at = math.inf
            return []
        sends += self.rounds.open(self.fit, self._devices, self._tol, now)
        self.wake_at = self.rounds.due(now)
        return sends

    def _close(self, now: float) -> Sends:
        assert self._clock is not None
        elapsed, self._clock = now - self._clock, now
        self.seconds += elapsed
        fit, devices = self.fit, self._devices
        outcomes = self.rounds.close(fit, devices, self._tol, now)
        self._record(outcomes)
        if not outcomes:
            return self._open(now)
        self.revision += 1
        self.delivered = False
        # A device that is about to join changes the problem.
        if not (self._regroup or too_few_present(fit.goal, devices)):
            self._sweeps += len(outcomes) / max(sum(d.briefed for d in devices), len(outcomes))
            fit.active = still_active(fit, devices, self._tol, self._sweeps)
            if not fit.active:
                return self._conclude(now)
        self._forget_the_silent(outcomes, elapsed)
        return self._go_on(outcomes, now)

    def _go_on(self, outcomes: Mapping[int, Outcome], now: float) -> Sends:
        """Open the next round, now or after a pause."""
        fit, pacer, tol = self.fit, self._pacer, self._tol
        if Outcome.LATE in outcomes.values():
            pacer.note_late_reply(fit.movement)
        incomplete = len(outcomes) < len(self._devices)
        stalled = incomplete and fit.goal.final and (is_still(fit.movement, tol) or fit.within(tol))
        ahead = incomplete and pacer.is_ahead(fit.movement)
        waiting = ahead and self.rounds.expects_stragglers(self._devices, now)
        sends = self._offer_progress(just_stalled=stalled and pacer.pause == 0)
        if stalled or waiting or too_few_present(fit.goal, self._devices):
            self.wake_at = now + pacer.lengthen(self.rounds.deadline)
            return sends
        pacer.reset()
        return sends + self._open(now)

    def _record(self, outcomes: Mapping[int, Outcome]) -> None:
        row = bytearray(len(self._roster.devices))
        for device in self._devices:
            row[device.number] = outcomes.get(device.number, Outcome.MISSING)
        fit = self.fit
        self._history.add(
            RoundRecord(
                self.rounds.number,
                self.seconds,
                fit.goal.activity,
                *fit.bounds(),
                self.rounds.deadline,
                fit.sigma_prime,
                len(outcomes),
                len(self._devices),
                bytes(row),
            )
        )

    def _forget_the_silent(self, outcomes: Mapping[int, Outcome], elapsed: float) -> None:
        """Only rounds that somebody answered count, since an outage is no device's fault."""
        silent = []
        for device in self._devices:
            device.silence = 0.0 if device.number in outcomes else device.silence + elapsed
            if device.silence > self._timing.forget_after:
                log.warning(
                    "%s has stopped replying, and is left out until it is back", device.name
                )
                self._roster.set_standing(device, "forgotten")
                device.punctual &= device.last_error is not None
                silent.append(device)
        self.remove(silent)

    def _offer_progress(self, *, just_stalled: bool) -> Sends:
        seconds, number = self._offered
        due = self.seconds - seconds >= self._timing.offer_every
        due &= self.rounds.number - number >= _ROUNDS_BETWEEN_OFFERS
        due |= just_stalled and math.isfinite(self._timing.offer_every)
        return self._offer() if due and self.fit.goal.final and self.fit.entered.any() else []

    def _offer(self) -> Sends:
        self._offered = (self.seconds, self.rounds.number)
        self.delivery, self.delivered = Delivery(self.fit, self.rounds.take_ids(1)), True
        return self.delivery.offer(self._roster.devices.values())

    def _conclude(self, now: float) -> Sends:
        """The stage needs no more rounds, or may have none."""
        self.rounds.clear()
        if self.fit.goal.tuning:
            self.course.advance(tuning_outcome(self.fit, self._devices, len(self._roster.devices)))
            return self._next_stage(self.fit) + self._open(now)
        sends = self._offer() if self.fit.entered.any() else []
        slowest = max((d.round_trip or 0.0 for d in self._devices if d.briefed), default=0.0)
        self._patience_ends = now + self._timing.first_deadline + 2 * slowest
        self.mode = "delivering"
        self.wake_at, self._remind_at = now, math.inf
        return sends

    def _deliver(self, now: float) -> Sends:
        """Repeat the offers that stay unacknowledged, and move on once none is or time is up."""
        delivery, sends = self.delivery, []
        waiting = delivery.unacknowledged if delivery else set()
        if self.mode == "delivering" and (not waiting or now >= self._patience_ends):
            self.revision += 1
            if not self.fit.goal.final:
                return self._keep_baseline() + self._open(now)
            self.mode = "done"
        if delivery and now >= self._remind_at:
            sends = delivery.offer(map(self._roster.named, sorted(waiting)))
        if sends or not waiting:
            self._remind_at = math.inf
        if waiting and math.isinf(self._remind_at):
            usual = min(self.rounds.deadline, self._timing.first_deadline)
            self._remind_at = now + max(self._timing.resend_after, usual)
        self.wake_at = min(
            self._remind_at, math.inf if self.mode == "done" else self._patience_ends
        )
        return sends

    def _keep_baseline(self) -> Sends:
        for name, receipt in self.delivery.scores.items() if self.delivery else ():
            if receipt.test:
                regularizer = self.fit.goal.candidates[0].regularizer
                self._roster.named(name).baselines[regularizer] = receipt.test
        self.course.advance(np.array([[float(self.fit.within(self._tol))]]))
        return self._next_stage(None)

    def _next_stage(self, before: Fit | None) -> Sends:
        self.begin_stage(before)
        self.revision += 1
        return [(d.name, self.fit.stage) for d in self._roster.devices.values() if d.briefed]

    def has_scored(self, device: Device) -> bool:
        """Whether the device's scores are of the best model, and not of an earlier one."""
        current = self.fit.goal.final and self.delivered and device.name in self.fit.row
        return current and not (self.delivery and device.name in self.delivery.unscored)

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        values = {
            "names": list(self.fit.names),
            "done": self.mode == "done",
            "delivered": self.delivered and not (self.delivery and self.delivery.unscored),
            "seconds": self.seconds,
            "sweeps": self._sweeps,
        }
        return values, nest("fit", self.fit.state())

    def restore(self, values: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
        self.seconds, self._offered = values["seconds"], (values["seconds"], self.rounds.number)
        if "names" not in values:
            self.begin_stage()
            return
        state = unnest("fit", arrays)
        self._make_fit(values["names"], state["entered"].copy())
        self.fit.restore(state)
        self._sweeps = values["sweeps"]
        if self.fit.names != [device.name for device in self._devices]:
            self._rearrange()
        elif values["done"] and self.fit.within(self._job.tol):
            self.mode, self.delivered, self.wake_at = "done", values["delivered"], math.inf
            return
        if not self.fit.active or self.fit.goal.final:
            self.fit.active = tuple(range(len(self.fit.problems)))
