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
        self._moves = self._turns = np.empty((0, 0))
        """A ring of the changes in the iterate, and one of those in its step."""
        self._gram, self._pulls = np.zeros((_MEMORY, _MEMORY)), np.zeros(_MEMORY)
        """The turns' products with each other, and with the last step."""
        self._count, self._length = 0, 0.0

    def mix(self, step: Array, after: Array) -> Array:
        """A better next iterate than `after`, which the map's `step` led to. It keeps both."""
        step, flat = step.ravel(), after.ravel()
        if (length := float(step @ step)) > _SETBACK**2 * self._length:
            self.forget()
        last, self._last, self._length = self._last, (flat, step), length
        if last is None:
            return after.copy()
        if not self._count:
            self._moves = np.empty((_MEMORY, len(step)), np.float32)
            self._turns = np.empty((_MEMORY, len(step)))
        slot, used = self._count % _MEMORY, min(self._count + 1, _MEMORY)
        self._count += 1
        np.subtract(flat, last[0], out=self._moves[slot])
        turn = np.subtract(step, last[1], out=self._turns[slot])
        gram, pulls = self._gram[:used, :used], self._pulls[:used]
        gram[slot] = gram[:, slot] = self._turns[:used] @ turn
        pulls += gram[slot]
        pulls[slot] = turn @ step
        if not (size := np.trace(gram)) > 0:
            return after.copy()
        shares = np.linalg.solve(gram + _DAMPING * size * np.eye(used), pulls)
        return np.asarray(flat - shares.astype(np.float32) @ self._moves[:used]).reshape(
            after.shape
        )
