"""What happened in one round."""

from dataclasses import dataclass
from enum import IntEnum


class Outcome(IntEnum):
    ABSENT = 0  # Not part of the fleet in this round.
    REPLIED = 1
    PARTIAL = 2  # Its time was up before its subproblem was solved.
    LATE = 3  # It answered an earlier round's order.
    MISSING = 4


@dataclass(frozen=True, slots=True)
class RoundRecord:
    round: int
    seconds: float
    """Of training so far."""
    activity: str
    """`training` for the job's own fit; else `tuning`, `tuning local`, `fitting global`, ..."""
    primal: float | None
    dual: float | None
    gap: float | None
    deadline: float
    sigma_prime: float
    replied: int
    enrolled: int
    outcomes: bytes
    """An `Outcome` for each `Device.number`."""
