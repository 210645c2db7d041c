"""What a device and the coordinator say to each other. `device.proto` mirrors it field by field.

A stream opens with Hello, Welcome and, if asked for, Summary. Once training starts, the device is
sent the Schema and a Setup. From then on it answers FitRequests and EvaluateRequests, which may be
lost, repeated or reordered without harm, as may their results.

A device with new rows sends DataChanged. When the coordinator is ready for them it sends PullData,
which the device answers with a Hello, as if the stream had just opened.

A problem is one column of a stage: one trial, for one class. Problems are numbered trial by trial.
Matrices arrive flat, so whoever receives one reshapes it, and thereby checks its size.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fedmocha.core.arrays import Array, Packed, Singles
from fedmocha.core.metrics import Scores
from fedmocha.protocol.outline import Features, Schema, Summary, Welcome

PROTOCOL_VERSION = 3
_NO_SINGLES, _NO_DOUBLES = np.empty(0, np.float32), np.empty(0)


@dataclass(frozen=True, slots=True)
class Hello:
    """Opens a stream, and is repeated on it with each new edition of the device's rows."""

    protocol: int
    name: str
    data_version: int
    """Changes whenever the rows do, and says nothing about them."""
    held_back: bool
    """The device has too few rows to send anything derived from them."""
    continues: bool = False
    """Most rows of the edition before are still there."""
    private: bool = False
    """It has a privacy budget, and so the three fields before say nothing."""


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
class DataChanged:
    """What has become of a device's rows since its Hello."""

    ready: bool = False
    """It has a new edition to offer."""
    idle: bool = False
    """It has none to work on meanwhile."""
    waiting: int = 0
    """Rows that have come since."""
    trouble: str = ""
    live: ErrorSums | None = None
    """Of its model on rows that have come since it last said, before any training on them."""


@dataclass(frozen=True, slots=True)
class PullData:
    """Asks for the device's newest rows."""

    withhold: bool = False
    """But for some that its model has not seen: a Challenge is to come."""


@dataclass(frozen=True, slots=True)
class SchemaMismatch:
    """The fleet cannot use this edition. The device goes back to its last good one."""

    reason: str


@dataclass(frozen=True, slots=True)
class Setup:
    """What a device needs for one stage: trials that share their rounds and one design matrix."""

    key: int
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
    gamma: float
    theta: float
    max_passes: float | None
    method: str = "splitting"
    refit: bool = False
    """The test rows are in it as fold 0: trial 0 trains on every row, and trial 1 without them."""
    batch: int = 0
    step_size: float = 0.0
    """Both of the mini-batch methods."""


@dataclass(frozen=True, slots=True)
class BinEdges:
    """Of trees: where the design matrix may be split."""

    columns: tuple[int, ...]
    counts: bytes
    """How many thresholds each has."""
    thresholds: Singles
    """Column by column, each rising."""
    scale: float
    """Of a quantity on a typical device."""


@dataclass(frozen=True, slots=True)
class TreeBatch:
    """The trees that one round adds to each trial, in the formats of `models/forest.py`."""

    id: int
    trees: tuple[bytes, ...]
    """Empty where the device has measured them, and so has them."""
    shared: tuple[bytes, ...]
    """The fleet's values in their leaves; empty while they are being measured."""


@dataclass(frozen=True, slots=True)
class Boosting:
    """A round of trees. The forest is a grid and then batches, each named by an id."""

    bin_edges: BinEdges | None
    """For a device that holds nothing."""
    held: int
    """The batches that the device is taken to hold."""
    after: int
    """The id of the last of them or, with none, of the grid. 0 asks for a sketch."""
    settled: tuple[TreeBatch, ...]
    """All that follow."""
    reported: int
    """The batches whose outcome the coordinator has had from the device."""
    measure: TreeBatch | None
    grow: int
    """Trees for each trial."""
    shrinkage: float
    """Of the device's values towards the fleet's."""


@dataclass(frozen=True, slots=True)
class Sketch:
    """A device's part in the grid."""

    columns: tuple[int, ...]
    points: Singles
    """Columns × groups, as `preprocessing/quantiles.py` has them."""
    spread: float
    """Of a quantity."""


@dataclass(frozen=True, slots=True)
class Growth:
    """The work done on one Boosting. Each tuple has an item for each trial, or is empty."""

    rows: int
    sketch: Sketch | None = None
    reached: int = 0
    """The batches that the device has applied."""
    values: tuple[bytes, ...] = ()
    """In a final stage: its own values in those that it had not reported."""
    starts: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    """A quantity is the start, and the scale times the sum of the values."""
    sums: tuple[bytes, ...] = ()
    """Of the gradients, and then of the curvatures, in the leaves to be measured."""
    trees: tuple[bytes, ...] = ()
    need: float = 0.0
    """The mean size of its gradients."""


@dataclass(frozen=True, slots=True)
class Forest:
    """What an EvaluateRequest of trees holds in place of weights."""

    last: int
    """The id of the last batch. With no `bin_edges`, the device has its model already."""
    shrinkage: float
    bin_edges: BinEdges | None = None
    trees: tuple[bytes, ...] = ()
    """For each trial; for a device that took no part, of the first alone."""
    values: tuple[bytes, ...] = ()
    """The device's own or, if it took no part, the fleet's."""


@dataclass(frozen=True, slots=True)
class Frame:
    """The coordinates of private training. With z = ((inputs − centre) / scale, 1), a row is
    gain · (z + Σ gains[k] · (z · basis[k]) · basis[k])."""

    centre: Singles
    scale: Singles
    basis: Singles
    gains: Singles
    gain: float
    target_mean: float
    target_spread: float


