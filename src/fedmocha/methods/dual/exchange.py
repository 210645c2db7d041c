"""The coordinator's end of `compression.py`: what each request holds, and what it stands for."""

from collections.abc import Callable
from dataclasses import replace
from itertools import compress

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask, Singles
from fedmocha.methods.dual.compression import Support, quantised
from fedmocha.optimize import Queries
from fedmocha.optimize.steps import take_rows
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.chain import Chain
from fedmocha.protocol.messages import FitRequest, FitResult

_REQUESTS_KEPT = 8  # As the scheduler remembers them: the oldest, and the latest.


class Exchange:
    """A request holds the change in the centre, w − τ·v, from the one that its base state has.
    What quantisation leaves out is part of the next change, so nothing is lost for good."""

    def __init__(self, transform: Transform, classes: int, shape: tuple[int, int, int]) -> None:
        self._transform, self._classes, self.narrows = transform, classes, transform.narrows
        self.centres = (
            np.zeros(shape, np.float64) if not self.narrows else np.zeros((*shape[:2], 0))
        )
        """Rows × problems × weights, where every device has them all."""
        self.taus = np.zeros(shape[:2])
        """Those of the requests that were last answered."""
        self.supports: list[Support | None] = [None] * shape[0]
        self._own: dict[int, Array] = {}
        """The centres of devices that have a support, in its coordinates."""
        self._meant: dict[int, dict[int, tuple[Singles, Array]]] = {}
        """The whole w of their unanswered requests, and what quantisation has added to it."""
        self._shape = shape[1:]

    def size(self, row: int, request: FitRequest, result: FitResult) -> int | None:
        """Of one problem's vector in this result; None if its columns are not known."""
        if not self.narrows:
            return self._shape[1]
        support = self._support(row, result)
        known = result.resync or request.id in self._meant.get(row, ())
        return support.size * self._classes if support and known else None

    def _support(self, row: int, result: FitResult) -> Support | None:
        if not result.resync:
            return self.supports[row]
        fits = len(result.payload.columns) == (len(self._transform.used) + 7) // 8
        return Support(self._transform, result.payload.columns) if fits else None

    def send(self, asked: Queries, v: Array, ids: range, bits: int) -> Singles | list[Singles]:
        """Each request's w: one array, unless the devices have supports. It overwrites `v`."""
        v *= asked.tau[:, :, None]
        centres, problems = np.subtract(asked.w, v, out=v), np.array(asked.problems)
        if not self.narrows:
            centres -= self.centres[np.ix_(asked.rows, problems)]
            return quantised(centres, bits)
        sent = []
        for row, id, centre, w in zip(asked.rows.tolist(), ids, centres, asked.w, strict=True):
            if (support := self.supports[row]) is None:
                sent.append(np.empty(0, np.float32))
                continue
            change = support.reduce(centre) - self._own[row][problems]
            sent.append(quantised(change, bits))
            meant = self._meant.setdefault(row, {})
            if len(meant) == _REQUESTS_KEPT:
                del meant[list(meant)[1]]
            meant[id] = w.copy(), sent[-1] - change
        return sent

    def narrowed(self, row: int, vectors: Singles) -> Singles:
        support = self.supports[row]
        if not self.narrows:
            return vectors.copy()
        return (support.reduce(vectors) if support else np.empty(0)).astype(np.float32)

    def receive(
        self,
        asked: Queries,
        v: Callable[[], Array],
        requests: Chain[FitRequest],
        results: Chain[FitResult],
    ) -> tuple[Queries, Array]:
        """The queries as the devices had them, and their updates, both over all of the weights."""
        if not self.narrows:
            w = self.centres[np.ix_(asked.rows, np.array(asked.problems))]
            w += asked.w
            w += asked.tau[:, :, None] * v()
            return replace(asked, w=w), results.column("payload.delta_v").reshape(w.shape)
        w, updates = np.empty((2, *asked.w.shape))
        for i, (row, request) in enumerate(zip(asked.rows.tolist(), requests, strict=True)):
            support, (meant, error) = self.supports[row], self._meant[row][request.id]
            assert support is not None
            support.lift(error, w[i])
            w[i] += meant
            support.lift(results[i].payload.delta_v, updates[i])
        return replace(asked, w=w), updates

    def commit(self, sent: Queries, requests: Chain[FitRequest], taken: Mask) -> None:
        """The results of some of these requests have been taken, so their changes now hold."""
        rows, problems = sent.rows[taken], np.array(sent.problems)
        if not self.narrows:
            self.centres[np.ix_(rows, problems)] += sent.w[taken]
            self.taus[np.ix_(rows, problems)] = sent.tau[taken]
            return
        for row, request in zip(rows.tolist(), compress(requests, taken), strict=True):
            self._own[row][problems] += request.payload.w
            del self._meant[row]

    def whole(self, row: int, result: FitResult) -> Array:
        """The v of a device that resynchronises."""
        v = result.payload.delta_v.astype(np.float64).reshape(self._shape[0], -1)
        support = self._support(row, result) if self.narrows else None
        size = len(self._transform.used) * self._classes
        return support.lift(v, np.empty((len(v), size))) if support else v

    def reset(self, row: int, result: FitResult | None = None) -> None:
        """The device's centre is zero again."""
        self.centres[row] = 0
        self._adopt(row, self._support(row, result) if result and self.narrows else None)

    def _adopt(self, row: int, support: Support | None) -> None:
        self.supports[row] = support
        self._meant.pop(row, None)
        if support:
            self._own[row] = np.zeros((self._shape[0], support.size * self._classes))

    def inherit(self, before: "Exchange") -> None:
        """A device whose support has changed since says so."""
        for row, support in enumerate(before.supports):
            self._adopt(row, support)

    def regroup(self, source: Indices) -> None:
        kept = {new: old for new, old in enumerate(source.tolist()) if old >= 0}
        self.centres, self.taus = (take_rows(each, source, 0) for each in (self.centres, self.taus))
        self.supports = [self.supports[old] if old >= 0 else None for old in source.tolist()]
        self._own = {new: self._own[old] for new, old in kept.items() if old in self._own}
        self._meant = {new: self._meant[old] for new, old in kept.items() if old in self._meant}
