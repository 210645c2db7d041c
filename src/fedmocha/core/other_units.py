"""Telling a column that has come in other units from one whose rows are merely unusual.

Later rows are often unlike the whole of those in training: they are one season's, one activity's
or one site's. But such a part of them has its own level and its own spread, whereas a change of
units moves the two together. So a column is taken to be in other units only if it is far from the
training rows as it stands, and has both their level and their spread once it is converted.
"""

from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Floats, Mask
from fedmocha.core.guards import Limits

FEWEST_CELLS = 10
# Spread evenly over the rows, by the golden ratio, so as to keep step with no cycle in them.
_SAMPLE_PLACES = np.arange(512) * (5**0.5 - 1) / 2 % 1
_FEW_WILD = 0.1  # A share of the cells. So few are glitches, and say nothing of the units.
_FAR = 3.5  # Spreads of the training rows.
_VERY_FAR = 6.0  # The liveliest activity's rows may be nearly so. A g is 9.81 m/s².
_LEAST_FACTOR = 2.0  # Below the 2.2 between pounds and kilograms.
_MUCH_SMALLER = 8.0
_QUIETEST = 300.0  # A sensor at rest may be so many times smaller than it is in all rows.
_HOTTEST_SEASON = 50.0  # °C.
_SAME_SPREAD = 1.35  # A factor, halfway to the 1.8 between the degrees of two scales.


class Usual(NamedTuple):
    """Each column's level and spread in training. A spread of 0 says that they are not known."""

    means: Array
    spreads: Array
    limits: Limits


class Odd(NamedTuple):
    """A column in other units, and the level and spread that it has."""

    column: int
    mean: float
    spread: float


def in_other_units(cells: Floats, usual: Usual) -> list[Odd]:
    """Of rows × the columns of `usual`, with NaN in empty cells."""
    if len(cells) < FEWEST_CELLS:
        return []
    if len(cells) > len(_SAMPLE_PLACES):
        cells = cells[(_SAMPLE_PLACES * len(cells)).astype(np.intp)]
    if _plainly_usual(cells, usual):
        return []
    outside, known = usual.limits.outside(cells), ~np.isnan(cells)
    wild, filled = outside.sum(axis=0), known.sum(axis=0)
    known &= ~(outside & (wild <= _FEW_WILD * filled))
    counts = np.maximum(known.sum(axis=0), 1)
    means = np.where(known, cells, 0).sum(axis=0, dtype=np.float64) / counts
    spreads = np.sqrt(np.square(np.where(known, cells - means, 0)).sum(axis=0) / counts)
    found = _converted(means, spreads, usual)
    for column in np.flatnonzero(2 * wild > filled):
        # A sensor that is stuck at a code or two for an error has empty cells, and no other units.
        found[column] = len(np.unique(cells[outside[:, column], column])) > 2
    found &= filled >= FEWEST_CELLS
    return [Odd(i, means[i], spreads[i]) for i in np.flatnonzero(found).tolist()]


def _plainly_usual(cells: Floats, usual: Usual) -> bool:
    """A quick way out for most rows: no column is far from the usual, or much smaller."""
    deviations, count = cells - usual.means, len(cells)
    near = np.einsum("ij,ij->j", deviations, deviations) <= count * (_FAR * usual.spreads) ** 2
    sizes = np.einsum("ij,ij->j", cells, cells) * (_MUCH_SMALLER**2 / count)
    return bool((near & (sizes >= usual.means**2 + usual.spreads**2)).all())


def _converted(means: Array, spreads: Array, usual: Usual) -> Mask:
    """The columns that are far from the usual, and that a change of units would bring to it."""

    def same_level(gain: Array | float, offset: float = 0.0) -> Mask:
        return abs(gain * means + offset - usual.means) < usual.spreads

    def same_spread(gain: Array | float, within: float = _SAME_SPREAD) -> Mask:
        return abs(np.log(gain * spreads / usual.spreads)) < np.log(within)

    with np.errstate(divide="ignore", invalid="ignore"):
        distance = np.hypot(means - usual.means, spreads) / usual.spreads
        factor = np.hypot(means, spreads) / np.hypot(usual.means, usual.spreads)
        scaled = same_level(1 / factor) & same_spread(1 / factor)
        unchanged = same_level(1.0) & same_spread(1.0, within=2.0)
        celsius = same_level(1.8, 32) & same_spread(1.8)
        too_hot = (means > _HOTTEST_SEASON) & (distance > _VERY_FAR)
        fahrenheit = same_level(1 / 1.8, -32 / 1.8) & (same_spread(1 / 1.8) | too_hot)
    # About zero a column has only its size to show, and honest rows differ much in that.
    has_level = abs(usual.means) > usual.spreads
    far = distance > np.where(has_level, _FAR, _VERY_FAR)
    rescaled = scaled & far & ((factor > _LEAST_FACTOR) | (factor < 1 / _LEAST_FACTOR))
    # A column that has shrunk may not be far. Quiet rows would show in the other columns too.
    shrunk = scaled & (factor < 1 / _MUCH_SMALLER)
    whole = (unchanged | shrunk | (usual.spreads == 0)).all()
    shrunk &= (has_level & whole) | (factor < 1 / _QUIETEST)
    return np.asarray(rescaled | shrunk | ((celsius | fahrenheit) & (distance > _FAR)))
