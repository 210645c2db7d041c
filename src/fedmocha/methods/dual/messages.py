"""What the two halves of the dual methods say to each other.

A problem is one trial for one class or, under the softmax, for all. They go trial by trial.
"""

from dataclasses import dataclass, field
from typing import ClassVar

from fedmocha.core.arrays import Array, Packed, Singles, no_doubles, no_singles
from fedmocha.protocol.messages import Payload


@dataclass(frozen=True, slots=True)
class DualSettings(Payload):
    gamma: float
    theta: float
    max_passes: float | None
    batch: int
    step_size: float
    """The mini-batch methods alone read this and `batch`."""


@dataclass(slots=True)
class DualRequest(Payload):
    """One round's subproblems for one device, with τ = σ′ · M_tt for each."""

    base: int
    """The device's state that the coordinator holds; 0 is v = 0."""
    problems: tuple[int, ...]
    w: Packed
    """Problems × weights; empty where it is all zero. With `bits`, it is not w but the change in
    w − τ·v from the base state's."""
    sigma_prime: Singles
    metric: Singles
    gap_tolerance: Singles
    """A local duality gap so small that more work is wasted."""
    consensus_id: int = 0
    consensus: Singles = field(default_factory=no_singles)
    """Where devices share a model: one to score for each problem. Otherwise empty."""
    bits: int = 0
    """The update's quantisation, as `compression.py` has it; 0 for none."""
    support: int = 0
    """With sparse rows: the id of the columns that the vectors are kept to; 0 asks for them."""

    SHARED: ClassVar = ("problems", "consensus_id", "bits", "support")


@dataclass(slots=True)
class DualResult(Payload):
    """The device's model is now u = w + τ · Δv. Each figure is one a problem.

    In a resynchronisation, `delta_v` is the whole of v for every problem, and has no figures.
    """

    state: int
    """Names the state that this result leads to."""
    delta_v: Packed
    dual: Array = field(default_factory=no_doubles)
    loss: Array = field(default_factory=no_doubles)
    """At u."""
    passes: Singles = field(default_factory=no_singles)
    theta: Singles = field(default_factory=no_singles)
    """A proven upper bound."""
    consensus_loss: Array = field(default_factory=no_doubles)
    validation: Singles = field(default_factory=no_singles)
    """In tuning: the sums of `protocol/validation.py` for each trial, and then for each fold."""
    residual: Singles = field(default_factory=no_singles)
    """With `bits`: the length of what quantisation has left out of v."""
    columns: bytes = b""
    """In a resynchronisation of sparse rows: a bit for each column, set if the device has it."""

    SHARED: ClassVar = ("state", "columns")


@dataclass(frozen=True, slots=True)
class DualState(Payload):
    """Stands for the models that the device reached in one of its states, which saves bytes."""

    state: int
    tau: Array
    """Each problem's, in that state."""
