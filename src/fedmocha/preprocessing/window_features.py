"""What is measured of each window of a stream."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array

_QUANTILES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_BANDS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32])  # Cycles in 128 rows, or in 2.56 s.
STATISTICS = (
    *("mean", "q5", "q25", "median", "q75", "q95"),
    *("log_sd", "skew", "log_step_sd", "step_skew"),
    *(f"log_band{i}" for i in range(len(_BANDS))),
)
_RELATIONS = ("correlation", "lead")
_MOST_CORRELATED = 12  # Channels.
_FLOOR = 1e-12  # Of a variance.


class Window(NamedTuple):
    """One of the two is 0."""

    rows: int
    seconds: float

    @property
    def bands(self) -> list[int]:
        """Where each band of the spectrum starts, in cycles a window."""
        return list((_BANDS * max(self.rows / 128, self.seconds / 2.56, 1)).astype(int).tolist())


def feature_names(channels: Sequence[str], *, slopes: bool) -> list[str]:
    pairs = combinations(channels if len(channels) <= _MOST_CORRELATED else (), 2)
    own = (f"{channel}:{each}" for channel in channels for each in STATISTICS)
    related = (f"{one}:{each}:{other}" for one, other in pairs for each in _RELATIONS)
    return [*own, *related, *(f"{channel}:slope" for channel in channels if slopes)]


def features_of(x: Array, bands: Sequence[int], *, slopes: bool) -> Array:
    """From channels × windows × rows to windows × features."""
    channels, count, size = x.shape
    if (empty := np.isnan(x)).any():
        with np.errstate(invalid="ignore"):
            means = np.nansum(x, 2, keepdims=True) / (~empty).sum(2, keepdims=True)
        x = np.where(empty, means, x)
    out = np.empty((channels, count, len(STATISTICS)))
    out[..., 0] = x.mean(axis=2)
    out[..., 1:6] = np.sort(x)[..., (_QUANTILES * (size - 1)).astype(int)]
    x = x - out[..., :1]
    spread, out[..., 7] = _spread_and_skew(x)
    step_spread, out[..., 9] = _spread_and_skew(np.diff(x))
    out[..., 6], out[..., 8] = np.log(spread), np.log(step_spread)
    spectrum = np.fft.rfft(x)
    band = np.searchsorted(bands, np.arange(spectrum.shape[2]), "right") - 1
    within = (band[:, None] == np.arange(len(bands))) / size**2
    out[..., 10:] = np.log((spectrum.real**2 + spectrum.imag**2) @ within + _FLOOR)
    parts = [out.transpose(1, 0, 2).reshape(count, -1)]
    if channels <= _MOST_CORRELATED:
        parts.append(_relations((x / spread[..., None]).transpose(1, 0, 2)))
    if slopes:
        # Beside the usual step, so that a slow turn counts and the drift of a shaking sensor not.
        parts.append(np.arcsinh(_slopes(x) / step_spread).T)
    return np.hstack(parts)


def _slopes(x: Array) -> Array:
    """How far the line of least squares rises in one window, whatever the rate."""
    size = x.shape[2]
    places = (np.arange(size) - (size - 1) / 2) / size
    return np.asarray(x @ places / (places @ places))


def _relations(standard: Array) -> Array:
    """Of each pair of channels, from windows × channels × rows of mean 0 and spread 1."""
    count, channels, size = standard.shape
    one, other = np.triu_indices(channels, 1)
    together = standard @ standard.transpose(0, 2, 1) / size
    # Which of two channels moves first tells, for one, going up from going down.
    lag = max(size // 32, 1)
    later = standard[..., lag:] @ standard[..., :-lag].transpose(0, 2, 1) / size
    pairs = np.stack([together[:, one, other], later[:, other, one] - later[:, one, other]], axis=2)
    return pairs.reshape(count, -1)


def _spread_and_skew(x: Array) -> tuple[Array, Array]:
    """About zero."""
    squares = x * x
    spread = np.sqrt(squares.mean(axis=2) + _FLOOR)
    return spread, np.vecdot(squares, x) / x.shape[2] / spread**3
