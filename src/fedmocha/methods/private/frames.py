"""From the first three noisy sums to coordinates in which a few gradient steps go far.

Each takes sums that are averaged over the fleet's rows, and the deviation of the noise in them.
"""

from dataclasses import replace

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.methods.private.messages import Frame
from fedmocha.methods.private.score import SPREAD_OVER_DISTANCE

_CONSTANT = 0.3  # The constant's length, beside that of the rest of a typical row.
_LEAST_SCALE = 0.3  # Of the columns' mean scale.


def first_frame(inputs: int, target_spread: float) -> Frame:
    """Every input lies within ±1 of 0."""
    scale, nothing = np.full(inputs, np.sqrt(inputs) / 2, np.float32), np.empty(0, np.float32)
    return Frame(np.zeros(inputs, np.float32), scale, nothing, nothing, 1.0, 0.0, target_spread)


def shrunk(values: Array, noise: float | Array) -> Array:
    """Towards their mean, by as much of their variance as the noise explains, and a margin."""
    explained = np.square(noise) * (1 + np.sqrt(8 / len(values))) / (values.var() + 1e-30)
    return np.asarray(values.mean() + (values - values.mean()) * np.maximum(1 - explained, 0))


def _radii(frame: Frame, constant: float) -> tuple[float, float]:
    """A typical row's length with and without the constant, from the constant's share of it."""
    cosine, scale = min(max(constant, 0.2), 0.95), float(frame.scale[0])
    return scale / cosine, scale * np.sqrt(cosine**-2 - 1)


def centred(frame: Frame, mean: Array, noise: float, target: Array | None) -> Frame:
    whole, radius = _radii(frame, mean[-1])
    centre = (shrunk(mean[:-1], noise) * whole).clip(-1, 1)
    radius = 0.7 * np.sqrt(max(radius**2 - centre @ centre, radius**2 / 9))
    level = 0.0 if target is None else frame.target_spread * float(target[0] - target[1])
    scale = np.full(len(centre), radius, np.float32)
    return replace(frame, centre=centre.astype(np.float32), scale=scale, target_mean=level)


def scaled(frame: Frame, parts: Array, noise: float, target: Array | None) -> Frame:
    above, below = parts.reshape(2, -1)
    (whole, radius), noise = _radii(frame, above[-1]), np.sqrt(2) * noise
    centre = frame.centre + shrunk((above - below)[:-1], noise) * whole
    sizes = np.maximum(shrunk((above + below)[:-1], noise), 1e-9)
    scale = np.maximum(sizes / sizes.mean(), _LEAST_SCALE) * radius * _CONSTANT
    spread = 1.0
    if target is not None:
        spread = frame.target_spread * max(SPREAD_OVER_DISTANCE * float(target.sum()), 0.04)
    return replace(
        frame,
        centre=centre.astype(np.float32),
        scale=scale.astype(np.float32),
        target_spread=spread,
    )


def whitened(frame: Frame, triangle: Array | None, noise: float) -> tuple[Frame, float]:
    """Flattens the directions that stand clear of the noise. Also returns the curvature left."""
    size = len(frame.centre) + 1
    if triangle is None:
        return replace(frame, gain=_CONSTANT), 0.25
    moment = np.diag(triangle[:size])
    moment[np.triu_indices(size, 1)] = triangle[size:]
    values, basis = np.linalg.eigh(moment, "U")
    # Noise alone spreads the eigenvalues as far as this, and pushes true ones further out.
    edge, even = noise * np.sqrt(2 * size), 1 / (size - 1)
    clear = values - even > 1.05 * edge
    excess = values[clear] - even
    strong = even + (excess + np.sqrt(excess**2 - edge**2)) / 2
    bulk = max(1 - strong.sum(), 0.1) / max(size - len(strong), 1)
    flattened = strong > 2 * bulk
    total = np.clip(strong, bulk, 2 * bulk).sum() + bulk * (size - len(strong))
    frame = replace(
        frame,
        basis=basis[:, clear][:, flattened].T.astype(np.float32).ravel(),
        gains=(np.sqrt(2 * bulk / strong[flattened]) - 1).astype(np.float32),
        gain=float(np.sqrt(np.clip(moment[-1, -1], 0.03, 0.3) / total)),
    )
    return frame, float(
        np.clip(strong.max(initial=0), bulk, 2 * bulk) / total + min(edge / 4, 0.03)
    )


def unframed(frame: Frame, w: Array) -> Array:
    """Weights in the frame, as weights on the inputs and the constant."""
    basis = frame.basis.reshape(-1, w.shape[-1]).astype(np.float64)
    w = (w + (w @ basis.T * frame.gains) @ basis) * frame.gain * frame.target_spread
    slopes = w[..., :-1] / frame.scale
    levels = w[..., -1:] - slopes @ frame.centre[:, None] + frame.target_mean
    return np.concatenate([slopes, levels], axis=-1)
