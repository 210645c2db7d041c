"""What the coordinator knows about one device, apart from its vectors."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from fedmocha.core.messages import Scores, Summary, Units
from fedmocha.storage.schema_file import unpack_units


@dataclass(slots=True)
class Device:
    name: str
    number: int
    """Its place in every `RoundRecord.outcomes`. Numbers are never reused."""
    standing: str = "joining"
    """`joining` (no summary yet), `enrolled`, `held-back`, `forgotten` or `left-out`."""
    connected: bool = False
    briefed: bool = False
    """It has been sent the schema and the stage on its present stream."""
    held_back: bool = False
    """It says that it has too few rows to take part."""
    data_version: int = 0
    surveyed: bool = False
    """Its summary of this version of its rows has been accepted."""
    summary: Summary | None = None
    """Kept only until the fleet's schema is fixed."""
    rows: int = 0
    test_rows: int = 0
    empty_cells: int = 0
    units: Units | None = None
    notes: tuple[str, ...] = ()
    """What was put right in its rows, for people."""
    ceiling: float = 0.0
    """Bounds its mean loss at w = 0, and thereby what an honest update can be."""
    silence: float = 0.0
    """Seconds for which others have been training since its last counted reply."""
    last_round: int | None = None
    """The last round in which a reply of its was counted."""
    missed_rounds: int = 0
    passes: float = 0.0
    """In its last reply."""
    total_passes: float = 0.0
    theta: float | None = None
    solved: bool = True
    work_seconds: float = 0.0
    round_trip: float | None = None
    need: float | None = None
    """Seconds from an order to its reply that it takes to solve its subproblem, as estimated."""
    stretch: float = 1.0
    """How many adaptive deadlines it is allowed, because one is too short for useful work."""
    punctual: bool = True
    """It met its previous deadline, so a round waits for it."""
    last_error: str | None = None
    train: Scores | None = None
    test: Scores | None = None
    """Of the last model that it acknowledged, and of that as fitted without the test rows."""
    baselines: dict[str, Scores] = field(default_factory=dict)
    """Its test scores under the baselines of a comparison."""

    @property
    def turnaround(self) -> float:
        """Seconds from its last answered order to the reply."""
        return self.work_seconds + (self.round_trip or 0.0)

    def to_json(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _STORED}
        values["train"], values["test"] = _plain(self.train), _plain(self.test)
        values["units"] = self.units and asdict(self.units)
        values["baselines"] = {name: _plain(scores) for name, scores in self.baselines.items()}
        return values

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        device = cls(**{name: values[name] for name in _STORED if name in values})
        device.units, device.notes = unpack_units(values.get("units")), tuple(device.notes)
        device.train, device.test = (values[k] and Scores(**values[k]) for k in ("train", "test"))
        device.baselines = {name: Scores(**each) for name, each in values["baselines"].items()}
        return device


_OF_THE_MOMENT = ("connected", "briefed", "summary", "silence")
_SCORES = ("train", "test", "baselines")
_STORED = [each.name for each in fields(Device) if each.name not in _OF_THE_MOMENT + _SCORES]


def _plain(scores: Scores | None) -> dict[str, Any] | None:
    return scores and {name: getattr(scores, name) for name in Scores.__slots__}  # type: ignore[return-value]
