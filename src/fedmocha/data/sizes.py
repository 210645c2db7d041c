"""How much memory rows take, and how many of them a device has room for."""

from collections.abc import Sequence

from fedmocha.data.stamps import Stamps
from fedmocha.data.table import Table, Text

# Preparing and training hold several copies of each cell at their peak, and some numbers a row.
_COPIES, _BYTES_A_ROW = 9, 400
_BYTES_A_WORD = 60  # Besides its letters.
FEWEST_HELD = 100
"""A device holds so many rows however little memory it may use."""


def row_bytes(table: Table) -> float:
    """Of one row, on average."""
    cells = 1.5 * table.numbers.nnz if table.sparse else table.numbers.size
    columns = [table.target, *table.text.values(), *table.grouped_by.values()]
    words = sum(_level_bytes(each.levels) for each in columns if isinstance(each, Text))
    return float(8 * len(columns) + (8 * cells + words) / max(len(table), 1))


def _level_bytes(levels: Sequence[str]) -> int:
    letters = len(levels[0]) * len(levels) if isinstance(levels, Stamps) else sum(map(len, levels))
    return letters + _BYTES_A_WORD * len(levels)


def training_bytes(bytes_a_row: float) -> float:
    """What a row of this size takes at the peak of a job with one problem."""
    return _COPIES * bytes_a_row + _BYTES_A_ROW


def rows_in(room: float, bytes_a_row: float) -> int:
    """How many rows of this size can be trained on in so many bytes."""
    return int(min(max(room / training_bytes(bytes_a_row), FEWEST_HELD), 2**62))
