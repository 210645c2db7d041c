"""Names for the array types that cross module boundaries."""

import operator
from collections.abc import Sequence
from itertools import repeat
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Singles = NDArray[np.float32]
Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Packed = Annotated[Singles, "packed"]
"""It travels in fewer bytes if it is rounded, or mostly zero."""


def no_singles() -> Singles:
    return np.empty(0, np.float32)


def no_doubles() -> Array:
    return np.empty(0)


def rows_of(starts: Indices, which: Indices) -> Indices:
    """The rows of some devices, where device d has those from `starts[d]` to `starts[d + 1]`."""
    sizes = starts[which + 1] - starts[which]
    return np.arange(sizes.sum()) + np.repeat(starts[which] - starts_of(sizes)[:-1], sizes)


def starts_of(sizes: Sequence[int] | Indices) -> Indices:
    """Where each of so many rows begins when they lie end to end, and then where the last end."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


def joined(parts: Sequence[Any]) -> Any:
    """Flat. For thousands of small arrays, this is several times quicker than `np.concatenate`."""
    if len(parts) > 16 and all(map(operator.is_, parts, repeat(parts[0]))):
        return np.tile(parts[0].ravel(), len(parts))
    if len(parts) > 16 and parts[0].size < 256 and len({each.dtype for each in parts}) == 1:
        return np.frombuffer(b"".join([each.tobytes() for each in parts]), parts[0].dtype)
    return np.concatenate(parts, axis=None)
