"""Ω, the relationships between tasks, in a form whose size is linear in their number."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fedmocha.core.arrays import Array, Indices

DENSE_ROWS = 1_000
"""Up to this many tasks, an m × m matrix is cheap to make and to store."""

_PARTS = ("diagonal", "factor", "pairs", "entries", "groups")
_EMBEDDING_SIZE = 16
_DIFFUSION_STEPS = 10


@dataclass(frozen=True, eq=False)
class Relationships:
    """Ω = diag(diagonal) + factor · factorᵀ + sparse entries − each group's averaging matrix."""

    names: tuple[str, ...]
    precision: bool
    """Ω penalises, so like tasks have negative entries. Otherwise it is a covariance."""
    diagonal: Array
    factor: Array = field(default_factory=lambda: np.empty((0, 0)))
    """Tasks × rank, or empty."""
    pairs: Indices = field(default_factory=lambda: np.empty((2, 0), np.int64))
    """Row and column of each sparse entry. They lie off the diagonal, on both sides of it."""
    entries: Array = field(default_factory=lambda: np.empty(0))
    groups: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    """Each task's group, or empty."""

    def dense(self) -> Array:
        return self.block(np.arange(len(self.names)))

    def block(self, rows: ArrayLike, columns: ArrayLike | None = None) -> Array:
        """Ω at these rows and columns, which are the same unless both are given."""
        down = np.asarray(rows, np.int64)
        across = down if columns is None else np.asarray(columns, np.int64)
        block: Array = (down[:, None] == across) * self.diagonal[down, None]
        if self.factor.size:
            block += self.factor[down] @ self.factor[across].T
        if self.entries.size:
            block += self.sparse_part()[down][:, across].toarray()
        if self.groups.size:
            block -= (self.groups[down, None] == self.groups[across]) / self._sizes()[down, None]
        return block

    def similarity(self, rows: ArrayLike, columns: ArrayLike) -> Array:
        """Between -1 and 1: the correlation, the partial correlation, or 1 within a group."""
        down, across = np.asarray(rows, np.int64), np.asarray(columns, np.int64)
        if self.groups.size:
            return np.asarray(self.groups[down, None] == self.groups[across], np.float64)
        scales = self._scales()
        scaled = self.block(down, across) * scales[down, None] * scales[across]
        scaled = np.clip(0.0 - scaled if self.precision else scaled, -1, 1)
        return np.where(down[:, None] == across, 1.0, scaled)

    def embedding(self) -> Array:
        """A point for each task, at most 1 long, with like tasks close together."""
        if self.factor.size:
            return self.factor * self._scales()[:, None]
        points = np.random.default_rng(0).normal(size=(len(self.names), _EMBEDDING_SIZE))
        if self.groups.size:
            points = points[self.groups]
        if self.entries.size:
            # Random points that diffuse along the edges gather where the edges are strong.
            scales, edges = self._scales()[:, None], self.sparse_part()
            for _ in range(_DIFFUSION_STEPS):
                points = points - scales * (edges @ (scales * points))
        return np.asarray(points / np.linalg.norm(points, axis=1, keepdims=True))

    def without(self, names: Set[str]) -> "Relationships | None":
        kept = np.array([name not in names for name in self.names])
        if not kept.any():
            return None
        edges = kept[self.pairs].all(axis=0)
        return replace(
            self,
            names=tuple(name for name in self.names if name not in names),
            diagonal=self.diagonal[kept],
            factor=self.factor[kept] if self.factor.size else self.factor,
            pairs=(kept.cumsum() - 1)[self.pairs[:, edges]],
            entries=self.entries[edges],
            groups=self.groups[kept] if self.groups.size else self.groups,
        )

    def to_arrays(self) -> dict[str, Any]:
        """The parts, as `omega_*`, and for a small fleet also the matrix itself, as `omega`."""
        arrays = {f"omega_{part}": getattr(self, part) for part in _PARTS}
        arrays |= {"omega_names": np.array(self.names), "omega_precision": np.array(self.precision)}
        if len(self.names) <= DENSE_ROWS:
            arrays["omega"] = self.dense()
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        names = tuple(map(str, arrays["omega_names"]))
        parts = {part: np.asarray(arrays[f"omega_{part}"]) for part in _PARTS}
        return cls(names, bool(arrays["omega_precision"]), **parts)

    def sparse_part(self) -> Any:
        """The sparse entries, as a SciPy array."""
        from scipy.sparse import csr_array

        return csr_array((self.entries, tuple(self.pairs)), shape=(len(self.names),) * 2)

    def _sizes(self) -> Indices:
        return np.bincount(self.groups)[self.groups]

    def _scales(self) -> Array:
        """What brings Ω's diagonal to 1, and 0 for a task that has no entries."""
        own = self.diagonal + ((self.factor**2).sum(axis=1) if self.factor.size else 0)
        return np.where(own > 0, own, np.inf) ** -0.5


def average(each: Sequence[Relationships]) -> Relationships:
    """The mean Ω of several classes' problems, which share their tasks and their regularizer."""
    first, count = each[0], len(each)
    if count == 1:
        return first
    factor = np.hstack([one.factor for one in each if one.factor.size] or [first.factor])
    if factor.shape[1] > len(factor):
        factor = np.transpose(np.linalg.qr(factor.T, mode="r"))
    pairs, places = np.unique(np.hstack([one.pairs for one in each]), axis=1, return_inverse=True)
    entries = np.bincount(places.ravel(), np.concatenate([one.entries for one in each]))
    return replace(
        first,
        diagonal=np.mean([one.diagonal for one in each], axis=0),
        factor=factor / np.sqrt(count),
        pairs=pairs,
        entries=entries / count,
    )
