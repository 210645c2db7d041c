"""Which of a device's rows are for testing, and which fold each of the others is in."""

import hashlib

import numpy as np

from fedmocha.core.arrays import Array, Indices


def _generator(seed: int, name: str, purpose: str) -> np.random.Generator:
    digest = hashlib.blake2b(repr((seed, name, purpose)).encode(), digest_size=8).digest()
    return np.random.default_rng(int.from_bytes(digest))


def hold_out(
    count: int, fraction: float, least_kept: int, seed: int, name: str
) -> tuple[Indices | None, Indices | None]:
    """The training rows, None for all of them, and the test rows, None for none."""
    tested = min(round(fraction * count), count - max(least_kept, 1))
    if tested <= 0:
        return None, None
    order = _generator(seed, name, "test").permutation(count)
    return np.sort(order[tested:]), np.sort(order[:tested])


def assign_folds(targets: Array, folds: int, seed: int, name: str) -> Indices:
    """Deal the rows out in order of their targets, so that every fold gets its share of a class."""
    count = targets.shape[1]
    generator = _generator(seed, name, "folds")
    shuffled = generator.permutation(count)
    rank = targets[0] if len(targets) == 1 else targets.argmax(axis=0)
    fold = np.empty(count, np.int8)
    dealt = (np.arange(count) + generator.integers(folds)) % folds
    fold[shuffled[np.argsort(rank[shuffled], kind="stable")]] = dealt
    return fold
