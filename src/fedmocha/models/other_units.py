"""Telling a column that has come in other units from one whose rows are merely unusual.

Later rows are often unlike the whole of those in training: they are one season's, one activity's
or one site's, and a pollutant or a gyroscope may then be many times its usual size. But such rows
have a level and a spread of their own, in many columns at once. A change of units moves one
column's level and spread together, and leaves the other columns as they were.
"""

from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices, Mask
from fedmocha.preprocessing.guards import Limits

FEWEST_CELLS = 10
# Spread evenly over the rows, by the golden ratio, so as to keep step with no cycle in them.
_SAMPLE_PLACES = np.arange(512) * (5**0.5 - 1) / 2 % 1
_FEW_WILD = 0.1  # A share of the cells. So few are glitches, and say nothing of the units.
_FAR = 3.5  # Spreads of the training rows.
_LEAST_FACTOR = 2.0  # For a column that keeps far from zero. A kilogram is 2.2 pounds.
_LARGE_FACTOR = 7.0  # For any other. A g is 9.81 m/s².
_HUGE_FACTOR = 300.0  # More than between a sensor at rest and its usual size.
_ENOUGH_CELLS = 30  # To go by a mean and a spread alone.
_MOST_COLUMNS = 0.8
_ROUNDING = 1e-6  # A spread that is this small beside its mean is that of a constant column.
_HOTTEST_SEASON = 50.0  # °C.
_SAME_SPREAD = 1.35  # A factor, halfway to the 1.8 between the degrees of two scales.


class Usual:
    """Each column's level and spread in training. A spread of 0 says that they are not known."""

    def __init__(self, means: Array, spreads: Array, limits: Limits) -> None:
        self.means, self.spreads, self.limits = means, spreads, limits
        self.farthest = np.where(np.isfinite(limits).any(axis=0), _FAR * spreads, np.inf) ** 2
        """The mean square of a column's deviations, up to which it is plainly as it was."""
        self.smallest = (means**2 + spreads**2) * (spreads > 0) / _LARGE_FACTOR**2
        """The mean square of a column's cells, down to which it is plainly as it was."""


class Odd(NamedTuple):
    """A column in other units, and the level and spread that it has."""

    column: int
    mean: float
    spread: float


def in_other_units(cells: Floats, usual: Usual) -> list[Odd]:
    """The columns in other units. `cells` are rows × the columns of `usual`, NaN where empty."""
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
    found = _converted(means, spreads, usual, filled, wild > _FEW_WILD * filled)
    for column in np.flatnonzero(2 * wild > filled):
        # A sensor that is stuck at a code or two for an error has empty cells, and no other units.
        found[column] = len(np.unique(cells[outside[:, column], column])) > 2
    found &= filled >= FEWEST_CELLS
    return [Odd(i, means[i], spreads[i]) for i in np.flatnonzero(found).tolist()]


def _plainly_usual(cells: Floats, usual: Usual) -> bool:
    """A quick way out for most rows: no column is far from the usual, or much smaller."""
    shares, deviations = np.full(len(cells), 1 / len(cells)), cells - usual.means
    near = shares.dot(deviations * deviations) <= usual.farthest
    large = shares.dot(cells * cells) >= usual.smallest
    return bool(np.count_nonzero(near & large) == len(near))


def _converted(means: Array, spreads: Array, usual: Usual, cells: Indices, spilled: Mask) -> Mask:
    """The columns that a change of units would give the usual level and spread, and that honest
    rows would not explain. `spilled` are those with more than a few cells out of range."""

    def same_level(gain: Array | float, offset: float = 0.0) -> Mask:
        return abs(gain * means + offset - usual.means) < usual.spreads

    def same_spread(gain: Array | float, within: float = _SAME_SPREAD) -> Mask:
        return np.asarray(abs(np.log(gain * spreads / usual.spreads)) < np.log(within))

    with np.errstate(divide="ignore", invalid="ignore"):
        gain = np.hypot(usual.means, usual.spreads) / np.hypot(means, spreads)
        factor = np.maximum(gain, 1 / gain)
        unchanged = same_level(1.0) & same_spread(1.0, within=2.0)
        scaled = same_level(gain) & same_spread(gain)
        # A day's or a site's rows may vary less than all do.
        narrower = same_level(gain) & (gain * spreads < _SAME_SPREAD * usual.spreads)
        celsius = same_level(1.8, 32) & same_spread(1.8)
        too_hot = means > _HOTTEST_SEASON
        fahrenheit = same_level(1 / 1.8, -32 / 1.8) & (same_spread(1 / 1.8) | too_hot)
    steady = abs(usual.means) > _FAR * usual.spreads
    certain = scaled & (factor > np.where(spilled, _LARGE_FACTOR, _HUGE_FACTOR))
    certain |= narrower & steady & (factor > _LARGE_FACTOR) & (spreads > _ROUNDING * abs(means))
    # Around zero, a column that has shrunk looks just like a sensor at rest.
    telling = (gain < 1) | (abs(usual.means) > usual.spreads)
    likely = scaled & telling & (factor > np.where(steady, _LEAST_FACTOR, _LARGE_FACTOR))
    far = np.hypot(means - usual.means, spreads) > _FAR * usual.spreads
    likely |= far & (celsius | fahrenheit)
    others = (usual.spreads > 0) & (cells > 0) & ~(certain | likely)
    otherwise_usual = unchanged[others].sum() >= _MOST_COLUMNS * others.sum()
    return np.asarray(certain | likely & otherwise_usual & (cells >= _ENOUGH_CELLS))
