"""Matching one device's columns to another's, by name."""

from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np

from fedmocha.core.arrays import Indices
from fedmocha.core.words import key, listing


@lru_cache(maxsize=16)
def positions(wanted: tuple[str, ...], present: tuple[str, ...]) -> Indices:
    """Where each wanted name is among the present ones; -1 where it is not."""
    where = {key(name): i for i, name in enumerate(present)}
    return np.array([where.get(key(name), -1) for name in wanted], np.intp)


def without(names: Sequence[str], others: Collection[str]) -> list[str]:
    keys = set(map(key, others))
    return [name for name in names if key(name) not in keys]


def among(names: Sequence[str], others: Collection[str]) -> list[str]:
    keys = set(map(key, others))
    return [name for name in names if key(name) in keys]


def mismatch(
    missing: Sequence[str], extra: Sequence[str], words: Sequence[str], numbers: Sequence[str]
) -> str:
    """Describe how columns differ from the fleet's; empty where they do not."""
    faults = (
        (missing, "it lacks {}"),
        (extra, "it has {}, which the fleet does not (see `ignore=`, or `header` in `columns=`)"),
        (words, "it has text in {}, where the fleet has numbers (see `kind` in `columns=`)"),
        (numbers, "it has numbers in {}, where the fleet has text (see `kind` in `columns=`)"),
    )
    found = "; ".join(phrase.format(listing(names)) for names, phrase in faults if names)
    return found and f"its columns differ from the fleet's: {found}"
