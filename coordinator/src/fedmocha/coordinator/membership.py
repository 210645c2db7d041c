"""Who is in the fleet, and the columns that they have agreed on. Only this changes a `Member`."""

from collections.abc import Mapping
from dataclasses import replace
from statistics import median_low
from typing import Any

import numpy as np

from fedmocha.coordinator.attendance import Attendance
from fedmocha.coordinator.checkpoint import terms_of
from fedmocha.coordinator.member import Member, MemberStatus, OnlineMetrics, Timings
from fedmocha.coordinator.method import CoordinatorMethod
from fedmocha.coordinator.quorum import has_quorum
from fedmocha.coordinator.timing import Timing
from fedmocha.core.columns import positions, without
from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.figures import count
from fedmocha.core.job import CLASSIFICATION_LOSSES, Job
from fedmocha.core.limits import MAX_DEVICES, check_device_name
from fedmocha.core.words import in_order, key, natural
from fedmocha.preprocessing.fleet_guards import with_own_guards
from fedmocha.preprocessing.notes import device_notes, fleet_notes
from fedmocha.preprocessing.rare_labels import (
    NO_CLASS,
    are_amounts,
    as_amounts,
    has_no_class,
    with_labels_read,
)
from fedmocha.preprocessing.schema import (
    Agreement,
    absent,
    agree,
    check_match,
    filled_cells,
    mismatches,
    refresh,
    scaling_for,
)
from fedmocha.preprocessing.summary import shortened
from fedmocha.preprocessing.unseen_classes import ENOUGH_EVIDENCE, share_of_evidence
from fedmocha.preprocessing.unshared import without_withheld
from fedmocha.preprocessing.wellformed import check_summary
from fedmocha.preprocessing.windows import has_slopes, parse_window
from fedmocha.protocol.messages import DataAppended, Hello
from fedmocha.protocol.outline import DeviceScaling, Schema, Summary, Welcome

# Covers a fold's rows having a greater mean loss than all of the device's.
_CEILING_MARGIN = 4.0


_MOVES = {
    MemberStatus.JOINING: {MemberStatus.ENROLLED, MemberStatus.HELD_BACK, MemberStatus.LEFT_OUT},
    MemberStatus.ENROLLED: {
        MemberStatus.JOINING,
        MemberStatus.HELD_BACK,
        MemberStatus.FORGOTTEN,
        MemberStatus.LEFT_OUT,
    },
    MemberStatus.HELD_BACK: {MemberStatus.JOINING, MemberStatus.LEFT_OUT},
    MemberStatus.FORGOTTEN: {
        MemberStatus.JOINING,
        MemberStatus.ENROLLED,
        MemberStatus.HELD_BACK,
        MemberStatus.LEFT_OUT,
    },
    MemberStatus.LEFT_OUT: {MemberStatus.JOINING},
}
_JOINED = (MemberStatus.ENROLLED, MemberStatus.HELD_BACK)


