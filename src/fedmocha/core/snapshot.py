"""State in the form that is stored: plain values, and arrays by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class Snapshot:
    """Shares no mutable part with its source, so that another thread may write it."""

    values: dict[str, Any]
    """Anything that JSON can hold."""
    arrays: dict[str, NDArray[Any]]


def nest(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Name a part's arrays so that they can stand beside other parts'."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def unnest(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    start = f"{prefix}."
    return {name.removeprefix(start): a for name, a in arrays.items() if name.startswith(start)}
