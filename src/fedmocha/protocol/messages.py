"""What a device and the coordinator say to each other. `device.proto` mirrors it field by field.

A stream opens with Hello, Welcome and, if asked for, Summary. Once training starts, the device is
sent the Schema and a Setup. From then on it answers FitRequests and EvaluateRequests, which may be
lost, repeated or reordered without harm, as may their results.

A device with new rows sends DataChanged. When the coordinator is ready for them it sends PullData,
which the device answers with a Hello, as if the stream had just opened. If the rows only follow its
old ones and fit the schema, it answers with DataAppended instead, and is sent the Setup again.

A device that does not mean to stay sends a Visit after each Welcome, until it is sent a VisitOver.

A Setup, the requests and a FitResult are envelopes, whose payloads are in `methods/*/messages.py`.
Matrices arrive flat, so whoever receives one reshapes it, and thereby checks its size.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic

from typing_extensions import TypeVar

from fedmocha.core.metrics import Scores
from fedmocha.protocol.outline import Features, Schema, Summary, Welcome

PROTOCOL_VERSION = 3


@dataclass(frozen=True, slots=True)
class Hello:
    """Opens a stream, and is repeated on it with each new version of the device's data."""

    name: str
    data_version: int
    """Changes whenever the rows do, and says nothing about them."""
    held_back: bool
    """The device has too few rows to send anything derived from them."""
    continues: bool = False
    """Most rows of the version before are still there."""
    private: bool = False
    """It has a privacy budget, and so the three fields before say nothing."""
    changed_meaning: bool = False
    """Its labels have another meaning than they once had."""


@dataclass(frozen=True, slots=True)
class ErrorSums:
    """Of some rows' errors: 1 for each mistake, or each squared error."""

    rows: int = 0
    total: float = 0.0
    squares: float = 0.0

    def __add__(self, other: "ErrorSums") -> "ErrorSums":
        return ErrorSums(
            self.rows + other.rows, self.total + other.total, self.squares + other.squares
        )

    @property
    def mean(self) -> float:
        return self.total / self.rows

    @property
    def variance(self) -> float:
        """Of the mean."""
        return max(self.squares / self.rows - self.mean**2, 0.0) / self.rows

    @property
    def sound(self) -> bool:
        return 0 < self.rows <= 2**40 and abs(self.total) + abs(self.squares) < 1e150


@dataclass(frozen=True, slots=True)
class Drift:
    """A device's verdict on its live error."""

    drifted: bool
    usual: float = 0.0
    """If it has drifted: roughly the mean of its errors before."""


@dataclass(frozen=True, slots=True)
class DataChanged:
    """What has become of a device's rows since its Hello."""

    ready: bool = False
    """It has a new data version to offer."""
    idle: bool = False
    """It has none to work on meanwhile."""
    waiting: int = 0
    """Rows that have come since."""
    trouble: str = ""
    live: ErrorSums | None = None
    """Of its model on rows that have come since it last said, before any training on them."""
    drift: Drift | None = None
    """None while it cannot tell."""
    changed_meaning: bool = False
    """As in a Hello, which may not come before its drift has ended."""


@dataclass(frozen=True, slots=True)
class PullData:
    """Asks for the device's newest rows."""

    withhold: bool = False
    """But for some that its model has not seen: a Challenge is to come."""
    may_append: bool = False
    """The schema stands, so a DataAppended will do."""


@dataclass(frozen=True, slots=True)
class DataAppended:
    """The device's last Summary holds, but for these. It does no work until its next Setup."""

    data_version: int
    rows: int
    test_rows: int


@dataclass(frozen=True, slots=True)
class SchemaMismatch:
    """The fleet cannot use this data version. The device goes back to its last good one."""

    reason: str


class Payload:
    """A method's own part of a message. It travels in the envelope's `oneof`, under its name."""

    __slots__ = ()
    kinds: ClassVar[dict[str, type["Payload"]]] = {}

    def __init_subclass__(cls) -> None:
        Payload.kinds[cls.__name__] = cls


AnyPayload = TypeVar("AnyPayload", default=Any)


