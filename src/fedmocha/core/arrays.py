"""Names for the array types that cross module boundaries."""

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
