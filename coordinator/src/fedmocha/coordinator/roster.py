"""Who is in the fleet, and the columns that they have agreed on."""

from dataclasses import replace

from fedmocha.coordinator.device import Device
from fedmocha.core.errors import InputError
from fedmocha.core.job import CLASSIFICATION_LOSSES, Job
from fedmocha.core.limits import MAX_DEVICES, check_device_name
from fedmocha.core.messages import PROTOCOL_VERSION, Hello, Schema, Summary, Units, Welcome
from fedmocha.core.notes import device_notes, fleet_notes
from fedmocha.core.schema import agree, check_match, filled_cells, units_for
from fedmocha.core.wellformed import check_summary
from fedmocha.core.words import natural

# Covers a fold's rows having a greater mean loss than all of the device's.
_CEILING_MARGIN = 4.0


def _target_of(job: Job) -> str:
    if job.positive is not None or job.loss in CLASSIFICATION_LOSSES:
        return "classes"
    return "auto" if job.loss is None else "numbers"


class Roster:
    def __init__(self, job: Job, salt: int) -> None:
        self.devices: dict[str, Device] = {}
        self.schema: Schema | None = None
        self.notes: list[str] = []
        self.split = job.split or "ordered"
        self.joined = 0
        """Devices that count towards the start of training."""
        self._job = job
        self._target = _target_of(job)
        self._reference: Device | None = None
        self._salt = salt
        self._rescales = job.scale != "none"

    def enrolled(self) -> list[Device]:
        """By name, so that the order in which devices happened to join changes nothing."""
        enrolled = (device for device in self.devices.values() if device.standing == "enrolled")
        return sorted(enrolled, key=lambda device: natural(device.name))

    def named(self, name: str) -> Device:
        if name not in self.devices:
            raise InputError(f"the fleet has no device called {name!r}")
        return self.devices[name]

    def admit(self, hello: Hello) -> Device:
        if hello.protocol != PROTOCOL_VERSION:
            raise InputError(
                f"the agent speaks version {hello.protocol} of the protocol and the coordinator "
                f"version {PROTOCOL_VERSION}: install the same fedmocha on both"
            )
        if hello.name not in self.devices:
            check_device_name(hello.name)
            if len(self.devices) >= MAX_DEVICES:
                raise InputError(f"the fleet is at its limit of {MAX_DEVICES:,} devices")
            self.devices[hello.name] = Device(hello.name, len(self.devices))
        return self.devices[hello.name]

    def welcome(self, device: Device) -> Welcome:
        job, onlooker = self._job, device.standing in ("held-back", "left-out")
        spreads = job.lam is None or job.compare or job.kernel != "linear" or job.scale != "none"
        return Welcome(
            protocol=PROTOCOL_VERSION,
            seed=job.seed,
            test_fraction=job.test_fraction,
            positive=job.positive,
            target=self._target,
            wants_summary=not (onlooker or device.surveyed),
            wants_spreads=spreads,
            split=self.split,
            salt=0 if self.schema else self._salt,
        )

    def schema_for(self, device: Device) -> Schema:
        assert self.schema is not None
        return replace(self.schema, units=device.units) if device.units else self.schema

    def set_standing(self, device: Device, standing: str) -> None:
        counted = ("enrolled", "held-back")
        self.joined += (standing in counted) - (device.standing in counted)
        device.standing = standing
        if standing not in ("enrolled", "forgotten"):
            device.summary, device.surveyed, device.units, device.notes = None, False, None, ()

    def survey(self, device: Device, summary: Summary) -> None:
        """Accept the device's summary, or raise the reason why its rows do not fit the fleet."""
        check_summary(summary)
        reference = self.schema or self._other_summary(device) or summary
        check_match(reference, summary, self._target)
        device.summary, device.surveyed = summary, True
        device.rows, device.test_rows = summary.rows, summary.test_rows
        if self.schema is not None:
            self._settle(device, units_for(self.schema, summary, rescale=self._rescales))

    def _other_summary(self, device: Device) -> Summary | None:
        """Until the schema is fixed, those who have joined set the columns."""
        reference = self._reference
        if reference is None or reference is device or reference.summary is None:
            others = (d for d in self.devices.values() if d.summary and d is not device)
            self._reference = reference = next(others, None)
        return reference.summary if reference else None

    def fix_schema(self) -> Schema:
        summaries = {d.name: d.summary for d in self.devices.values() if d.summary}
        self.schema, units, partly_read = agree(summaries, self._target, rescale=self._rescales)
        self.notes = fleet_notes(self.schema, partly_read)
        for name in summaries:
            self._settle(self.devices[name], units.get(name))
        return self.schema

    def _settle(self, device: Device, units: Units | None) -> None:
        """Keep only the little of a summary that is still needed once the schema is fixed."""
        schema, summary = self.schema, device.summary
        assert schema is not None and summary is not None
        if schema.classes:
            balanced = self._job.class_weight == "balanced"
            loss = 1 / min(share for share in schema.class_shares if share > 0) if balanced else 1.0
        else:
            size = summary.target_size + abs((units or schema).target_mean)
            loss = (size * (units.target_gain if units else 1)) ** 2 / 2
        device.units, device.notes = units, tuple(device_notes(schema, summary, units))
        device.empty_cells = filled_cells(schema, summary)
        device.ceiling, device.summary = _CEILING_MARGIN * loss, None
