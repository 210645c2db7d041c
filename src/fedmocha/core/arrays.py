"""Names for the array types that cross module boundaries."""

import operator
from collections.abc import Iterable, Sequence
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


def apart(stacked: Any) -> Iterable[Any]:
    """Its rows. Equal ones are one array, since thousands of small arrays are slow to make."""
    alike = len(stacked) > 0 and (stacked[-1] == stacked[0]).all() and (stacked == stacked[0]).all()
    return repeat(stacked[0].copy(), len(stacked)) if alike else stacked


def joined(parts: Sequence[Any]) -> Any:
    """Flat. For thousands of small arrays, this is several times quicker than `np.concatenate`."""
    if len(parts) > 16 and all(map(operator.is_, parts, repeat(parts[0]))):
        return np.tile(parts[0].ravel(), len(parts))
    if len(parts) > 16 and parts[0].size < 256 and len({each.dtype for each in parts}) == 1:
        return np.frombuffer(b"".join([each.tobytes() for each in parts]), parts[0].dtype)
    return np.concatenate(parts, axis=None)
