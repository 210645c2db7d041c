"""Anderson acceleration of a fixed-point iteration."""

import numpy as np

from fedmocha.core.arrays import Array, Singles

_MEMORY = 5
_DAMPING = 1e-5
_SETBACK = 2.0  # A step this many times longer than the last shows that the history misleads.


class Anderson:
    """Mixes the last few iterates so that their steps cancel as far as they can."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """The iteration has changed, or a step was not its own."""
        self._last: tuple[Singles, Singles | float] | None = None
        """The last step, and what mixing then took from the iterate."""
        self._moves = self._turns = np.empty((0, 0), np.float32)
        """A ring of the changes in the iterate, and one of those in its step."""
        self._gram = np.zeros((_MEMORY, _MEMORY))
        self._count, self._length, self._unit = 0, 0.0, 1.0

    def mix(self, step: Array, iterate: Array) -> None:
        """Improve the `iterate`, which the map's `step` has just led to."""
        if (length := float(np.linalg.norm(step))) > _SETBACK * self._length:
            self.forget()
            self._unit = length  # So that single precision has the range for the steps' products.
        short = np.divide(step.ravel(), self._unit, out=np.empty(step.size, np.float32))
        last, self._last, self._length = self._last, (short, 0.0), length
        if last is None:
            return
        if not self._count:
            self._moves, self._turns = np.empty((2, _MEMORY, step.size), np.float32)
        slot, used = self._count % _MEMORY, min(self._count + 1, _MEMORY)
        self._count += 1
        moves, turns, gram = self._moves[:used], self._turns[:used], self._gram[:used, :used]
        np.subtract(step.ravel(), last[1], out=moves[slot])
        gram[slot] = gram[:, slot] = turns @ np.subtract(short, last[0], out=turns[slot])
        if (size := np.trace(gram)) > 0:
            shares = np.linalg.solve(gram + _DAMPING * size * np.eye(used), turns @ short)
            self._last = short, (taken := shares.astype(np.float32) @ moves)
            iterate -= taken.reshape(iterate.shape)
