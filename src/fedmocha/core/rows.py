"""The design matrix that a device's solver works on."""

from dataclasses import dataclass
from typing import Any

from fedmocha.core.arrays import Array


@dataclass(frozen=True, slots=True)
class Rows:
    """Row i is `matrix[i] - offset`. The last column is the constant 1."""

    matrix: Any
    """A C-ordered float32 or float64 array, or a SciPy CSR array."""
    offset: Array | None = None
    """Centres a sparse matrix without filling it in."""
