"""What a kind of column gives to the fleet's transform."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fedmocha.core.arrays import Floats, Indices
from fedmocha.data.table import Table


class Part(ABC):
    """Some of the inputs, side by side."""

    size: int
    variance: float
    """The sum of its inputs' variances, roughly."""
    length: float
    """The mean of the sum of their squares."""
    sparse = False

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def export(self) -> list[dict[str, Any]]:
        """Its entries in an export's `inputs`."""

    @abstractmethod
    def write(self, table: Table, rows: Indices | slice, out: Floats) -> None:
        """A column that the table lacks is empty."""

    def matrix(self, table: Table, rows: Indices) -> Any:
        """The same as a CSR array, but never centred."""
        from scipy.sparse import csr_array

        out = np.empty((len(rows), self.size))
        self.write(table, rows, out)
        return csr_array(out)
