"""What the coordinator knows about one device."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from enum import StrEnum
from typing import Any, Self

from fedmocha.coordinator.online_metrics import LiveScore
from fedmocha.core.metrics import Scores
from fedmocha.protocol.messages import Hello
from fedmocha.protocol.outline import DeviceScaling
from fedmocha.storage.schema_file import unpack_scaling


class MemberStatus(StrEnum):
    JOINING = "joining"  # It has sent no summary yet.
    ENROLLED = "enrolled"
    HELD_BACK = "held-back"  # It has too few rows.
    FORGOTTEN = "forgotten"  # It was silent for too long.
    LEFT_OUT = "left-out"


@dataclass(slots=True)
class DeviceTiming:
    """How a device keeps up. Only the scheduler writes it."""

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
    """Seconds from a request to its result, if it is to solve its subproblem. An estimate."""
    stretch: float = 1.0
    """How many adaptive deadlines it is allowed, because one is too short for useful work."""
    punctual: bool = True
    """It met its previous deadline, so a round waits for it."""
    silence: float = 0.0
    """Seconds for which others have been training since its last counted result."""

    @property
    def turnaround(self) -> float:
        """Seconds from its last answered request to the result."""
        return self.work_seconds + (self.round_trip or 0.0)


@dataclass(slots=True)
class Scorecard:
    """How a device's models did. Only the delivery writes it."""

    train: Scores | None = None
    test: Scores | None = None
    """Of the last model that it acknowledged, and of that as fitted without the test rows."""
    baselines: dict[str, Scores] = field(default_factory=dict)
    """Its test scores under the baselines of a comparison."""


@dataclass(slots=True)
class OnlineMetrics:
    """What a device has said of its newest rows. Only the monitor writes it."""

    waiting: int = 0
    """Rows that are not in training yet."""
    trouble: str = ""
    live: LiveScore = field(default_factory=LiveScore)


@dataclass(slots=True)
class Member:
    """What the coordinator knows about one device, apart from its vectors."""

    name: str
    number: int
    """Its place in every `RoundRecord.outcomes`. Numbers are never reused."""
    status: MemberStatus = MemberStatus.JOINING
    connected: bool = False
    configured: bool = False
    """It has been sent the schema and the setup on its present stream."""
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
    timing: DeviceTiming = field(default_factory=DeviceTiming)
    scores: Scorecard = field(default_factory=Scorecard)
    online: OnlineMetrics | None = None

    def to_json(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _STORED}
        values |= {name: getattr(self.timing, name) for name in _TIMING}
        values["standing"] = self.status.value
        values["units"] = self.scaling and asdict(self.scaling)
        values["train"], values["test"] = _plain(self.scores.train), _plain(self.scores.test)
        values["baselines"] = {name: _plain(each) for name, each in self.scores.baselines.items()}
        if online := self.online:
            live = online.live.to_json()
            values["lately"] = {"waiting": online.waiting, "trouble": online.trouble, "live": live}
        return values

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        own = {name: values[name] for name in _STORED if values.get(name) is not None}
        own["notes"], own["absent"] = tuple(own.get("notes", ())), tuple(own.get("absent", ()))
        own["status"] = MemberStatus(values["standing"])
        own["scaling"] = unpack_scaling(values.get("units"))
        train, test = (
            values[name] and Scores.from_json(values[name]) for name in ("train", "test")
        )
        baselines = {name: Scores.from_json(each) for name, each in values["baselines"].items()}
        if online := values.get("lately"):
            own["online"] = OnlineMetrics(**online | {"live": LiveScore.from_json(online["live"])})
        timing = DeviceTiming(**{name: values[name] for name in _TIMING if name in values})
        return cls(**own, timing=timing, scores=Scorecard(train, test, baselines))


_TIMING = [each.name for each in fields(DeviceTiming) if each.name != "silence"]
_APART = ("status", "scaling", "connected", "configured", "hello", "timing", "scores", "online")
_STORED = [each.name for each in fields(Member) if each.name not in _APART]


def _plain(scores: Scores | None) -> dict[str, Any] | None:
    return None if scores is None else scores.to_json()
