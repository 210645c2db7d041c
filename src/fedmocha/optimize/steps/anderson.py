"""Anderson acceleration of a fixed-point iteration."""

import numpy as np

from fedmocha.core.arrays import Array

_MEMORY = 5
_DAMPING = 1e-6
_SETBACK = 2.0  # A step this many times longer than the last shows that the history misleads.


class Anderson:
    """Mixes the last few iterates so that their steps cancel as far as they can."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """The iteration has changed, or a step was not its own."""
        self._last: tuple[Array, Array] | None = None
        self._moves: list[np.ndarray] = []
        self._turns: list[np.ndarray] = []

    def mix(self, before: Array, after: Array) -> Array:
        """A better next iterate than `after`, which is the map's value at `before`."""
        step = (after - before).ravel()
        if self._last is not None and step @ step > _SETBACK**2 * (self._last[1] @ self._last[1]):
            self.forget()
        last, self._last = self._last, (after.flatten(), step)
        if last is None:
            return after
        self._moves = [*self._moves[1 - _MEMORY :], (after.ravel() - last[0]).astype(np.float32)]
        self._turns = [*self._turns[1 - _MEMORY :], (step - last[1]).astype(np.float32)]
        turns = np.array(self._turns, np.float64)
        gram = turns @ turns.T
        if not (size := np.trace(gram)) > 0:
            return after
        shares = np.linalg.solve(gram + _DAMPING * size * np.eye(len(gram)), turns @ step)
        return np.asarray(after - (shares @ np.array(self._moves)).reshape(after.shape))