@dataclass(frozen=True, slots=True)
class Setup(Generic[AnyPayload]):
    """What a device needs for one stage: trials that share their rounds and one design matrix."""

    key: int
    method: str
    features: Features
    loss: str
    loss_width: float
    weighting: str
    balanced: bool
    folds: int
    held_out: tuple[int, ...]
    """For each trial, the fold that it leaves out; -1 trains on every row."""
    parents: tuple[int, ...]
    """For each trial, the trial of the stage before to start from; -1 starts cold."""
    refit: bool
    """The test rows are in it as fold 0: trial 0 trains on every row, and trial 1 without them."""
    payload: AnyPayload
    """The method's settings, or None."""
    forward: bool = False
    """The folds are blocks of time, and a trial trains only on those before the one left out."""
    tunes_on_tests: bool = False
    """A tuning stage has the test rows too."""

    @property
    def has_tests(self) -> bool:
        return self.refit or self.tunes_on_tests

    @property
    def tuning(self) -> bool:
        return max(self.held_out) >= 0 and not self.refit


@dataclass(slots=True)
class FitRequest(Generic[AnyPayload]):
    """One round's work for one device."""

    id: int
    stage: int
    deadline: float
    """Seconds that the round stays open."""
    round_trip: float
    """Seconds that this device's requests and results have been spending in transit."""
    payload: AnyPayload

    SHARED: ClassVar = ("stage",)


@dataclass(slots=True)
class FitResult(Generic[AnyPayload]):
    request: int
    payload: AnyPayload
    seconds: float = 0.0
    """Spent on the work."""
    solved: bool = True
    """The device stopped because it was done, not because its time was up."""
    theta: float = 0.0
    """If its time was up, a bound on the share of the work that is left."""
    resync: bool = False
    """It did no work, since it lacks the state that the request builds on."""

    SHARED: ClassVar = ("resync",)


@dataclass(slots=True)
class EvaluateRequest(Generic[AnyPayload]):
    """A model for the device to score."""

    id: int
    stage: int
    payload: AnyPayload
    keep: bool = True
    """It is to become the device's model, unless that would be a step back."""
    challenge: bool = False
    """It is to be compared with the model that the device has."""
    settled: bool = True
    """More rounds would not improve it, for now."""
    fleet_rows: int = 0
    fleet_devices: int = 0
    """How many of each it was trained on."""
    terms: int = 0
    """Changes with the operator's orders: another job, or a device that is left out."""
    divided: bool = False
    """Many of those rows are of devices whose labels have, or may have, another meaning."""
    spread: float | None = None
    """Of a tuned quantity: the device's RMSE on held-out rows, from which its intervals follow."""


@dataclass(frozen=True, slots=True)
class Challenge:
    """On rows that neither the device's model nor the challenger has seen, if there are any."""

    before: float
    """The total of its own model's errors."""
    excess: ErrorSums
    """The challenger's errors less those, row by row."""
    seen: bool = False
    """There were none, so these are the device's newest rows."""
    optimism: float = 0.0
    """How much of the excess may be due to its own model having been trained on them."""

    def __add__(self, other: "Challenge") -> "Challenge":
        return Challenge(
            self.before + other.before,
            self.excess + other.excess,
            self.seen or other.seen,
            self.optimism + other.optimism,
        )

    def is_clearly_worse(self, *, classes: bool, standard_errors: float = 2.0) -> bool:
        """The challenger's share of mistakes or its RMSE is, by a tenth and beyond the noise."""
        rows, noise = self.excess.rows, standard_errors * self.excess.variance**0.5
        tenth = (0.1 if classes else 1.1**2 - 1) * self.before / rows
        return bool((self.excess.total - self.optimism) / rows > max(tenth, noise))

    @property
    def sound(self) -> bool:
        return self.excess.sound and all(0 <= x < 1e150 for x in (self.before, self.optimism))


@dataclass(frozen=True, slots=True)
class EvaluateResult:
    """A device that is held back sends no scores."""

    request: int
    train: Scores | None
    test: Scores | None
    challenge: Challenge | None = None
    declined: bool = False
    """The device keeps the model that it had."""


@dataclass(frozen=True, slots=True)
class Visit:
    """The device would like to leave, and asks to be told when it has no more to do."""

    number: int


@dataclass(frozen=True, slots=True)
class VisitOver:
    """It has done the work that is useful now, and has been sent the newest model."""

    number: int
    situation: str
    """The fleet's, for people."""


@dataclass(frozen=True, slots=True)
class Goodbye:
    """The coordinator's last word: the agent ends instead of reconnecting."""

    reason: str
    exit_status: int


Uplink = Hello | Summary | FitResult | EvaluateResult | DataChanged | DataAppended | Visit
Downlink = (
    Welcome
    | Schema
    | Setup
    | FitRequest
    | EvaluateRequest
    | Goodbye
    | PullData
    | SchemaMismatch
    | VisitOver
)
