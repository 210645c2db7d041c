"""The discrete Gaussian, sampled exactly: whole numbers and fair bits, and no floating point.

A floating-point Gaussian has gaps in its values, which tell what it was added to. The method is
Karney's (2016), with each step taken for a whole array of samples at once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedmocha.core.arrays import Indices, Mask

Entropy = Callable[[int], bytes]
"""So many random bytes."""
_BLOCK = 2**16


class Noise:
    def __init__(self, entropy: Entropy) -> None:
        self._entropy = entropy

    def gaussian(self, sigma: int, count: int) -> Indices:
        """Whole numbers z, with chances in proportion to exp(−z² / 2σ²)."""
        found: list[Indices] = []
        while (wanted := count - sum(map(len, found))) > 0:
            found.append(self._try(sigma, min(2 * wanted + wanted // 8 + 16, _BLOCK))[:wanted])
        return np.concatenate(found) if found else np.empty(0, np.int64)

    def _try(self, sigma: int, count: int) -> Indices:
        """With |z| = kσ + r, the chance is exp(−k/2) · exp(−k(k−1)/2) · exp(−kr/σ) · exp(−r²/2σ²).
        The first is how k is drawn, and the others are tests, which about half pass."""
        k, going = np.zeros(count, np.int64), np.arange(count)
        while len(going := going[self._exp(len(going), None, 2)]):
            k[going] += 1
        k = k[self._every(k * (k - 1), lambda which: self._exp(len(which), None, 2))]
        r = self._below(sigma, len(k)).astype(np.int64)

        def fraction(which: Indices) -> Mask:
            return np.asarray(self._below(sigma, len(which)) < r[which])

        def linear(among: Indices) -> Mask:
            return self._exp(len(among), lambda which: fraction(among[which]), 1)

        kept = self._every(k, linear)
        kept &= self._exp(len(k), lambda which: fraction(which) & fraction(which), 2)
        size, negative = k * sigma + r, self._below(2, len(k)) == 1
        return np.asarray(np.where(negative, -size, size)[kept & ~(negative & (size == 0))])

    def _exp(self, count: int, coin: Callable[[Indices], Mask] | None, divisor: int) -> Mask:
        """True with the chance exp(−p / divisor), where p is the coin's, or 1 without one: a run of
        events with the chances x, x/2, x/3 and so on has an even length with the chance exp(−x)."""
        even, going, turn = np.ones(count, bool), np.arange(count), 0
        while len(going):
            turn += 1
            going = going[self._below(divisor * turn, len(going)) == 0]
            going = going[coin(going)] if coin else going
            even[going] = turn % 2 == 0
        return even

    def _every(self, times: Indices, test: Callable[[Indices], Mask]) -> Mask:
        """Whether each passes the test so many times."""
        passed, going, turn = np.ones(len(times), bool), np.flatnonzero(times), 0
        while len(going):
            turn += 1
            passed[going] = outcome = test(going)
            going = going[outcome & (times[going] > turn)]
        return passed

    def _below(self, limit: int, count: int) -> Any:
        """Uniform: random words are cut to the limit's bits, and those too large are dropped."""
        if limit == 1 or not count:
            return np.zeros(count, np.uint8)
        kind, mask = np.min_scalar_type(limit), (1 << (limit - 1).bit_length()) - 1
        drawn = int(count * (mask + 1) / limit * 1.05) + 16
        words = np.frombuffer(self._entropy(drawn * kind.itemsize), kind) & kind.type(mask)
        words = words[words < limit][:count]
        words = words.astype(np.int64) if kind.itemsize == 8 else words
        return np.concatenate([words, self._below(limit, count - len(words))])
