"""One device's rows, as read and before the fleet's transform."""

from dataclasses import dataclass, field
from typing import Any

from fedmocha.core.arrays import Indices


@dataclass(frozen=True, slots=True)
class Text:
    """A column of words, as positions in its list of distinct values."""

    levels: tuple[str, ...]
    codes: Indices
    """One a row; -1 is an empty cell."""


@dataclass(frozen=True, slots=True)
class Table:
    numbers: Any
    """Rows × numeric columns: a float array with NaN in empty cells, or a SciPy CSR array."""
    names: tuple[str, ...] | None
    """Of the numeric columns. None where the source has none: they are then x0, x1 and so on."""
    target: Any
    """A float array, `Text`, or None for rows that are only to be scored."""
    text: dict[str, Text] = field(default_factory=dict)
    source: str = ""
    """What to call these rows in an error, such as the file's path."""

    def __len__(self) -> int:
        return int(self.numbers.shape[0])
