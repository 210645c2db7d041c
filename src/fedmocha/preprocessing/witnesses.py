"""Whether the rest of their rows bears out some far cells.

A glitch strikes ordinary rows. A rare class with a large signal does not, and nor does a storm that
moves the target too: those rows are unusual in another column as well.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices
from fedmocha.preprocessing.reach import SAMPLE_ROWS, sample_of

_UNUSUAL = 4.0  # Standard deviations, for one row.
_RAREST = 0.97  # An unusual row is more so than this share of the others.
_BEYOND_CHANCE = 5.0  # Standard errors, for the rows together.
_MOST_CELLS = 2**20
_MOST_SPARSE_COLUMNS = 256


def bear_out(numbers: Any, labels: Sequence[Indices], rows: Indices, cells: Floats) -> bool:
    """Whether the `rows`, which have the far `cells`, stand out in the other columns: `numbers`,
    which is rows × columns, and `labels`, each of which has a code a row."""
    count, width = numbers.shape
    most = min(max(_MOST_CELLS // max(width, 1), 200), SAMPLE_ROWS)
    others = np.setdiff1d(sample_of(count, most), rows)
    # A burst of glitches falls within one bout of a class, so it counts as one event.
    events = min(1 + int(np.count_nonzero(np.diff(rows) > 1)), most)
    few = sample_of(len(rows), most)
    compared, far = np.concatenate([rows[few], others]), len(few)
    block = _dense(numbers[compared])
    # A logger that fails may write one code in every column.
    block[:far][block[:far] == cells[few, None]] = np.nan
    surprise = np.zeros(len(compared))
    for each in labels:
        codes = each[compared] + 1
        # No row counts itself, or every date and identifier would be unusual in a far row.
        alike = np.bincount(codes[far:], minlength=codes.max() + 1)[codes]
        alike[far:] -= 1
        surprise = np.maximum(surprise, np.sqrt(len(others) / np.maximum(alike, 1e-9)))
        block = np.column_stack([block, codes == np.bincount(codes[:far]).argmax()])
    scores = _standardised(block, far)
    of_numbers = scores[:, : block.shape[1] - len(labels)]
    surprise = np.maximum(surprise, abs(of_numbers).max(axis=1, initial=0))
    # An ordinary row that alone fills a column gets to this, so no far row may count for more.
    surprise = np.minimum(surprise, max(0.9 * len(others) ** 0.5, _UNUSUAL + 1))
    unusual = surprise[:far] > max(_UNUSUAL, np.quantile(surprise[far:], _RAREST))
    if unusual.sum() >= min(far / 2, 3 + far / 10):
        return True
    scores = scores.clip(-_UNUSUAL, _UNUSUAL)
    shifts = abs(scores[:far].mean(axis=0) - scores[far:].mean(axis=0))
    return bool(shifts.max(initial=0) * events**0.5 > _BEYOND_CHANCE)


def _dense(block: Any) -> Array:
    """Of sparse rows, only the fullest columns."""
    if not isinstance(block, np.ndarray):
        columns, counts = np.unique(block.indices, return_counts=True)
        block = block[:, columns[np.argsort(-counts)[:_MOST_SPARSE_COLUMNS]]].toarray()
    return np.array(block, np.float64)


def _standardised(block: Array, far: int) -> Array:
    """By the mean and spread of all but the first `far` rows. An empty cell is 0."""
    filled = np.maximum((~np.isnan(block[far:])).sum(axis=0), 1)
    means = np.nansum(block[far:], axis=0) / filled
    deviations = np.nan_to_num(block - means)
    spreads = np.sqrt((deviations[far:] ** 2).sum(axis=0) / filled)
    return np.asarray(deviations / np.maximum(spreads, 1e-7 * abs(means) + 1e-30))
