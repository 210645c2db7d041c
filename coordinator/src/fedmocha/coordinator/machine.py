"""The coordinator as a state machine: events and the time go in, messages to send come out."""

import logging
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from fedmocha.coordinator import checkpoint
from fedmocha.coordinator.continual.challenge import TOO_FEW, judge
from fedmocha.coordinator.continual.champion import Champion
from fedmocha.coordinator.continual.fallback import Fallback
from fedmocha.coordinator.continual.monitor import ASKED, Monitor
from fedmocha.coordinator.delivery import erase_scores
from fedmocha.coordinator.history import History
from fedmocha.coordinator.member import Member, MemberStatus
from fedmocha.coordinator.membership import Membership
from fedmocha.coordinator.method import Methods, Trials, check_job, method_of
from fedmocha.coordinator.plan.plan import Plan
from fedmocha.coordinator.results.folder import Outputs
from fedmocha.coordinator.results.reasons import tuning_measure
from fedmocha.coordinator.results.result import loss_reason, result
from fedmocha.coordinator.results.run import Run
from fedmocha.coordinator.scheduler import Scheduler, Sends, pairs
from fedmocha.coordinator.stage import Size
from fedmocha.coordinator.timing import Timing
from fedmocha.coordinator.training import Phase, Training
from fedmocha.coordinator.visits import Visits
from fedmocha.core.errors import EXIT_DONE, EXIT_STOPPED_SHORT, FedmochaError, InputError
from fedmocha.core.figures import count
from fedmocha.core.job import Job
from fedmocha.core.limits import MAX_DEVICES
from fedmocha.core.snapshot import Snapshot, nest, unnest
from fedmocha.models.model import Model
from fedmocha.optimize import Certificate
from fedmocha.optimize.regularizers import check_names
from fedmocha.protocol.messages import (
    Challenge,
    DataAppended,
    DataChanged,
    EvaluateResult,
    FitResult,
    Goodbye,
    Hello,
    PullData,
    SchemaMismatch,
    Uplink,
    Visit,
)
from fedmocha.protocol.outline import Schema, Summary
from fedmocha.protocol.validation import rarer_class
from fedmocha.storage.schema_file import pack_schema, unpack_schema

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Traffic:
    """Bytes of messages, as counted by the driver."""

    up: int = 0
    down: int = 0


