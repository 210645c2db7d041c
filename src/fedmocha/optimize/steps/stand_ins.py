"""Guesses at what sleeping devices would reply, so that splitting can go on without them.

Splitting sends a device the centre c = u − τv, and is sent back s = u + τv. For a quadratic loss s
is linear in c, and the changes between the device's last replies show how, along their directions.
A guess only steers the next real query. The bounds are of real replies alone.
"""

from copy import deepcopy
from typing import Self

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.optimize.steps.base import take_rows

_DAMPING = 1e-3


class StandIns:
    def __init__(self, rows: int, weights: int, memory: int) -> None:
        self.known = np.zeros(rows, bool)
        """The rows whose last reply is one to guess from."""
        self._u, self._v = np.zeros((2, rows, weights))
        self._du, self._dv = np.zeros((2, rows, memory, weights), np.float32)
        """Each row's last changes, the oldest first."""
        self._taus = np.full(rows, np.nan)
        self._inverse_grams = np.zeros((rows, memory, memory))
        """Of the changes in c, under those τ."""

    def learn(self, rows: Indices, u: Array, v: Array, exact: Mask) -> None:
        follows = exact & self.known[rows]
        known = rows[follows]
        for changes, new, old in ((self._du, u, self._u), (self._dv, v, self._v)):
            changes[known, :-1] = changes[known, 1:]
            changes[known, -1] = new[follows] - old[known]
        self._u[rows], self._v[rows], self.known[rows], self._taus[rows] = u, v, exact, np.nan

    def replies(self, centres: Array, taus: Array) -> Array:
        """The s of each row that is `known`."""
        self._invert_grams(taus)
        taus, moved = taus[:, None], centres - self._u
        moved += taus * self._v
        column = moved.astype(np.float32)[..., None]
        along = self._du @ column - taus[..., None] * (self._dv @ column)
        shares = (self._inverse_grams @ along).astype(np.float32).swapaxes(1, 2)
        change = (shares @ self._du)[:, 0] + taus * (shares @ self._dv)[:, 0]
        # No convex loss lets s move further than c, whatever a device has said.
        most, length = np.vecdot(moved, moved), np.vecdot(change, change)
        change *= np.sqrt(np.divide(most, length, out=np.ones_like(most), where=length > most))[
            :, None
        ]
        return np.asarray(self._u + taus * self._v + change)

    def _invert_grams(self, taus: Array) -> None:
        rows = np.flatnonzero(taus != self._taus)
        changes = self._du[rows] - taus[rows, None, None] * self._dv[rows]
        grams = changes @ changes.swapaxes(1, 2)
        squares = np.diagonal(grams, axis1=1, axis2=2)
        units = np.divide(1, np.sqrt(squares), out=np.zeros_like(squares), where=squares > 0)
        scales = units[:, :, None] * units[:, None, :]
        damped = grams * scales + _DAMPING * np.eye(grams.shape[1])
        self._inverse_grams[rows], self._taus[rows] = np.linalg.inv(damped) * scales, taus[rows]

    def for_similar_losses(self) -> Self:
        """The changes still tell of their curvature, though the last replies do not hold."""
        similar = deepcopy(self)
        similar.known[:] = False
        return similar

    def regroup(self, source: Indices) -> None:
        if np.array_equal(source, np.arange(len(self.known))):
            return
        self.known, self._taus = take_rows(self.known, source, 0) > 0, np.full(len(source), np.nan)
        for name in ("_u", "_v", "_du", "_dv", "_inverse_grams"):
            values = getattr(self, name)
            setattr(self, name, take_rows(values, source, 0).astype(values.dtype))
