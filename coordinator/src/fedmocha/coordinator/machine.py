"""The coordinator as a state machine: events and the time go in, messages to send come out."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from fedmocha.coordinator import checkpoint, results
from fedmocha.coordinator.course import Course
from fedmocha.coordinator.device import Device
from fedmocha.coordinator.history import History
from fedmocha.coordinator.roster import Roster
from fedmocha.coordinator.rounds import Rounds, Sends
from fedmocha.coordinator.steps import STEPS, Steps
from fedmocha.coordinator.timing import Timing
from fedmocha.coordinator.training import Training
from fedmocha.coordinator.tuning import Size
from fedmocha.core.errors import EXIT_DONE, EXIT_STOPPED_SHORT, FedmochaError, InputError
from fedmocha.core.figures import count
from fedmocha.core.job import Job
from fedmocha.core.limits import MAX_DEVICES
from fedmocha.core.messages import Goodbye, Hello, Receipt, Reply, Schema, Summary, Uplink
from fedmocha.core.model import Model
from fedmocha.core.regularizers import check_names
from fedmocha.core.snapshot import Snapshot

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
        job: Job,
        expected: int,
        timing: Timing,
        nonce: int,
        saved: Snapshot | None = None,
        steps: Steps = STEPS,
    ) -> None:
        """`nonce` is 31 random bits, new at each start."""
        if job.method not in steps:
            raise InputError(f"the method {job.method} runs only in `fedmocha simulate`")
        if not 0 < expected <= MAX_DEVICES:
            raise InputError(f"a fleet has 1 to {MAX_DEVICES:,} devices, not {expected:,}")
        self.given, self.expected = job, expected
        self.roster, self.history, self.traffic = Roster(job, nonce + 1), History(), Traffic()
        self.rounds = Rounds(timing, job.deadline, nonce)
        self.training: Training | None = None
        self._nonce, self._steps, self._changes = nonce, steps, 0
        if saved is not None:
            checkpoint.restore(self, saved)

    def receive(self, name: str, message: Uplink, now: float) -> Sends:
        if isinstance(message, Hello):
            return self._greet(message)
        device, training = self.devices.get(name), self.training
        if device is None or not device.connected:
            return []
        if isinstance(message, Summary):
            return self._survey(device, message)
        if training is None or not device.briefed:
            return []
        # A punctual device was forgotten because its replies were no good, not for its silence.
        if device.standing == "forgotten" and not device.punctual:
            device.punctual = True
            return self._enrol(device)
        if isinstance(message, Receipt):
            training.take_receipt(device, message)
        elif isinstance(message, Reply):
            training.take_reply(device, message, now)
        return []

    def disconnected(self, name: str, now: float) -> Sends:
        if (device := self.devices.get(name)) is not None:
            device.connected = False
            if self.training:
                self.training.release(device)
        return []

    def tick(self, now: float) -> Sends:
        return self.training.tick(now) if self.training else []

    def refuse(self, name: str, reason: str) -> None:
        """Note a message that the driver could not read."""
        if name in self.devices:
            self.devices[name].last_error = reason

    def leave_out(self, name: str, now: float) -> Sends:
        """Erase the device's vectors and statistics. It is still offered the fleet's model."""
        device = self.roster.named(name)
        self._withdraw(device, "left-out")
        device.rows = device.test_rows = device.empty_cells = 0
        self.history.forget(device.number)
        return self._brief(device) if device.connected and not device.briefed else []

    def readmit(self, name: str, now: float) -> Sends:
        device = self.roster.named(name)
        if device.standing != "left-out":
            raise InputError(f"the device {name!r} has not been left out")
        self.roster.set_standing(device, "joining")
        self._changes += 1
        return self._welcome(device) if device.connected else []

    def _greet(self, hello: Hello) -> Sends:
        try:
            device = self.roster.admit(hello)
        except InputError as error:
            return [(hello.name, Goodbye(str(error), error.exit_status))]
        device.connected, device.held_back = True, hello.held_back
        if device.data_version != hello.data_version:
            device.data_version, device.surveyed = hello.data_version, False
            self._changes += 1
            if self.training:
                self.training.restart(device)
            elif device.standing == "enrolled":
                self.roster.set_standing(device, "joining")
        return self._welcome(device)

    def _welcome(self, device: Device) -> Sends:
        if self.training:
            self.training.release(device)
        if device.standing != "left-out" and device.held_back:
            self._withdraw(device, "held-back")
        elif device.standing == "held-back":
            self.roster.set_standing(device, "joining")
        welcome = self.roster.welcome(device)
        sends: Sends = [(device.name, welcome)]
        if welcome.wants_summary:
            return sends
        return sends + (self._enrol(device) if device.surveyed else self._brief(device))

    def _survey(self, device: Device, summary: Summary) -> Sends:
        if not self.roster.welcome(device).wants_summary:
            return []
        try:
            self.roster.survey(device, summary)
        except FedmochaError as error:
            device.last_error = str(error)
            self._withdraw(device, "joining")
            reason = f"{device.name} does not fit the fleet: {error}"
            return [(device.name, Goodbye(reason, error.exit_status))]
        device.last_error = None
        return self._enrol(device)

    def _enrol(self, device: Device) -> Sends:
        if device.standing != "enrolled":
            self.roster.set_standing(device, "enrolled")
            device.silence = 0.0
            self._changes += 1
        return self._brief(device)

    def _withdraw(self, device: Device, standing: str) -> None:
        self.roster.set_standing(device, standing)
        device.train = device.test = None
        device.baselines.clear()
        self._changes += 1
        if self.training:
            self.training.remove([device])

    def _brief(self, device: Device) -> Sends:
        if self.training:
            return self.training.brief(device)
        if self.roster.joined < self.expected or not (enrolled := self.roster.enrolled()):
            return []
        names = [d.name for d in self.devices.values() if d.standing != "joining"]
        check_names(self.given, names)
        schema = self.roster.fix_schema()
        size = Size(len(enrolled), sum(device.rows for device in enrolled))
        training = self.start(Course(self.given, schema, size), self._nonce)
        training.begin_stage()
        log.info("Training %s. %s", count(len(enrolled), "device"), results.loss_reason(self))
        for note in results.notes(self):
            log.info("%s", note)
        ready = [d for d in self.devices.values() if d.connected and d.standing != "joining"]
        return [send for device in ready for send in training.brief(device)]

    def start(self, course: Course, run: int) -> Training:
        self.training = Training(
            self.given, self.roster, course, self.rounds, self.history, self._steps, run
        )
        return self.training

    @property
    def wake_at(self) -> float:
        return self.training.wake_at if self.training else math.inf

    @property
    def revision(self) -> int:
        """Grows whenever the snapshot, the result or the model is worth writing again."""
        return self._changes + (self.training.revision if self.training else 0)

    @property
    def devices(self) -> dict[str, Device]:
        return self.roster.devices

    @property
    def schema(self) -> Schema | None:
        return self.roster.schema

    @property
    def job(self) -> Job:
        """With as much resolved as is known yet."""
        return self.training.course.job if self.training else self.given

    @property
    def phase(self) -> str:
        if self.training is None:
            return "waiting"
        return "finished" if self.training.mode == "done" else "training"

    @property
    def activity(self) -> str:
        return self.training.fit.goal.activity if self.training else ""

    @property
    def converged(self) -> bool:
        return self.training is not None and self.training.converged

    @property
    def exit_status(self) -> int:
        whole = all(device.standing != "forgotten" for device in self.devices.values())
        return EXIT_DONE if self.converged and whole else EXIT_STOPPED_SHORT

    @property
    def round(self) -> int:
        return self.rounds.number

    @property
    def seconds(self) -> float:
        """Spent in rounds, over all starts."""
        return self.training.seconds if self.training else 0.0

    @property
    def deadline(self) -> float:
        return self.rounds.deadline

    @property
    def sigma_prime(self) -> float:
        return self.training.fit.sigma_prime if self.training else 1.0

    def bounds(self) -> tuple[float | None, float | None, float | None]:
        """Primal, dual and gap of the stage under way, over the devices that have entered it."""
        return self.training.fit.bounds() if self.training else (None, None, None)

    @property
    def primal(self) -> float | None:
        return self.bounds()[0]

    @property
    def dual(self) -> float | None:
        return self.bounds()[1]

    @property
    def gap(self) -> float | None:
        return self.bounds()[2]

    @property
    def cut_short(self) -> list[str]:
        """Of `tuning` and the baselines, those that ran out of rounds."""
        return self.training.course.cut_short if self.training else []

    @property
    def trials(self) -> list[dict[str, Any]]:
        """The candidates that cross-validation has scored."""
        return self.training.course.trials if self.training else []

    def snapshot(self) -> Snapshot:
        return checkpoint.capture(self)

    def result(self) -> dict[str, Any]:
        return results.result(self)

    def model(self) -> Model | None:
        """The best so far; None until the job's own fit has had a reply."""
        return results.model(self)
