"""Single-precision vectors in fewer bytes, and with nothing lost.

It gains where a sender has rounded each row to small multiples of a power of two, and where most
values are zero. Bytes whose count is a multiple of four are plain float32. Any others are a kind,
for `_MULTIPLES` the number of rows and each one's exponent, and a deflated body.
"""

import zlib

import numpy as np

from fedmocha.core.arrays import Singles
from fedmocha.core.limits import MAX_MESSAGE_BYTES

_FLOATS, _MULTIPLES = range(2)
_SINGLE = np.dtype("<f4")
_SHORTEST = 8
_MOST_ROWS = 2**16 - 1


def pack(values: Singles) -> bytes:
    values = values.astype(_SINGLE, copy=False)
    # What would be too long once unpacked is left so, for the sender to refuse.
    if values.size < _SHORTEST or values.nbytes >= MAX_MESSAGE_BYTES:
        return values.tobytes()
    data = _multiples(values.reshape(-1, values.shape[-1]))
    if data is None and 2 * np.count_nonzero(values) < values.size:
        data = bytes([_FLOATS]) + _deflate(values.tobytes())
    if data is None or len(data) >= values.nbytes:
        return values.tobytes()
    return data if len(data) % 4 else data + b"\0"


def _multiples(rows: Singles) -> bytes | None:
    sizes = abs(rows).max(axis=1)
    if len(rows) > _MOST_ROWS or not ((sizes < 1e30) & ((sizes > 1e-30) | (sizes == 0))).all():
        return None
    exponents = np.frexp(sizes)[1] - 15
    scaled = np.ldexp(rows, -exponents[:, None])
    whole = scaled.astype(np.int16)
    if (whole != scaled).any():
        return None
    used = np.bitwise_or.reduce(whole, axis=1).astype(np.int32)
    spare = np.maximum(np.frexp(used & -used)[1] - 1, 0)
    whole >>= spare[:, None].astype(np.int16)
    # Signs go to the last bit, so that small numbers have no high byte.
    planes = ((whole << 1) ^ (whole >> 15)).astype("<u2").reshape(-1, 1).view(np.uint8).T
    wide = bool(planes[1].any())
    head = bytes([_MULTIPLES + wide]) + len(rows).to_bytes(2, "little")
    powers = bytes((exponents + spare).astype(np.int8))
    return head + powers + _deflate(*(plane.tobytes() for plane in planes[: 1 + wide]))


def _deflate(*parts: bytes) -> bytes:
    """Each part gets a code of its own. Noise has no repeats to look for, but for runs of zeros."""
    deflater = zlib.compressobj(1, wbits=-9, memLevel=6, strategy=zlib.Z_RLE)
    blocks = (deflater.compress(part) + deflater.flush(zlib.Z_BLOCK) for part in parts)
    return b"".join(blocks) + deflater.flush()


def unpack(data: bytes) -> Singles:
    """Flat. Raises ValueError for what `pack` cannot have made."""
    if len(data) % 4 == 0:
        return np.frombuffer(data, _SINGLE)
    if (planes := data[0]) == _FLOATS:
        return np.frombuffer(_inflate(data[1:], MAX_MESSAGE_BYTES), _SINGLE)
    rows = int.from_bytes(data[1:3], "little")
    if planes > 2 or not rows:
        raise ValueError("a vector is packed in no known way")
    exponents = np.frombuffer(data, np.int8, rows, 3)
    body = np.frombuffer(_inflate(data[3 + rows :], MAX_MESSAGE_BYTES // 4 * planes), np.uint8)
    low, *high = body.reshape(planes, rows, -1).astype(np.int32)
    folded = low + (high[0] << 8) if high else low
    with np.errstate(over="ignore"):
        return np.ldexp(((folded >> 1) ^ -(folded & 1)).astype(_SINGLE), exponents[:, None]).ravel()


def _inflate(data: bytes, most: int) -> bytes:
    inflater = zlib.decompressobj(wbits=-9)
    try:
        body = inflater.decompress(data, most)
    except zlib.error as error:
        raise ValueError("a packed vector is damaged") from error
    if not inflater.eof:
        raise ValueError("a packed vector is cut short, or past the limit for a message")
    return body
