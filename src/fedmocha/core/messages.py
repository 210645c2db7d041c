"""What a device and the coordinator say to each other. `device.proto` mirrors it field by field.

A stream opens with Hello, Welcome and, if asked for, Summary. Once training starts, the device is
sent the Schema and a Setup, and from then on Orders and Offers, which it answers with Replies and
Receipts. Those last four may be lost, repeated or reordered without harm.

A problem is one column of a stage: one trial, for one class. Problems are numbered trial by trial.
Matrices arrive flat, so whoever receives one reshapes it, and thereby checks its size.
"""

from dataclasses import dataclass

from fedmocha.core.arrays import Array, Singles
from fedmocha.core.metrics import Scores
from fedmocha.core.outline import Features, Schema, Summary, Welcome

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
