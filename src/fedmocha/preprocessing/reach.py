"""How far from its mean a column's cells are to be expected.

The reach is 10 standard deviations for a bell-shaped column, and grows with the weight of the tail
on each side. It decides both which training cells are wild and which range a model stores.
"""

from functools import lru_cache

import numpy as np

from fedmocha.core.arrays import Array, Indices

LEAST_REACH = 10.0
_LIGHT_TAIL = 5.0  # A normal column has a kurtosis of 3, and a small sample of it often more.
_REACH_PER_KURTOSIS = 8.0
PAST_THE_OUTERMOST = 3.0
SAMPLE_ROWS = 4_096


def reach(spread: Array, fourth_powers: Array, outermost: Array) -> Array:
    """The distance from the mean on one side. `fourth_powers` is the mean fourth power of the
    deviations, with those on the other side as 0, and `outermost` is the largest on this side."""
    kurtosis = fourth_powers / (np.square(spread * spread) / 2 + 1e-300)
    deviations = LEAST_REACH + _REACH_PER_KURTOSIS * np.maximum(kurtosis - _LIGHT_TAIL, 0)
    return np.asarray(np.maximum(deviations * spread, PAST_THE_OUTERMOST * outermost))


@lru_cache(maxsize=64)
def sample_of(rows: int, most: int = SAMPLE_ROWS) -> Indices:
    """Rows from all over a table, in order. They are not evenly spaced, as faults may be."""
    if rows <= most:
        return np.arange(rows)
    places = np.arange(most) + np.random.default_rng(0).random(most)
    return (places * (rows / most)).astype(np.intp)
