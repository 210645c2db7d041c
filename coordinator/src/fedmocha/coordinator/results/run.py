"""What the views are drawn from, whether the run is live or lies in a folder."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedmocha.coordinator.history import History
from fedmocha.coordinator.member import Member
from fedmocha.coordinator.online_metrics import Period
from fedmocha.coordinator.plan.validation import Validated
from fedmocha.coordinator.report import Report
from fedmocha.coordinator.turns import Laps
from fedmocha.core.job import REGRESSION_LOSSES, Job
from fedmocha.core.words import listing
from fedmocha.models.model import Model

_MOST_NAMES = 10


@dataclass(frozen=True)
class Run:
    job: Job
    report: Report
    phase: str
    activity: str
    converged: bool
    round: int
    gap: float | None
    primal: float | None
    dual: float | None
    sigma_prime: float | None
    deadline: float | None
    bytes_up: int
    bytes_down: int
    expected: int
    devices: Mapping[str, Member]
    history: History
    trials: Sequence[Mapping[str, Any]]
    model: Callable[[], Model | None]
    live: bool
    """In a saved run, who was connected at the last moment says nothing about the training."""
    classes: Sequence[str] = ()
    rare_class: str = ""
    """Of two: the one whose rows are to be found."""
    validated: Validated | None = None
    steps_ahead: int = 0
    """Of a forecast."""
    loss_given: bool = False
    fleet_notes: Sequence[str] = ()
    cut_short: Sequence[str] = ()
    refitted: bool = True
    """The test figures are of another model than the delivered one, which has every row."""
    has_model: Callable[[Member], bool] = lambda _: True
    """Whether the device has confirmed the latest model."""
    tuning_measure: str = "score"
    is_held_up: Callable[[], bool] = lambda: False
    laps: Callable[[], Laps | None] = lambda: None
    live_curve: Sequence[Period] = ()
    agreements: int = 0
    """How often the fleet has retrained."""
    simulated: bool = False
    words: Mapping[str, str] = field(default_factory=dict)
    """Those behind the names of a text's hashes, where the rows were at hand."""
    origin: str = ""
    """Where and when a saved run was written, for people."""

    def notes(self) -> list[str]:
        """What was left out or put right, in the fleet and then on devices."""
        named: dict[str, list[str]] = defaultdict(list)
        for device in self.devices.values() if self.live else ():
            for note in device.notes:
                named[note].append(device.name)
            if device.scores.declined:
                named["an earlier model stays in use, since the newest was a step back"].append(
                    device.name
                )
        lines = [f"On {listing(names, _MOST_NAMES)}: {note}." for note, names in named.items()]
        if len(lines) > 2 * _MOST_NAMES:
            lines[_MOST_NAMES:] = [f"Devices have {len(lines) - _MOST_NAMES:,} more such notes."]
        return [*self.fleet_notes, *lines]

    @property
    def is_over(self) -> bool:
        return self.phase == "finished" or not self.live

    @property
    def seconds(self) -> float:
        return self.history.recent[-1].seconds if self.history.recent else 0.0

    @property
    def error_measure(self) -> str:
        if self.job.loss is None:
            return ""
        return "RMSE" if self.job.loss in REGRESSION_LOSSES else "share wrong"
