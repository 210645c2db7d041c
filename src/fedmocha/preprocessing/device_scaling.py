"""Pooling the devices' means and spreads, so that one in other units spoils nobody's scaling.

Such a device's column is left out of the pool, and brought to the fleet's level and size by a map
of that device's own. Leaving it as it is would not do: rows a thousand times too long pin their
model down, and the others' with it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Floats, Mask
from fedmocha.protocol.outline import Schema

_FAR = 6.0  # Below the 9.81 between g and m/s².
_GAP = 3.0
_FEW = 0.25
_FEWEST_CELLS = 8  # For a spread to be believed small.
_ROUNDING = 1e-6
_SPIKED = 250.0  # Spreads. A range is so wide once a twentieth of the cells make all of the spread.
# Devices learn in their own scales once their targets' spreads differ by a third or so.
_LEAST_LOG_VARIANCE = 0.3**2


class Moments(NamedTuple):
    """Devices × columns."""

    counts: Floats
    means: Floats
    spreads: Floats


def _quantile(values: Floats, known: Mask, share: float) -> Floats:
    """Of each column's known values, rounded down, so that of two devices the smaller is usual."""
    place = (share * np.maximum(known.sum(axis=0) - 1, 0)).astype(np.intp)
    found = np.take_along_axis(np.sort(np.where(known, values, np.inf), axis=0), place[None], 0)[0]
    return np.where(np.isinf(found), 0.0, found)


def gains_among(moments: Moments) -> Array:
    """What each odd column's deviations are to be multiplied by; NaN for those that fit."""
    counts, means, spreads = moments
    known = counts > 0
    low, high = _quantile(means, known, 0.5), -_quantile(-means, known, 0.5)
    centre = np.where(abs(low) <= abs(high), low, high)
    between = _quantile(abs(means - centre), known, 0.5)
    return gains_beside(moments, centre, _quantile(spreads, counts > 1, 0.5), between)


def gains_beside(moments: Moments, centre: Floats, spread: Floats, between: Floats) -> Array:
    """The same, given each column's usual mean, its usual spread within a device, and how far a
    device's mean usually lies from that centre."""
    counts, means, spreads = moments
    known, usual_size = counts > 0, np.hypot(centre, spread)
    varies = spread > _ROUNDING * usual_size
    large = _stand_out(spreads, np.hypot(spread, between), known & varies)
    believed = (counts >= _FEWEST_CELLS) & (spreads > 0) & varies
    with np.errstate(divide="ignore"):
        small = _stand_out(1 / np.hypot(means, spreads), 1 / usual_size, believed)
    small &= _FAR * spreads < spread
    # A column that is constant on each device has only its size to be judged by.
    reach = np.hypot(np.where(varies, spread, usual_size), between)
    far = _stand_out(abs(means - centre), reach, known & (usual_size > 0), most=_FEW)
    rescaled = large | small | (far & varies & (spreads > 2 * spread))
    gains = np.where(rescaled, spread / np.where(rescaled, spreads, 1), 1.0)
    return np.where(large | small | far, gains, np.nan)


def spiked(moments: Moments, widths: Floats) -> Mask:
    """Where a few large cells make a device's spread and not the usual device's, or the reverse.
    Other units would keep a column's shape. `widths` are those of the devices' ranges, or 0."""
    known = (widths > 0) & (moments.spreads > 0)
    tails = widths / np.where(known, moments.spreads, np.inf)
    usual = _quantile(tails, known, 0.5)
    lighter, heavier = np.minimum(tails, usual), np.maximum(tails, usual)
    return np.asarray(known & (heavier > np.maximum(_SPIKED, _FAR * lighter)))


def without_lone_slopes(gains: Array, names: Sequence[str]) -> Array:
    """For windows' features. A slope's spread differs tenfold between honest activities, so it is
    in other units only where its channel's level is too."""
    places, gains = {name: i for i, name in enumerate(names)}, gains.copy()
    for name, i in places.items():
        if name.endswith(":slope"):
            of_level = (name.removesuffix("slope") + each for each in ("mean", "q5", "q95"))
            levels = [places[each] for each in of_level if each in places]
            gains[np.isnan(gains[:, levels]).all(axis=1), i] = np.nan
    return gains


def _stand_out(values: Floats, usual: Floats, known: Mask, most: float = 1.0) -> Mask:
    """Those far above the usual, with a gap between them and the rest: where devices merely differ
    widely there is none. More than the share `most` of the devices are a kind, and no mistake."""
    high = known & (values > _FAR * usual)
    high &= values > _GAP * np.where(known & ~high, values, 0).max(axis=0)
    return np.asarray(high & (high.sum(axis=0) <= np.maximum(most * known.sum(axis=0), 1)))


def pool(moments: Moments, used: Mask) -> tuple[Array, Array]:
    """Each column's mean and standard deviation over the rows of the devices `used` in it."""
    counts = np.where(used, moments.counts, 0).astype(np.float64)
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    mean: Array = (shares * moments.means).sum(axis=0)
    squares = np.square(moments.spreads, dtype=np.float64) + (moments.means - mean) ** 2
    return mean, np.sqrt((shares * squares).sum(axis=0))


def target_sizes(rows: Array, spreads: Array) -> tuple[float, ...]:
    """The usual spread of a device's targets, and the variance of its log that is not chance.
    Nothing where the devices are much alike."""
    known = (rows >= _FEWEST_CELLS) & (spreads > 0)
    if known.sum() < 3:
        return ()
    logs = np.log(spreads[known])
    variance = float(logs.var(ddof=1) - np.mean(1 / rows[known]))
    return (float(np.exp(logs.mean())), variance) if variance > _LEAST_LOG_VARIANCE else ()


def own_scale_of(schema: Schema, rows: int, mean: float, spread: float) -> tuple[float, float]:
    """A device's centre and gain, drawn towards the fleet's as far as its rows are few."""
    usual, variance = schema.target_sizes
    trust = variance * (rows - 1) / (variance * (rows - 1) + 1)
    own = rows / (rows + (usual / max(schema.target_spread, usual)) ** 2)
    gain = (usual / spread) ** trust if spread > _ROUNDING * usual else 1.0
    return own * mean + (1 - own) * schema.target_mean, float(gain)
