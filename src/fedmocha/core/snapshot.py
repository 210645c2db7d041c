"""State in the form that is stored: plain values, and arrays by name."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class Snapshot:
    """Shares no mutable part with its source, so that another thread may write it."""

    values: dict[str, Any]
    """Anything that JSON can hold."""
    arrays: dict[str, NDArray[Any]]
