"""Pauses between rounds, while the devices that reply have nothing to learn without the others."""

# Single-precision vectors never get stiller than this.
_STILL = 1e-6
# The quick devices wait for a straggler once they move this much less than its last reply did.
_AHEAD = 0.05
_LONGEST_PAUSE = 5.0


def is_still(movement: float, tol: float) -> bool:
    return movement <= max(tol / 100, _STILL)


class Pacer:
    """Spares batteries and bandwidth. Any late reply or returning device ends a pause."""

    def __init__(self) -> None:
        self.pause = 0.0
        self._news = 1.0

    def note_late_reply(self, movement: float) -> None:
        self._news = movement

    def is_ahead(self, movement: float) -> bool:
        return movement <= _AHEAD * self._news

    def lengthen(self, deadline: float) -> float:
        self.pause = min(max(1.5 * self.pause, deadline / 4), _LONGEST_PAUSE)
        return self.pause

    def reset(self) -> None:
        self.pause = 0.0
