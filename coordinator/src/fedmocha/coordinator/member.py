"""What the coordinator knows about one device."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from enum import StrEnum
from typing import Any, NamedTuple, Self

import numpy as np

from fedmocha.coordinator.online_metrics import LiveScore
from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.core.metrics import Scores
from fedmocha.protocol.messages import Drift, Hello
from fedmocha.protocol.outline import DeviceScaling
from fedmocha.storage.schema_file import unpack_scaling


class MemberStatus(StrEnum):
    JOINING = "joining"  # It has sent no summary yet.
    ENROLLED = "enrolled"
    HELD_BACK = "held-back"  # It has too few rows, or too few for the classes that they lack.
    FORGOTTEN = "forgotten"  # It was silent for too long.
    LEFT_OUT = "left-out"


class DeviceTiming(NamedTuple):
    """How a device keeps up: a copy of its row of the `Timings`."""

    last_round: int | None = None
    """The last round in which a result of its was counted."""
    missed_rounds: int = 0
    passes: float = 0.0
    """In its last result."""
    total_passes: float = 0.0
    theta: float | None = None
    solved: bool = True
    work_seconds: float = 0.0
    round_trip: float | None = None
    need: float | None = None
    """Seconds from a request to its result that it takes to solve its subproblem, as estimated."""
    stretch: float = 1.0
    """How many adaptive deadlines it is allowed, because one is too short for useful work."""
    punctual: bool = True
    """It met its previous deadline, so a round waits for it."""
    visits: bool = False
    """It has asked when it may leave, as `agent --once` does."""
    absences: int = 0
    """How often it has come back from sleep."""
    longest_absence: float = 0.0
    """Of the recent ones, in seconds."""
    left_at: float | None = None
    """In seconds since 1970, if it is away and was seen to leave."""
    asleep: bool = False
    """It is away, and not for longer than is usual for it."""
    silence: float = 0.0
    """Seconds for which others have been training since its last counted result."""
    configured: bool = False
    """It has been sent the schema and the setup on its present stream."""

    @property
    def sleeps(self) -> bool:
        return self.visits or self.absences > 0

    @property
    def turnaround(self) -> float:
        """Seconds from its last answered request to the result."""
        return self.work_seconds + (self.round_trip or 0.0)


class Timings:
    """An array for each field of `DeviceTiming`, by `Member.number`, with NaN for None. Those
    from `visits` to `silence` are the attendance's to write, and those before the scheduler's."""

    def __init__(self) -> None:
        self._columns = {
            name: np.array([math.nan if default is None else default])
            for name, default in DeviceTiming._field_defaults.items()
        }
        """Each has room for more, and its last entry is always the default."""
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, name: str) -> Any:
        return self._columns[name]

    def add(self, number: int, timing: DeviceTiming | None = None) -> None:
        self._count = max(self._count, number + 1)
        if self._count >= len(self["need"]):
            self._columns = {
                name: np.append(column, column[-1].repeat(self._count))
                for name, column in self._columns.items()
            }
        for column, value in zip(self._columns.values(), timing or (), strict=False):
            column[number] = value

    def of(self, number: int) -> DeviceTiming:
        row = [column.item(number) for column in self._columns.values()]
        row[0] = int(row[0]) if row[0] > 0 else None
        return DeviceTiming._make([value if value == value else None for value in row])

    def write(self, numbers: Indices, where: Mask | slice = slice(None), **columns: Any) -> None:
        for name, column in columns.items():
            self[name][numbers[where]] = column[where]

    def turnaround(self, numbers: Indices) -> Array:
        return np.asarray(self["work_seconds"][numbers] + np.fmax(self["round_trip"][numbers], 0))


@dataclass(slots=True)
class Scorecard:
    """How a device's models did. Only the delivery writes it."""

    train: Scores | None = None
    test: Scores | None = None
    """Of the last model that it acknowledged, and of that as fitted without the test rows."""
    baselines: dict[str, Scores] = field(default_factory=dict)
    """Its test scores under the baselines of a comparison."""
    declined: bool = False
    """It has declined the last model, so those scores are of an earlier one."""
    compared: Scores | None = None
    """Its last `test` on the very rows that the baselines were scored on."""
    compared_version: int = 0
    """Of those rows."""


@dataclass(slots=True)
class OnlineMetrics:
    """What a device has said of its newest rows. Only the monitor writes it."""

    waiting: int = 0
    """Rows that are not in training yet."""
    trouble: str = ""
    live: LiveScore = field(default_factory=LiveScore)
    drift: Drift | None = None
    """None while it cannot tell."""

    @property
    def drifted(self) -> bool:
        return self.drift is not None and self.drift.drifted


