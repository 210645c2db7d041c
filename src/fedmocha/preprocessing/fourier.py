"""Random Fourier features, whose inner products approximate a Gaussian kernel.

Each direction gives a cosine and a sine, and directions are orthogonal in blocks (Yu and others,
2016). Both lower the approximation's variance at no cost in size.
"""

from functools import lru_cache

import numpy as np

from fedmocha.core.arrays import Floats, Singles
from fedmocha.core.errors import InputError

_MOST_ENTRIES = 2**25


def check_size(columns: int, components: int) -> None:
    if columns * (components // 2) > _MOST_ENTRIES:
        raise InputError(
            f"the rbf kernel allows {2 * _MOST_ENTRIES:,} columns × components, not {columns:,} × "
            f"{components:,}: give fewer `components=`, or use the linear kernel"
        )


@lru_cache(maxsize=2)
def draw_directions(columns: int, components: int, seed: int) -> Singles:
    """Columns × pairs, each a standard normal vector."""
    pairs = (components + 1) // 2
    # NumPy promises to keep this generator's stream for good, and makes no such promise of others.
    random = np.random.RandomState(seed % 2**32)
    block = min(columns, pairs)
    normal = random.standard_normal((-(-pairs // block), columns, block))
    bases, triangles = np.linalg.qr(normal)
    # The factorisation is unique, whichever library computes it, once these signs are fixed.
    signs = np.sign(np.diagonal(triangles, axis1=1, axis2=2))
    bases *= (signs * np.linalg.norm(normal, axis=1))[:, None, :]
    directions = bases.transpose(1, 0, 2).reshape(columns, -1)[:, :pairs]
    return np.ascontiguousarray(directions, np.float32)


def write_waves(angles: Floats, out: Floats) -> None:
    """Fill `out` with the cosines and then the sines, scaled so that each row has norm 1."""
    pairs = angles.shape[1]
    np.cos(angles, out=out[:, :pairs])
    np.sin(angles[:, : out.shape[1] - pairs], out=out[:, pairs:])
    out *= pairs**-0.5