class Membership:
    def __init__(
        self, method: CoordinatorMethod, job: Job, salt: int, timing: Timing, *, continual: bool
    ) -> None:
        self.continual = continual and method.exact_summaries
        """The fleet may retrain under a new schema."""
        self.devices: dict[str, Member] = {}
        self.timings = Timings()
        self.attendance = Attendance(self.timings, timing, lasting=continual)
        self.schema: Schema | None = None
        self.notes: list[str] = []
        self.joined = 0
        """Devices that count towards the start of training."""
        self.revision = 0
        self.summaries: dict[str, Summary] = {}
        """Each device's last, whether it fits or not, for as long as the schema may change."""
        self._method, self._job, self._salt = method, job, salt
        self._rescales = job.scale != "none" and method.exact_summaries
        classes = job.positive is not None or job.loss in CLASSIFICATION_LOSSES
        # Unless they scale the columns, spreads only check units and rank the page's columns.
        digits = 4 if job.scale == "center" and job.kernel == "linear" else 9
        welcome = Welcome(
            seed=job.seed,
            test_fraction=job.test_fraction,
            positive=job.positive,
            target="classes" if classes else "numbers" if job.loss or job.forecast else "auto",
            forecast=job.forecast or "",
            wants_summary=True,
            wants_spreads=job.lam is None
            or job.compare
            or job.kernel != "linear"
            or self._rescales,
            split=job.split or "ordered",
            salt=salt,
            wants_sketch=job.scale == "rank" or job.model == "auto",
            window="" if job.window is None else str(job.window),
            unscaled=job.scale == "none",
            digits=digits if timing.bytes_cost else 0,
        )
        self._welcome = method.welcome(job, welcome)
        if job.window is not None:
            parse_window(job.window)

    def enrolled(self) -> list[Member]:
        """By name, so that the order in which devices happened to join changes nothing."""
        enrolled = (each for each in self.devices.values() if each.status is MemberStatus.ENROLLED)
        return sorted(enrolled, key=lambda device: natural(device.name))

    def scaling(self) -> dict[str, DeviceScaling]:
        return {name: each.scaling for name, each in self.devices.items() if each.scaling}

    def terms(self) -> int:
        devices = self.devices.values()
        return terms_of(self._job, (d.name for d in devices if d.status is MemberStatus.LEFT_OUT))

    def _learners(self) -> list[Member]:
        """All whose rows the fleet has ever taken, unless they have been left out."""
        settled = (each for each in self.devices.values() if each.settled)
        return [each for each in settled if each.status is not MemberStatus.LEFT_OUT]

    def are_most(self, devices: int) -> bool:
        return 2 * devices > len(self._learners())

    def shortfall(self) -> str:
        """What it would take to agree and tune again; nothing if enough are present or asleep."""
        enrolled, asleep = self.enrolled(), self.timings["asleep"]
        known = (each for each in enrolled if each.name in self.summaries)
        present = sum(each.connected or bool(asleep[each.number]) for each in known)
        if has_quorum(present, len(enrolled)) and self.are_most(present):
            return ""
        return f"more devices: {present:,} of {len(self._learners()):,} are present"

    def are_mostly_away(self) -> bool:
        enrolled = self.enrolled()
        return not has_quorum(sum(each.connected for each in enrolled), len(enrolled))

    def most_fit(self, schema: Schema) -> bool:
        summaries, target = self._readable()[0].values(), self._welcome.target
        return 2 * sum(_matches(schema, each, target) for each in summaries) > len(summaries)

    def named(self, name: str) -> Member:
        if name not in self.devices:
            raise InputError(f"the fleet has no device called {name!r}")
        return self.devices[name]

    def owes_summary(self, device: Member) -> bool:
        if device.status in (MemberStatus.HELD_BACK, MemberStatus.LEFT_OUT):
            return False
        changed = device.hello is not None and device.hello.data_version != device.data_version
        lost = self.continual and device.name not in self.summaries
        return changed or lost or not device.surveyed

    def welcome(self, device: Member) -> Welcome:
        owed = self.owes_summary(device)
        returning = device.settled if self._method.exact_summaries else device.introduced
        if owed and not returning:
            return self._welcome
        return replace(self._welcome, wants_summary=owed, returning=returning)

    def admit(self, hello: Hello, now: float) -> Member:
        self._method.admit(self._job, hello)
        if hello.name not in self.devices:
            check_device_name(hello.name)
            if len(self.devices) >= MAX_DEVICES:
                raise InputError(f"the fleet is at its limit of {MAX_DEVICES:,} devices")
            self.devices[hello.name] = Member(hello.name, len(self.devices), self.timings)
        device = self.devices[hello.name]
        if not device.connected:
            self.attendance.arrive(device, now)
        device.connected, device.configured, device.held_back = True, False, hello.held_back
        device.hello = hello
        return device

    def disconnect(self, device: Member, now: float) -> None:
        if device.connected:
            self.attendance.leave(device, now)
        device.connected = device.configured = False

    def record_visit(self, device: Member) -> None:
        """An error ends a visit, so an earlier one's is forgotten."""
        self.attendance.record_visit(device)
        device.last_error = None

    def configure(self, device: Member) -> Schema:
        """The schema as this device is to have it."""
        assert self.schema is not None
        device.configured = True
        # A rare label may be anything that somebody typed on another device.
        schema = replace(self.schema, rare_labels=()) if self.schema.rare_labels else self.schema
        if late := tuple(name for name in device.absent if name not in schema.optional):
            schema = replace(schema, optional=schema.optional + late)
        if device.scaling:
            return without_withheld(replace(schema, scaling=device.scaling))
        return schema

    def online(self, device: Member) -> OnlineMetrics:
        """Made at its first `DataChanged`, which most devices of a simulation never send."""
        device.online = device.online or OnlineMetrics()
        return device.online

    def record_error(self, device: Member, error: str | None) -> None:
        device.last_error = error or device.last_error

    def move(self, device: Member, status: MemberStatus) -> None:
        assert status is device.status or status in _MOVES[device.status]
        self.joined += (status in _JOINED) - (device.status in _JOINED)
        device.status = status
        self.revision += 1
        if status is MemberStatus.FORGOTTEN:
            device.misbehaved = device.timing.punctual and device.last_error is not None
        elif status is not MemberStatus.ENROLLED:
            self.summaries.pop(device.name, None)
            device.surveyed, device.scaling, device.notes = False, None, ()
        if status in (MemberStatus.LEFT_OUT, MemberStatus.HELD_BACK):
            device.rows = device.test_rows = device.empty_cells = 0
        if status is MemberStatus.LEFT_OUT:
            device.online = None
        elif status is MemberStatus.JOINING:
            device.configured = False

    def survey(self, device: Member, summary: Summary) -> bool:
        """Accept the device's summary, and say whether its rows have changed; or raise the reason
        why they do not fit the fleet."""
        check_summary(summary)
        hello, schema = device.hello, self.schema
        assert hello is not None
        changed = hello.data_version != device.data_version
        device.settled |= device.surveyed
        if schema is None or self.continual:
            self.summaries[device.name] = summary
        summary = self._matched(summary)
        exact = self._method.exact_summaries
        device.introduced |= not exact
        device.changed_meaning = hello.changed_meaning
        # Rows that only grow are read as they were, until the fleet next agrees.
        alike = device.status is not MemberStatus.JOINING and (hello.continues or not changed)
        device.data_version, device.surveyed, device.last_error = hello.data_version, True, None
        device.rows, device.test_rows = summary.rows if exact else 0, summary.test_rows
        self.revision += 1
        if schema is not None:
            own = scaling_for(schema, summary, rescale=self._rescales)
            alike &= bool(device.scaling or not schema.target_sizes)
            kept = with_own_guards(schema, summary, device.scaling)
            self._keep_from_summary(device, summary, kept if alike else own)
        return changed

    def _matched(self, summary: Summary) -> Summary:
        """With its rare labels read; or raise the reason why it does not fit the fleet."""
        schema = self.schema
        if schema is not None and summary.sealed_labels:
            summary = with_labels_read({"": summary}, self._salt, schema.classes)[""]
            if schema.classes and has_no_class(summary):
                raise InputError(NO_CLASS)
        if schema or not summary.sealed_labels:
            check_match(schema or summary, summary, self._welcome.target)
        return summary

    def has_too_few_classes(self, device: Member, summary: Summary) -> bool:
        """Whether a newcomer's rows would mislead its model, if they weighed as a member's do."""
        if device.settled or self.schema is None or not self.schema.classes:
            return False
        try:
            check_summary(summary)
            summary = self._matched(summary)
        except FedmochaError:
            return False  # The survey will say why.
        places = positions(self.schema.classes, summary.classes)
        counts = np.where(places < 0, 0, np.array([*summary.class_counts, 0])[places])
        if share_of_evidence(self.schema, counts) >= ENOUGH_EVIDENCE:
            return False
        # In some fleets every device has few rows, and few of the classes.
        return 2 * summary.rows < median_low([each.rows for each in self._learners()] or [0])

    def record_changed_meaning(self, device: Member) -> None:
        device.changed_meaning = True

    def apart(self) -> set[str]:
        """The devices whose labels have another meaning than most, or may have."""
        learners = self._learners()
        apart = {each.name for each in learners if each.changed_meaning}
        if self.are_most(len(apart)):
            apart = {each.name for each in learners} - apart
        doubtful = apart | {each.name for each in learners if each.online and each.online.drifted}
        return apart if self.are_most(len(doubtful)) else doubtful

    def take_appended(self, device: Member, hello: Hello, appended: DataAppended) -> bool:
        """Accept the new counts in place of a summary, if the device's last one still stands."""
        before, after = device.rows + device.test_rows, appended.rows + appended.test_rows
        stands = device.configured and not self.owes_summary(device)
        grown = device.rows <= appended.rows and before < after <= 2 * before
        if not (device.status is MemberStatus.ENROLLED and stands and grown):
            return False
        device.hello, device.data_version = hello, hello.data_version
        device.rows, device.test_rows = appended.rows, appended.test_rows
        self.revision += 1
        return True

    def mismatches(self) -> dict[str, str]:
        summaries, unlabelled = self._readable()
        return mismatches(summaries, self._welcome.target) | dict.fromkeys(unlabelled, NO_CLASS)

    def _readable(self) -> tuple[dict[str, Summary], list[str]]:
        """The summaries with their rare labels read, but for those that then have no label."""
        classes = self.schema.classes if self.schema else ()
        summaries = with_labels_read(self.summaries, self._salt, classes)
        if are_amounts(list(summaries.values())):
            return {name: as_amounts(each) for name, each in summaries.items()}, []
        unlabelled = [name for name, each in summaries.items() if has_no_class(each)]
        labelled = {name: each for name, each in summaries.items() if not has_no_class(each)}
        return labelled, unlabelled

    def propose(self) -> tuple[Agreement, dict[str, Summary]]:
        """What the majority's summaries come to, and those summaries. It changes nothing."""
        target, rescale = self._welcome.target, self._rescales
        own_scale = rescale and self._job.regularizer in ("auto", "mixed")
        summaries, _ = self._readable()
        if not summaries:
            raise InputError(f"no device has a label to learn: {NO_CLASS}")
        if self.schema and self._job.fixed_columns:
            fit = {n: s for n, s in summaries.items() if _matches(self.schema, s, target)}
            if not fit:
                raise InputError("no device's rows fit the columns, and `fixed_columns=` is set")
            agreed = refresh(self.schema, fit, rescale=rescale, own_scale=own_scale)
        else:
            odd = mismatches(summaries, target)
            fit = {name: each for name, each in summaries.items() if name not in odd}
            agreed = agree(fit, target, rescale=rescale, own_scale=own_scale)
        schema = agreed.schema
        if self.schema and any(each.name not in self.summaries for each in self._learners()):
            schema = _with_classes_of(self.schema, schema)  # They may be on those devices alone.
        return agreed._replace(schema=shortened(schema, self._welcome.digits)), fit

    def fix_schema(self) -> Schema:
        (schema, scaling, partly_read), summaries = self.propose()
        if self.schema is not None:
            self.reopen(schema, {}, [])
        self.schema, self.notes = schema, fleet_notes(schema, partly_read)
        for name, summary in summaries.items():
            self._keep_from_summary(self.devices[name], summary, scaling.get(name))
        self._drop_summaries()
        return schema

    def reopen(
        self, schema: Schema, scaling: Mapping[str, DeviceScaling], notes: list[str]
    ) -> None:
        """Under another schema, every device is to be surveyed and configured again."""
        self.schema, self.notes = schema, notes
        for name, device in self.devices.items():
            device.surveyed, device.configured, device.scaling = False, False, scaling.get(name)
        self.revision += 1

    def _drop_summaries(self) -> None:
        if not self.continual:
            self.summaries, self._welcome = {}, replace(self._welcome, wants_sketch=False)
        if not self.continual or self._job.fixed_columns:
            self._welcome = replace(self._welcome, salt=0)

    def _keep_from_summary(
        self, device: Member, summary: Summary, scaling: DeviceScaling | None
    ) -> None:
        """Keep only the little of a summary that is still needed once the schema is fixed."""
        schema = self.schema
        assert schema is not None
        if schema.classes:
            balanced = self._job.class_weight == "balanced"
            loss = 1 / min(share for share in schema.class_shares if share > 0) if balanced else 1.0
        else:
            size = summary.target_size + abs((scaling or schema).target_mean)
            loss = (size * (scaling.target_gain if scaling else 1)) ** 2 / 2
        notes = device_notes(schema, summary, scaling)
        if schema.classes and (unread := sum(summary.sealed_counts)):
            notes.append(f"{count(unread, 'row')} with labels too rare to send, read as unlabelled")
        device.scaling, device.notes = scaling, tuple(notes)
        device.absent, device.settled = absent(schema, summary), True
        device.empty_cells, device.ceiling = filled_cells(schema, summary), _CEILING_MARGIN * loss

    def restore(self, values: Mapping[str, Any], schema: Schema | None) -> None:
        """Without a schema the devices are to train afresh, and keep only their places."""
        timings = self.timings if schema else Timings()
        for device in (Member.from_json(each, timings) for each in values["devices"]):
            device.settled |= device.surveyed
            left_out = device.status is MemberStatus.LEFT_OUT
            status = MemberStatus.LEFT_OUT if left_out else MemberStatus.JOINING
            blank = Member(
                device.name, device.number, self.timings, status, introduced=device.introduced
            )
            self.devices[device.name] = device if schema else blank
        if schema:
            self.attendance.restarted()
            self.schema, self.notes = schema, values["notes"]
            self._welcome = replace(
                self._welcome,
                split=values["plan"]["defaults"]["split"],
                without_slopes=bool(schema.window) and not has_slopes(schema),
            )
            self._drop_summaries()


def _with_classes_of(before: Schema, schema: Schema) -> Schema:
    if not (schema.classes and without(before.classes, schema.classes)) or schema.positive:
        return schema
    shares = {
        key(label): share
        for each in (before, schema)
        for label, share in zip(each.classes, each.class_shares, strict=True)
    }
    classes, total = in_order([*schema.classes, *before.classes]), sum(shares.values())
    return replace(
        schema, classes=classes, class_shares=tuple(shares[key(each)] / total for each in classes)
    )


def _matches(schema: Schema, summary: Summary, target: str) -> bool:
    try:
        check_match(schema, summary, target)
    except InputError:
        return False
    return True
