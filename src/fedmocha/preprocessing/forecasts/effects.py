"""What the columns whose future is known do to one series, in its own units.

A promotion may treble the sales. Its effect is taken out of the history and added to the baseline,
so that it neither passes for a season nor has to be learned as a surprise.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.data.table import Text
from fedmocha.preprocessing.forecasts.series import Series

_MOST_WORDS = 24  # Of one column, that have an effect each.
_STANDARD_ERRORS = 2.0  # A slope within so many of zero is none.


class _Effect(NamedTuple):
    """Each but the column is as known at each step."""

    column: Array
    mean: Array
    slope: Array
    doubt: Array
    """The share of the slope that has been left out, as it may be chance."""


class KnownEffects:
    def __init__(self, series: Series, lag: int) -> None:
        """Slopes come from changes over `lag` steps, which a level or a season does not bear on."""
        self.rest, length = series.values, len(series.values)
        """The series without the effects, each as it was known at that step."""
        self._effects: dict[str | tuple[str, int], _Effect] = {}
        for name, column in _columns(series):
            past = column[:length]
            mean = np.nancumsum(past) / np.maximum((~np.isnan(past)).cumsum(), 1)
            slope, doubt = _running_slope(_changes(past, lag), _changes(self.rest, lag))
            self.rest = self.rest - slope * np.nan_to_num(past - mean)
            self._effects[name] = _Effect(column, mean, slope, doubt)

    def at(self, origins: Indices, targets: Indices) -> Array:
        total = np.zeros(len(origins))
        for column, mean, slope, _ in self._effects.values():
            total += slope[origins] * np.nan_to_num(column[targets] - mean[origins])
        return total

    def unexplained(self, name: str, words: Text, origins: Indices, targets: Indices) -> Text:
        """The targets' words, with the commonest for any whose effect is known by its origin."""
        codes, commonest = words.codes[targets], _flagged(words)[0]
        for code in np.unique(codes).tolist():
            if effect := self._effects.get((name, code)):
                codes[(codes == code) & (effect.doubt[origins] < 0.5)] = commonest
        return Text(words.levels, codes)

    def doubt(self, name: str, origins: Indices) -> Array:
        """How much of a number's effect is left for the fleet's model to learn."""
        return np.asarray(self._effects[name].doubt[origins])


def _columns(series: Series) -> Iterator[tuple[str | tuple[str, int], Array]]:
    """Numbers, and a flag for each word but the commonest."""
    for name, column in series.known.items():
        if not isinstance(column, Text):
            yield name, column
            continue
        for code in _flagged(column)[1]:
            yield (name, code), (column.codes == code).astype(np.float64)


def _flagged(words: Text) -> tuple[int, list[int]]:
    """The commonest word's code, and the others' in the order in which they came."""
    codes, firsts, counts = np.unique(words.codes, return_index=True, return_counts=True)
    commonest = int(codes[counts.argmax()])
    return commonest, [x for x in codes[firsts.argsort()].tolist() if x != commonest][:_MOST_WORDS]


def _changes(values: Array, lag: int) -> Array:
    changes = np.full(len(values), np.nan)
    changes[lag:] = values[lag:] - values[:-lag]
    return changes


def _running_slope(x: Array, y: Array) -> tuple[Array, Array]:
    """By least squares on the steps up to each, and shrunk as far as it is in doubt."""
    seen = ~np.isnan(x + y)
    xx, xy, yy = (np.where(seen, each, 0).cumsum() for each in (x * x, x * y, y * y))
    slope = xy / np.where(xx > 0, xx, np.inf)
    explained, spare = slope * xy, seen.cumsum() - 1
    noise = np.maximum(yy - explained, 0) / np.maximum(spare, 1)
    doubt = np.ones(len(x))
    np.divide(
        _STANDARD_ERRORS**2 * noise, explained, out=doubt, where=(explained > 0) & (spare > 1)
    )
    doubt = doubt.clip(max=1)
    return slope * (1 - doubt), doubt
