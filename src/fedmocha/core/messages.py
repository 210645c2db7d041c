"""What a device and the coordinator say to each other. `device.proto` mirrors it field by field.

A stream opens with Hello, Welcome and, if asked for, Summary. Once training starts, the device is
sent the Schema and a Setup, and from then on Orders and Offers, which it answers with Replies and
Receipts. Those last four may be lost, repeated or reordered without harm.

A problem is one column of a stage: one trial, for one class. Problems are numbered trial by trial.
Matrices arrive flat, so whoever receives one reshapes it, and thereby checks its size.
"""

from dataclasses import dataclass

from fedmocha.core.arrays import Array, Singles

PROTOCOL_VERSION = 2


@dataclass(frozen=True, slots=True)
class Hello:
    """Opens a stream, and is repeated on it when the device's rows change."""

    protocol: int
    name: str
    data_version: int
    """Changes whenever the rows do, and says nothing about them."""
    held_back: bool
    """The device has too few rows to send anything derived from them."""


@dataclass(frozen=True, slots=True)
class Welcome:
    """What a device needs in order to set its test rows aside and summarise the others."""

    protocol: int
    seed: int
    test_fraction: float
    positive: str | None
    target: str
    """`classes`, `numbers`, or `auto` where the job leaves it to the data."""
    wants_summary: bool
    wants_spreads: bool
    split: str = "ordered"
    salt: int = 0
    """To seal text values with; 0 once the fleet's are settled, and no more are wanted."""


@dataclass(frozen=True, slots=True)
class Levels:
    """A text column's name and its distinct values."""

    name: str
    values: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Category:
    """A device's text column."""

    name: str
    values: tuple[str, ...] = ()
    """In clear, and so only those that the user has listed."""
    sealed: tuple[bytes, ...] = ()
    """Each can be read once a second device has sent the same value."""
    declared: bool = False
    """The user says that they are kinds, and no identifiers."""


@dataclass(frozen=True, slots=True)
class LeftOut:
    """A column that is not learned from."""

    name: str
    reason: str
    """`counter`, `clock`, `identifiers` or, on one device, `nearly empty`."""


@dataclass(frozen=True, slots=True)
class Sentinel:
    """A number that stands for an empty cell in one column."""

    name: str
    value: float


@dataclass(frozen=True, slots=True)
class Summary:
    """A device's training rows in outline, from which the fleet's Schema is agreed."""

    rows: int
    names: tuple[str, ...]
    """Of the numeric columns; empty where they have none."""
    sparse: bool
    means: Singles
    spreads: Singles
    """Standard deviations; empty unless asked for."""
    empty_cells: tuple[int, ...]
    """For each numeric column; empty where there are none."""
    text: tuple[Category, ...]
    classes: tuple[str, ...]
    """The labels seen; empty where the target can only be a quantity."""
    class_counts: tuple[int, ...]
    positive: str | None
    """The label that this device sets against the rest, if it does."""
    target_mean: float | None
    """None where the target can only be classes."""
    target_spread: float | None
    target_size: float = 0.0
    """A power of two above the targets' root mean square, test rows included."""
    classes_declared: bool = False
    """The user says that every label is a class."""
    test_rows: int = 0
    unlabelled_rows: int = 0
    left_out: tuple[LeftOut, ...] = ()
    sentinels: tuple[Sentinel, ...] = ()


@dataclass(frozen=True, slots=True)
class Units:
    """Where one device's numbers are read otherwise than the fleet's."""

    columns: tuple[int, ...]
    means: tuple[float, ...]
    """Its own for those columns, in place of the fleet's."""
    gains: tuple[float, ...]
    """Bring its deviations from them to the fleet's size."""
    target_mean: float
    target_gain: float
    sentinels: tuple[Sentinel, ...]
    """Besides the fleet's."""


@dataclass(frozen=True, slots=True)
class Schema:
    """The fleet's columns, classes and statistics, fixed when training starts."""

    names: tuple[str, ...]
    means: Singles
    spreads: Singles
    text: tuple[Levels, ...]
    classes: tuple[str, ...]
    """Empty for a regression. Of two, the last is +1."""
    class_shares: tuple[float, ...]
    positive: str | None
    target_mean: float
    target_spread: float
    left_out: tuple[LeftOut, ...] = ()
    """Columns without names keep their place, and get no weight."""
    sentinels: tuple[Sentinel, ...] = ()
    strays: tuple[str, ...] = ()
    """Labels that are no class. Their rows count as unlabelled."""
    units: Units | None = None
    """Only in the copy of a device that needs them."""


@dataclass(frozen=True, slots=True)
class Features:
    """How the Schema's columns become the design matrix."""

    scale: str
    components: int = 0
    """Random Fourier features; 0 is a linear model."""
    width: float = 0.0
    """Of the kernel, in typical distances between rows."""
    seed: int = 0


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


@dataclass(slots=True)
class Order:
    """One round's subproblems for one device, with τ = σ′ · M_tt for each."""

    id: int
    stage: int
    base: int
    """The device's state that the coordinator holds; 0 is v = 0."""
    problems: tuple[int, ...]
    w: Singles
    """Problems × weights; empty where it is all zero."""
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


@dataclass(slots=True)
class Reply:
    """The work done on one Order. The device's model is now u = w + τ · Δv."""

    order: int
    state: int
    """Names the state that this reply leads to."""
    resync: bool
    """The base was unknown: `delta_v` is the whole of v for every problem, and comes alone."""
    delta_v: Singles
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
    """The score on the fold left out, for each trial of the stage; empty if none is left out."""


@dataclass(frozen=True, slots=True)
class Offer:
    """A model for the device to score and, unless it is a baseline, to keep."""

    id: int
    stage: int
    weights: Singles
    """Classes × weights."""
    keep: bool
    adaptation: Singles
    """Where the model is the fleet's and not the device's own: the τ to refine each row with."""
    unrefitted: Singles
    """Where `weights` were fitted on the test rows too: the model to score on those."""


@dataclass(frozen=True, slots=True)
class Scores:
    """How well a model does on some rows. A measure that does not apply is None."""

    rows: int
    error: float
    """The share of rows wrong, or their RMSE."""
    balanced_error: float | None
    auc: float | None
    log_loss: float | None = None
    loss: float | None = None
    """The mean of the measure that the job optimises, by which models are compared."""
    loss_spread: float | None = None
    """Its standard deviation over the rows."""


@dataclass(frozen=True, slots=True)
class Receipt:
    """Acknowledges an Offer. A device that is held back sends no scores."""

    offer: int
    train: Scores | None
    test: Scores | None


@dataclass(frozen=True, slots=True)
class Goodbye:
    """The coordinator's last word: the agent ends instead of reconnecting."""

    reason: str
    exit_status: int


Uplink = Hello | Summary | Reply | Receipt
Downlink = Welcome | Schema | Setup | Order | Offer | Goodbye