@dataclass(frozen=True, slots=True)
class Query:
    """Asks a private device for one step's sums, which `core/privacy.py` lists."""

    batch: int
    """A greater number than before opens a batch of the rows that none has had."""
    step: int
    """-1 asks for nothing."""
    frame: Frame | None
    """Without one, the last holds."""
    w: Singles
    carry: bool = False
    """The last batch had too few rows to go past its first step, and they are to join this one."""


@dataclass(frozen=True, slots=True)
class Release:
    """A private device's answer. A step that is asked for again gets the same values."""

    batch: int
    step: int
    """-1 if there are no values."""
    values: Singles
    epsilon: float
    delta: float
    spent: float
    """The share of the batch's budget."""
    exhausted: bool = False
    """It will answer nothing more of this batch."""


@dataclass(slots=True)
class FitRequest:
    """One round's subproblems for one device, with τ = σ′ · M_tt for each."""

    id: int
    stage: int
    base: int
    """The device's state that the coordinator holds; 0 is v = 0."""
    problems: tuple[int, ...]
    w: Packed
    """Problems × weights; empty where it is all zero. With a `bits`, it is not w but the change
    in w − τ·v from the base state's."""
    sigma_prime: Singles
    metric: Singles
    gap_tolerance: Singles
    """A local duality gap so small that more work is wasted."""
    deadline: float
    """Seconds that the round stays open."""
    round_trip: float
    """Seconds that this device's orders and replies have been spending in transit."""
    consensus_id: int
    consensus: Singles
    """Where devices share a model: one to score for each problem. Otherwise empty."""
    boosting: Boosting | None = None
    query: Query | None = None
    bits: int = 0
    """The update's quantisation, as `methods/dual/compression.py` has it; 0 for none."""
    support: int = 0
    """Of sparse rows: the id of the columns that the vectors are kept to; 0 asks for them."""

    @classmethod
    def carrying(
        cls, id: int, stage: int, deadline: float, round_trip: float = 0.0, **load: Any
    ) -> Self:
        """Of a method that has no dual variables."""
        blank: dict[str, Any] = dict.fromkeys(
            ("w", "sigma_prime", "metric", "gap_tolerance", "consensus"), _NO_SINGLES
        )
        given: dict[str, Any] = {"base": 0, "deadline": deadline, "round_trip": round_trip}
        return cls(id=id, stage=stage, problems=(), consensus_id=0, **blank | given | load)


@dataclass(slots=True)
class FitResult:
    """The work done on one FitRequest. The device's model is now u = w + τ · Δv."""

    request: int
    state: int
    """Names the state that this reply leads to."""
    resync: bool
    """The base was unknown: `delta_v` is the whole of v for every problem, and comes alone."""
    delta_v: Packed
    dual: Array
    loss: Array
    """At u."""
    passes: Singles
    theta: Singles
    """A proven upper bound."""
    solved: bool
    """The device stopped because it was done, not because its time was up."""
    seconds: float
    consensus_loss: Array
    validation: Singles
    """The score on the fold left out, for each trial of the stage; empty if none is left out.
    Of trees: the sum of those, for each batch newly reported and each pull."""
    growth: Growth | None = None
    release: Release | None = None
    residual: Singles = field(default_factory=lambda: _NO_SINGLES)
    """With a fineness: for each problem, the length of what rounding has left out of v."""
    columns: bytes = b""
    """In a resynchronisation of sparse rows: a bit for each column, set if the device has it."""

    @classmethod
    def carrying(cls, request: int, **load: Any) -> Self:
        """With every other field blank."""
        blank: dict[str, Any] = {"state": 0, "resync": False, "solved": True, "seconds": 0.0}
        blank |= dict.fromkeys(("delta_v", "passes", "theta", "validation"), _NO_SINGLES)
        blank |= dict.fromkeys(("dual", "loss", "consensus_loss"), _NO_DOUBLES)
        return cls(request=request, **blank | load)


@dataclass(frozen=True, slots=True)
class EvaluateRequest:
    """A model for the device to score and, unless it is a baseline, to keep."""

    id: int
    stage: int
    weights: Packed
    """Classes × weights."""
    keep: bool
    adaptation: Singles
    """Where the model is the fleet's and not the device's own: the τ to refine each row with."""
    unrefitted: Packed
    """Where `weights` were fitted on the test rows too: the model to score on those."""
    forest: Forest | None = None
    challenge: bool = False
    """It is to be compared with the model that the device has."""
    state: int = 0
    """If not 0, the models are left out, being those that the device reached in this state."""
    tau: Array = field(default_factory=lambda: _NO_DOUBLES)
    """With a `state`: each problem's there."""


@dataclass(frozen=True, slots=True)
class Challenge:
    """On rows that neither the device's model nor the one on offer has seen."""

    before: float
    """The total of its own model's errors."""
    excess: ErrorSums
    """Of the other's errors over those, row by row."""


@dataclass(frozen=True, slots=True)
class EvaluateResult:
    """Acknowledges an EvaluateRequest. A device that is held back sends no scores."""

    offer: int
    train: Scores | None
    test: Scores | None
    challenge: Challenge | None = None


@dataclass(frozen=True, slots=True)
class Goodbye:
    """The coordinator's last word: the agent ends instead of reconnecting."""

    reason: str
    exit_status: int


Uplink = Hello | Summary | FitResult | EvaluateResult | DataChanged
Downlink = (
    Welcome | Schema | Setup | FitRequest | EvaluateRequest | Goodbye | PullData | SchemaMismatch
)
