"""Fewer bytes a round: vectors are rounded, and kept to the columns that a device has."""

import zlib
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices, Singles
from fedmocha.preprocessing.rows import Rows
from fedmocha.preprocessing.transform import Transform

UNQUANTISED = 14
"""From this many bits on, a vector is sent as it is."""


def quantised(vectors: Array, bits: Any) -> Singles:
    """To multiples of a power of two that is 2^-bits of each vector's typical entry, or less.
    That takes about `bits` + 2.5 bits an entry, once `protos/packing.py` has coded them.
    `bits` is one number for all, or one a vector."""
    if isinstance(bits, int) and bits >= UNQUANTISED:
        return vectors.astype(np.float32)
    wanted = np.sqrt(np.vecdot(vectors, vectors) * (4.0**-bits / vectors.shape[-1]))
    coarsest = np.maximum(wanted, abs(vectors).max(axis=-1) / 2**13)
    step = np.ldexp(0.5, np.frexp(coarsest)[1])[..., None]
    multiples = np.rint(vectors / step) * step
    if not isinstance(bits, int):
        multiples = np.where((bits >= UNQUANTISED)[..., None], vectors, multiples)
    return np.asarray(multiples, np.float32)


def models_of(centre: Array, tau: Array, v: Array) -> Singles:
    """In a device's state. Both ends have its parts, and so get the very same bits."""
    return (centre + tau[..., None] * v).astype(np.float32)


class Support:
    """Orthonormal coordinates for all that one device's sparse rows can tell of the weights.

    They are its own columns and, before those, the direction of the centring in all the others.
    The fleet's side has the transform's `used` columns, for one class after another.
    """

    def __init__(self, transform: Transform, bitmap: bytes) -> None:
        self.bitmap, self.id = bitmap, zlib.crc32(bitmap) + 1
        self._used = transform.used
        own = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=len(self._used)).astype(bool)
        self._columns = np.flatnonzero(own)
        self.size = len(self._columns) + 1
        # Shared by every device's support, which is why it is not cut down here.
        self._offset = transform.used_offset
        self._length = float(np.linalg.norm(self._offset[~own]))

    @classmethod
    def of(cls, transform: Transform, rows: Rows) -> "Support":
        own = np.full(transform.size, not rows.sparse)
        if rows.sparse:
            own[rows.matrix.indices] = True
        if scaling := transform.schema.scaling:  # There its centring is not the fleet's.
            own[list(scaling.columns)] = True
        return cls(transform, np.packbits(own[transform.used]).tobytes())

    def narrowed(self, rows: Rows) -> Rows:
        columns: Indices = self._used[self._columns]
        if not rows.sparse:
            return Rows(np.pad(rows.matrix[:, columns], ((0, 0), (1, 0))))
        from scipy.sparse import csr_array, hstack

        matrix = hstack([csr_array((rows.matrix.shape[0], 1)), rows.matrix[:, columns]], "csr")
        offset = None if rows.offset is None else np.append(self._length, rows.offset[columns])
        return Rows(matrix, offset)

    def reduce(self, vectors: Floats) -> Array:
        whole = vectors.reshape(-1, len(self._used))
        own = whole.take(self._columns, axis=1)
        along = (whole @ self._offset - own @ self._offset[self._columns]) / (
            self._length or np.inf
        )
        return np.column_stack([along, own]).reshape(len(vectors), -1)

    def lift(self, vectors: Floats, out: Array) -> Array:
        own, whole = vectors.reshape(-1, self.size), out.reshape(-1, len(self._used))
        np.outer(own[:, 0].astype(np.float64) / (self._length or np.inf), self._offset, whole)
        whole[:, self._columns] = own[:, 1:]
        return out
