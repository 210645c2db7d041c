"""What the two halves of private training say to each other."""

from dataclasses import dataclass, field

from fedmocha.core.arrays import Singles, no_singles
from fedmocha.protocol.messages import Payload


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
class Query(Payload):
    """Asks a private device for one step's sums, which `budget.py` lists."""

    batch: int
    """A greater number than before opens a batch of the rows that none has had."""
    step: int
    """-1 asks for nothing."""
    frame: Frame | None
    """Without one, the last holds."""
    w: Singles
    carry: bool = False
    """The last batch had too few rows to go past its first step, and they are to join this one."""
    to_score: Singles = field(default_factory=no_singles)
    """With the last gradient: the device's released model, whose score is to follow it."""


@dataclass(frozen=True, slots=True)
class Release(Payload):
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