class Coordinator:
    """`now` is monotonic seconds. After any event, `tick` is due once `now` reaches `wake_at`."""

    def __init__(
        self,
        methods: Methods,
        job: Job,
        expected: int,
        timing: Timing,
        nonce: int,
        saved: Snapshot | None = None,
        *,
        continual: bool = False,
    ) -> None:
        """`nonce` is 31 random bits, new at each start. A `continual` fleet retrains as its rows
        change, and waits for better ones where it cannot agree."""
        if not 0 < expected <= MAX_DEVICES:
            raise InputError(f"a fleet has 1 to {MAX_DEVICES:,} devices, not {expected:,}")
        check_job(job, methods)
        self._methods, self._method = methods, method_of(job, methods)
        self._given, self.expected, self._nonce = job, expected, nonce
        values = checkpoint.migrated(saved.values) if saved else {"devices": []}
        resumes = saved is not None and "plan" in values and checkpoint.same_problem(saved, job)
        self.members = Membership(self._method, job, nonce + 1, timing, continual=continual)
        self._visits = Visits(self.members, self._situation)
        self.history, self.traffic = History(), Traffic()
        self.monitor = Monitor(self.members, timing, values.get("upkeep", {}) if resumes else {})
        self.champion = Champion(checkpoint.part(saved, "incumbent") if saved and resumes else None)
        self._fallback: Fallback | None = None
        self._past_revisions = 0
        self.devices = self.members.devices
        last_round = values["round"] if resumes else 0
        self._scheduler = Scheduler(timing, self.members.timings, job.deadline, nonce, last_round)
        self.training: Training | None = None
        if saved is None or not resumes:
            self.members.restore(values, None)
            return
        schema = unpack_schema(Snapshot(values["schema"], unnest("schema", saved.arrays)))
        self.members.restore(values, schema)
        self.history = History.from_json(values["history"])
        self.traffic = Traffic(**values["traffic"])
        plan = Plan.resume(
            methods, job, schema, Snapshot(values["plan"], unnest("plan", saved.arrays))
        )
        progress = Snapshot(values["training"], unnest("fit", saved.arrays))
        if "upkeep" not in values:
            self.monitor.agreed(plan.size.rows)
        if fallback := checkpoint.fallback_of(saved):
            self._fallback = Fallback.restore(fallback)
        self._train(plan, progress)

    def _train(self, plan: Plan, progress: Snapshot | None = None) -> Training:
        if self.training:
            self._past_revisions += self.training.revision
            begun = {"seconds": self.seconds, "first_round": self.round}
            progress = Snapshot(begun, {})
        self.training = Training(
            plan,
            self.members,
            self._scheduler,
            self.history,
            self.champion,
            progress,
            succeeds=self._fallback is not None,
            challenged=self._fallback is not None and self._fallback.challenged,
        )
        return self.training

    def snapshot(self) -> Snapshot:
        devices = [device.to_json() for device in self.devices.values()]
        values: dict[str, Any] = {"job": self._given.to_json(), "devices": devices}
        if self.training is None or self.members.schema is None:
            return Snapshot(values, {})
        schema, plan = pack_schema(self.members.schema), self.training.plan.snapshot()
        progress = self.training.snapshot()
        values |= {"schema": schema.values, "plan": plan.values, "training": progress.values}
        values |= {"notes": list(self.members.notes), "history": self.history.to_json()}
        values |= {"round": self.round, "traffic": asdict(self.traffic)}
        arrays = nest("schema", schema.arrays) | nest("plan", plan.arrays)
        values["upkeep"] = self.monitor.to_json()
        return checkpoint.with_parts(
            Snapshot(values, arrays | nest("fit", progress.arrays)),
            incumbent=self.champion.snapshot(),
            fallback=self._fallback.snapshot() if self._fallback else None,
        )

    def receive(self, name: str, message: Uplink, now: float) -> Sends:
        sends = self._receive(name, message, now)
        if name in self._visits.numbers and not isinstance(message, FitResult):
            sends += self._visits.end([name], self.training, now)
        return sends

    def _receive(self, name: str, message: Uplink, now: float) -> Sends:
        if isinstance(message, Hello):
            return self._greet(message, now)
        device, training = self.devices.get(name), self.training
        if device is None or not device.connected:
            return []
        if isinstance(message, Visit):
            return self._begin_visit(device, message, now)
        if isinstance(message, Summary):
            return self._survey(device, message, now)
        if isinstance(message, DataAppended):
            return self._take_appended(device, message, now)
        if isinstance(message, DataChanged):
            return self.monitor.on_data_changed(device, message, now, training=training is not None)
        if isinstance(message, EvaluateResult) and not message.declined:
            self.champion.take(name, message.request)  # Even if the training has moved on since.
        if training is None or not device.configured:
            return []
        if device.status is MemberStatus.FORGOTTEN and not device.misbehaved:
            return self._enrol(device, now)
        if isinstance(message, EvaluateResult):
            training.take_evaluate_result(device, message)
        elif isinstance(message, FitResult):
            training.take_fit_results([device.number], [message], [now])
        return []

    def disconnected(self, name: str, now: float) -> Sends:
        if (device := self.devices.get(name)) is not None:
            self.members.disconnect(device, now)
            self._visits.numbers.pop(name, None)
            self.monitor.release(device)
            if self.training:
                self.training.lose(device, now)
        return []

    def _begin_visit(self, device: Member, visit: Visit, now: float) -> Sends:
        """Its new rows cannot wait for a good moment. Any that come after those can."""
        is_new, training = self._visits.begin(device, visit), self.training
        if not is_new or training is None or training.succeeds:
            return []
        if pull_data := self.monitor.pull_data({device.name}):
            training.expect([device.name], now)
        return pull_data

    def _situation(self, device: Member) -> str:
        if self.training is None:
            joined = f"{self.members.joined:,} of {count(self.expected, 'device')} have joined"
            return self.monitor.obstacle or f"{joined}, and training starts with the last"
        if device.status is MemberStatus.LEFT_OUT:
            return "the operator has left this device out of training"
        if self.converged or self.phase == "finished":
            return "the fleet has converged" if self.converged else "the fleet has stopped short"
        return f"the fleet is {self.activity}, and waits for other devices"

    def tick(self, now: float) -> Sends:
        if now >= self.members.attendance.review_at:
            self.members.attendance.review(now)
        sends = self._tick(now)
        if self._visits.numbers:
            sends += self._visits.end(list(self._visits.numbers), self.training, now)
        return sends

    def _tick(self, now: float) -> Sends:
        if (training := self.training) is None:
            return []
        if now >= self._review_at:
            tuned, sets_apart = self._method.tunes(self._given), training.strategy.sets_apart
            if reasons := self.monitor.review(now, tuned=tuned, sets_apart=sets_apart):
                return self._start_retraining(reasons, now)
        deliveries, sends = training.deliveries, training.tick(now)
        if (challenges := training.challenges) is not None:
            sends += self._judge(training, challenges, now)
        if training.deliveries > deliveries:
            self._fallback = None
            if not training.strategy.in_turns:
                self.monitor.pause_pulls(now)
        elif now >= self._pull_data_at:
            if training.strategy.in_turns:  # There, some device has always just had a model.
                self.monitor.pause_pulls(now)
            pull_data = self.monitor.pull_data()
            training.expect((name for name, _ in pairs(pull_data)), now)
            sends += pull_data
        return sends

    @property
    def _review_at(self) -> float:
        training = self.training
        if training is None or training.succeeds or training.is_expecting:
            return math.inf
        return self.monitor.review_at if training.plan.stage.final else math.inf

    @property
    def _pull_data_at(self) -> float:
        if self.training and self.training.may_take_rows:
            return self.monitor.pull_data_at
        return math.inf

    def retrain(self, now: float) -> Sends:
        """Agree on the columns and classes again, tune again and train. If too few devices are
        present, that starts once `members.shortfall` is over."""
        if self.training is None:
            raise InputError("training has not started yet: the fleet is waiting for devices")
        if self.training.next_batch():
            return []
        if not self.members.continual:
            raise InputError("this coordinator ends with its training, so it does not retrain")
        if self.members.shortfall():
            self.monitor.postpone([ASKED])
            return []
        return self._start_retraining([ASKED], now)

    def _start_retraining(self, reasons: list[str], now: float) -> Sends:
        assert self.training is not None
        before, members = self.training.plan, self.members
        fallback = self._fallback
        if fallback is None and before.stage.final and members.schema:
            self.training.secure_progress()
            plan_values = before.snapshot().values
            fallback = Fallback(members.schema, members.scaling(), plan_values, members.notes)
        schema = members.fix_schema()
        self._fallback = replace(fallback, challenged=True) if fallback and self.model() else None
        size, run = self._size(), self._scheduler.take_ids(1)[0]
        self.monitor.agreed(size.rows, reasons)
        job = before.succeeding(self._given, schema)
        plan = Plan(self._methods, job, schema, size, run, wide=members.are_mostly_away())
        return self._change_over(plan, now, withhold=self._fallback is not None)

    def _judge(self, training: Training, challenges: list[Challenge], now: float) -> Sends:
        fallback, members = self._fallback, self.members
        assert fallback is not None and members.schema is not None
        verdict = judge(challenges, classes=bool(members.schema.classes))
        if not members.are_most(int(training.strategy.entered.sum())):
            verdict = TOO_FEW
            if members.shortfall():
                self.monitor.postpone()
        if verdict.accepted:
            self.monitor.accepted(verdict.text)
            return training.promote(now)
        self.monitor.report(verdict.text)
        self._fallback = replace(fallback, challenged=False)
        if members.most_fit(fallback.schema):
            members.reopen(fallback.schema, fallback.scaling, fallback.notes)
        else:  # Their columns have changed, and only the settings can go back.
            members.reopen(members.schema, members.scaling(), members.notes)
        values = fallback.plan | {"run": self._scheduler.take_ids(1)[0]}
        plan = Plan.resume(self._methods, self._given, members.schema, Snapshot(values, {}))
        plan.error_sums = training.plan.error_sums  # Of much the same size, and of newer rows.
        return self._change_over(plan, now, withhold=False)

    def _change_over(self, plan: Plan, now: float, *, withhold: bool) -> Sends:
        """Each device answers with a Hello, and is then configured as any that arrives."""
        present = [name for name, device in self.devices.items() if device.connected]
        self._train(plan).expect(present, now)
        return [(name, PullData(withhold)) for name in present]

    def _size(self) -> Size:
        rows = [each.rows for each in self.devices.values() if each.status is MemberStatus.ENROLLED]
        return Size(len(rows), sum(rows))

    def refuse(self, name: str, reason: str) -> None:
        """Note a message that the driver could not read."""
        if name in self.devices:
            self.members.record_error(self.devices[name], reason)

    def leave_out(self, name: str, now: float) -> Sends:
        """Erase the device's vectors and statistics. It is still sent the fleet's model."""
        device = self.members.named(name)
        self._withdraw(device, MemberStatus.LEFT_OUT)
        self.history.forget(device.number)
        self.champion.erase(name)
        self.monitor.recount()
        self._fallback = self._fallback and self._fallback.without(name)
        if self.training:
            self.training.plan.forget(device.number)
        return self._configure(device, now) if device.connected and not device.configured else []

    def readmit(self, name: str, now: float) -> Sends:
        device = self.members.named(name)
        if device.status is not MemberStatus.LEFT_OUT:
            raise InputError(f"the device {name!r} has not been left out")
        self.members.move(device, MemberStatus.JOINING)
        return self._welcome(device, now) if device.connected else []

    def _greet(self, hello: Hello, now: float) -> Sends:
        try:
            device = self.members.admit(hello, now)
        except InputError as error:
            return [(hello.name, Goodbye(str(error), error.exit_status))]
        self.monitor.release(device, greeted=True)
        return self._welcome(device, now)

    def _welcome(self, device: Member, now: float) -> Sends:
        if self.training:
            self.training.release(device)
        if device.status is not MemberStatus.LEFT_OUT and device.held_back:
            self._withdraw(device, MemberStatus.HELD_BACK)
        elif device.status is MemberStatus.HELD_BACK:
            self.members.move(device, MemberStatus.JOINING)
        sends: Sends = [(device.name, self.members.welcome(device))]
        if self.members.owes_summary(device):
            return sends
        if device.surveyed:
            return sends + self._enrol(device, now)
        return sends + self._configure(device, now)

    def _survey(self, device: Member, summary: Summary, now: float) -> Sends:
        if not self.members.owes_summary(device):
            return []
        refines = self.training and self.champion.settled and self.training.strategy.can_be_misled
        if refines and self.members.has_too_few_classes(device, summary):
            self._withdraw(device, MemberStatus.HELD_BACK)
            return self._configure(device, now)
        known = device.name in self.members.summaries
        try:
            changed = self.members.survey(device, summary)
        except FedmochaError as error:
            return self._turn_down(device, error)
        continues = device.hello is not None and device.hello.continues
        self.monitor.surveyed(device, replaced=known and changed and not continues)
        if changed and self.training:
            self.training.restart(device, continues=continues)
        return self._enrol(device, now)

    def _take_appended(self, device: Member, appended: DataAppended, now: float) -> Sends:
        assert device.hello is not None
        hello = replace(device.hello, data_version=appended.data_version, continues=True)
        if not (self.training and self.members.take_appended(device, hello, appended)):
            return self._greet(hello, now)  # Which asks for a summary after all.
        self.monitor.release(device, greeted=True)
        self.monitor.surveyed(device)
        self.training.release(device)
        self.training.restart(device, continues=True)
        sends = pairs(self.training.configure(device, now))
        return [(name, message) for name, message in sends if not isinstance(message, Schema)]

    def _turn_down(self, device: Member, error: FedmochaError) -> Sends:
        if self.training:
            self.training.do_without(device)
        if device.settled and isinstance(error, InputError):
            self.monitor.surveyed(device)
            if self.training is None:
                self._withdraw(device, MemberStatus.JOINING)
            return [(device.name, SchemaMismatch(f"its new rows do not fit the fleet: {error}"))]
        self.members.record_error(device, str(error))
        self._withdraw(device, MemberStatus.JOINING)
        reason = f"{device.name} does not fit the fleet: {error}"
        return [(device.name, Goodbye(reason, error.exit_status))]

    def _enrol(self, device: Member, now: float) -> Sends:
        if device.status is not MemberStatus.ENROLLED:
            self.members.move(device, MemberStatus.ENROLLED)
            self.members.attendance.pardon(device)
            self._scheduler.expect(device, afresh=True)
        return self._configure(device, now)

    def _withdraw(self, device: Member, status: MemberStatus) -> None:
        if self.training and device.status is MemberStatus.ENROLLED:
            self.training.secure_progress()  # While its scaling is still known.
        self.members.move(device, status)
        erase_scores(device)
        if self.training:
            self.training.remove([device])

    def _configure(self, device: Member, now: float) -> Sends:
        if self.training:
            return self.training.configure(device, now)
        if self.members.joined < self.expected:
            return []
        sends: Sends = []
        for name, why in self.members.mismatches().items():
            sends += self._turn_down(self.devices[name], InputError(why))
        if self.members.joined < self.expected or not self._size().devices:
            return sends
        return sends + self._start(now)

    def _start(self, now: float) -> Sends:
        joined = [each for each in self.devices.values() if each.status is not MemberStatus.JOINING]
        check_names(self._given, [each.name for each in joined])
        try:
            schema = self.members.fix_schema()
        except InputError as error:
            if not self.members.continual:
                raise
            obstacle = f"Training cannot start on these rows: {error}."
            if obstacle != self.monitor.obstacle:
                log.warning("%s", obstacle)
            self.monitor.obstacle = obstacle
            return []
        size = self._size()
        self.monitor.agreed(size.rows)
        wide = self.members.are_mostly_away()
        training = self._train(
            Plan(self._methods, self._given, schema, size, self._nonce, wide=wide)
        )
        run = self.run()
        log.info("Training %s. %s", count(size.devices, "device"), loss_reason(run))
        for note in run.notes():
            log.info("%s", note)
        ready = (each for each in joined if each.connected and not self.members.owes_summary(each))
        return [send for each in ready for send in training.configure(each, now)]

    @property
    def wake_at(self) -> float:
        overdue_at = self.members.attendance.review_at
        if self.training is None:
            return overdue_at
        if not self.members.continual and self.monitor.pull_data_at == math.inf:
            return min(self.training.wake_at, overdue_at)
        return min(self.training.wake_at, overdue_at, self._review_at, self._pull_data_at)

    @property
    def revision(self) -> int:
        """Grows whenever the snapshot, the result or the model is worth writing again."""
        training = self._past_revisions + (self.training.revision if self.training else 0)
        return self.members.revision + self.monitor.revision + training

    @property
    def job(self) -> Job:
        """With as much resolved as is known yet."""
        return self.training.plan.job if self.training else self._given

    @property
    def phase(self) -> str:
        """As `status` and `result.json` have it."""
        if self.training is None:
            return "waiting"
        return "finished" if self.training.phase is Phase.DONE else "training"

    @property
    def activity(self) -> str:
        return self.training.plan.stage.activity if self.training else ""

    @property
    def converged(self) -> bool:
        return self.training is not None and self.training.converged

    @property
    def exit_status(self) -> int:
        forgotten = any(each.status is MemberStatus.FORGOTTEN for each in self.devices.values())
        if self.converged and not forgotten and not self.run().report.missed():
            return EXIT_DONE
        return EXIT_STOPPED_SHORT

    @property
    def round(self) -> int:
        return self._scheduler.number

    @property
    def seconds(self) -> float:
        """Spent in rounds, over all starts."""
        return self.training.seconds if self.training else 0.0

    @property
    def deadline(self) -> float:
        return self._scheduler.deadline

    def bounds(self) -> Certificate:
        """Of the stage under way, over the devices that have entered it."""
        if self.training is None:
            return Certificate(None, None, None)
        return self.training.strategy.certificate()

    @property
    def primal(self) -> float | None:
        return self.bounds().primal

    @property
    def dual(self) -> float | None:
        return self.bounds().dual

    @property
    def gap(self) -> float | None:
        return self.bounds().gap

    @property
    def trials(self) -> Trials:
        """The candidates that cross-validation has scored."""
        return self.training.plan.trials if self.training else []

    def model(self) -> Model | None:
        """The models in use or, until training first comes to rest, the best so far. None until
        the job's own fit has had a result."""
        if not self.champion.settled and self.training and (so_far := self.training.model()):
            return self.champion.with_progress(so_far)
        return self.champion.model

    def _facts(self) -> dict[str, Any]:
        strategy = self.training and self.training.strategy
        if strategy and (strategy.entered.any() or not self.champion.facts):
            return strategy.facts()
        return self.champion.facts

    def run(self) -> Run:
        """Copies nothing, so it costs the same for any fleet."""
        training, schema, monitor = self.training, self.members.schema, self.monitor
        rarer = rarer_class(schema) if schema else None
        report_type = method_of(self.job, self._methods).report_type()
        return Run(
            job=self.job,
            phase=self.phase,
            activity=self.activity,
            converged=self.converged,
            round=self.round,
            **self.bounds()._asdict(),
            sigma_prime=training.strategy.sigma_prime if training else 1.0,
            deadline=self.deadline,
            bytes_up=self.traffic.up,
            bytes_down=self.traffic.down,
            expected=self.expected,
            devices=self.devices,
            history=self.history,
            trials=self.trials,
            model=self.model,
            live=True,
            classes=schema.classes if schema else (),
            rare_class=schema.classes[rarer] if schema and rarer is not None else "",
            validated=training.plan.validated if training else None,
            steps_ahead=schema.outlook.steps if schema and schema.outlook else 0,
            loss_given=self._given.loss is not None,
            fleet_notes=[*filter(None, (monitor.obstacle, monitor.outcome)), *self.members.notes],
            live_curve=monitor.curve.points,
            agreements=monitor.agreements,
            report=report_type(self.job, self._facts),
            cut_short=training.plan.cut_short if training else (),
            refitted=training is not None and training.plan.stage.refit,
            tuning_measure=tuning_measure(self.job, schema),
            is_held_up=training.is_held_up if training else lambda: False,
            laps=lambda: training.laps if training else None,
            has_model=training.has_scored if training else lambda _: False,
        )

    def outputs(self) -> Outputs:
        model = self.model()  # The result asks for it too, and making it copies every weight.
        run = replace(self.run(), model=lambda: model)
        described = result(run, self.training, self.members.schema)
        return Outputs(described, model, self.history.to_json())

    def result(self) -> dict[str, Any]:
        return result(self.run(), self.training, self.members.schema)
