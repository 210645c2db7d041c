"""Where the gap is heading."""

import math
from dataclasses import dataclass

from fedmocha.coordinator.history import History, RoundRecord

_NEW_START = 2.0  # A gap that grows so much belongs to a new objective, as after a join.
_STALL_ROUNDS = 25
_STALL_GAIN = 0.03


@dataclass(frozen=True)
class Trend:
    seconds_left: float | None = None
    stalled_rounds: int = 0


def trend(history: History, tolerance: float) -> Trend:
    """Extrapolate the second half of the current descent, since the first falls much faster."""
    descent = _descent(history)
    if len(descent) < 3:
        return Trend()
    (first, _), (last, gap) = descent[0], descent[-1]
    middle, gap_then = next(
        (record, value)
        for record, value in reversed(descent)
        if 2 * record.round <= first.round + last.round
    )
    gain, rounds = math.log(gap_then / gap), last.round - middle.round
    if rounds >= _STALL_ROUNDS and gain < _STALL_GAIN:
        return Trend(stalled_rounds=rounds)
    # So little gain is noise. Below the tolerance, training is waiting for some device.
    if gain < _STALL_GAIN or gap <= tolerance:
        return Trend()
    return Trend(math.log(gap / tolerance) / gain * (last.seconds - middle.seconds))


def _descent(history: History) -> list[tuple[RoundRecord, float]]:
    backwards: list[tuple[RoundRecord, float]] = []
    for record in reversed(history.curve()):
        if record.activity != "training" or record.gap is None or not 0 < record.gap < math.inf:
            break
        if backwards and backwards[-1][1] > _NEW_START * record.gap:
            break
        backwards.append((record, record.gap))
    return backwards[::-1]