@dataclass(slots=True)
class Member:
    """What the coordinator knows about one device, apart from its vectors."""

    name: str
    number: int
    """Its place in the `timings` and in every `RoundRecord.outcomes`. Numbers are never reused."""
    timings: Timings
    """The whole fleet's."""
    status: MemberStatus = MemberStatus.JOINING
    connected: bool = False
    held_back: bool = False
    """It says that it has too few rows to take part."""
    misbehaved: bool = False
    """It was forgotten for invalid results, so another does not bring it back."""
    hello: Hello | None = None
    """Its last, whose rows may yet be refused."""
    data_version: int = 0
    surveyed: bool = False
    """Its summary of this version of its rows has been accepted, under the present schema."""
    settled: bool = False
    """Some earlier rows of its were accepted, so rows that do not fit are no cause to end it."""
    changed_meaning: bool = False
    """Its labels have, by its own account."""
    introduced: bool = False
    """It has sent an inexact summary under this name, in this job or an earlier one."""
    rows: int = 0
    test_rows: int = 0
    empty_cells: int = 0
    scaling: DeviceScaling | None = None
    absent: tuple[str, ...] = ()
    """The fleet's columns that it lacks."""
    notes: tuple[str, ...] = ()
    """What was put right in its rows, for people."""
    ceiling: float = 0.0
    """Bounds its mean loss at w = 0, and thereby what an honest update can be."""
    last_error: str | None = None
    scores: Scorecard = field(default_factory=Scorecard)
    online: OnlineMetrics | None = None

    def __post_init__(self) -> None:
        self.timings.add(self.number)

    @property
    def timing(self) -> DeviceTiming:
        return self.timings.of(self.number)

    @property
    def configured(self) -> bool:
        return bool(self.timings["configured"][self.number])

    @configured.setter
    def configured(self, configured: bool) -> None:
        self.timings["configured"][self.number] = configured

    def to_json(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _STORED}
        values.update(zip(_TIMING, self.timing, strict=False))
        values["standing"] = self.status.value
        values["units"] = self.scaling and asdict(self.scaling)
        values["train"], values["test"] = _plain(self.scores.train), _plain(self.scores.test)
        values["baselines"] = {name: _plain(each) for name, each in self.scores.baselines.items()}
        if self.scores.baselines:
            values["compared"] = _plain(self.scores.compared)
            values["compared_version"] = self.scores.compared_version
        values["declined"] = self.scores.declined
        if online := self.online:
            live = online.live.to_json()
            values["lately"] = {"waiting": online.waiting, "trouble": online.trouble, "live": live}
            values["lately"]["drift"] = online.drift and asdict(online.drift)
        return values

    @classmethod
    def from_json(cls, values: Mapping[str, Any], timings: Timings) -> Self:
        own = {name: values[name] for name in _STORED if values.get(name) is not None}
        own["notes"], own["absent"] = tuple(own.get("notes", ())), tuple(own.get("absent", ()))
        own["status"] = MemberStatus(values["standing"])
        own["scaling"] = unpack_scaling(values.get("units"))
        train, test = (
            values[name] and Scores.from_json(values[name]) for name in ("train", "test")
        )
        baselines = {name: Scores.from_json(each) for name, each in values["baselines"].items()}
        if online := values.get("lately"):
            live, drift = LiveScore.from_json(online["live"]), online.get("drift")
            parts = {"live": live, "drift": drift and Drift(**drift)}
            own["online"] = OnlineMetrics(**online | parts)
        timing = DeviceTiming(**{name: values[name] for name in _TIMING if name in values})
        timings.add(own["number"], timing)
        compared = values.get("compared", values["test"] if baselines else None)
        scores = Scorecard(
            train,
            test,
            baselines,
            values.get("declined", False),
            compared and Scores.from_json(compared),
            values.get("compared_version", 0),
        )
        return cls(**own, timings=timings, scores=scores)


_TIMING = DeviceTiming._fields[:-2]  # Silence is not held against a device after a restart.
_APART = ("status", "scaling", "connected", "hello", "timings", "scores", "online")
_STORED = [each.name for each in fields(Member) if each.name not in _APART]


def _plain(scores: Scores | None) -> dict[str, Any] | None:
    return None if scores is None else scores.to_json()


class Roster:
    """The devices that a training has, in the order of its strategy's rows."""

    def __init__(self, devices: list[Member], timings: Timings) -> None:
        self._timings = timings
        self.devices, self.names = devices, [device.name for device in devices]
        self.numbers: Indices = np.array([device.number for device in devices], np.intp)
        self.rows: Indices = np.full(self.numbers.max(initial=0) + 1, -1)
        """By number."""
        self.rows[self.numbers] = np.arange(len(devices))

    def __len__(self) -> int:
        return len(self.devices)

    def present(self) -> Mask:
        """Those that can be sent a request now."""
        return np.asarray(self.column("configured"))

    def at_hand(self) -> Mask:
        """Those that are present, or asleep and so on their way."""
        return np.asarray(self.present() | self.column("asleep"))

    def column(self, name: str) -> Any:
        """A field of `DeviceTiming`, by row."""
        return self._timings[name][self.numbers]
