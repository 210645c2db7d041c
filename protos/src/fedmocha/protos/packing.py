"""Single-precision vectors in fewer bytes, and with nothing lost.

It gains where a sender has quantised each row to small multiples of a power of two, and where most
values are zero or have few digits. Bytes whose count is a multiple of four are plain float32. Any
others start with the bytes that a multiple takes, the number of rows and each one's exponent, or
else with 0 and the number of floats. The rest is deflated: the lowest byte of every value, then
the next. Floats leave out their zeros, and have a bit each that says so.
"""

import struct
import zlib

import numpy as np

from fedmocha.core.arrays import Singles
from fedmocha.core.limits import MAX_MESSAGE_BYTES
from fedmocha.kernels import compiled

_FLOATS = 0
_SINGLE = np.dtype("<f4")
_SHORTEST = 8
_MOST_ROWS = 2**16 - 1
_MOST_EXPONENT = 112


def pack(values: Singles) -> bytes:
    values = values.astype(_SINGLE, copy=False)
    # What would be too long once unpacked is left so, for the sender to refuse.
    if values.size < _SHORTEST or values.nbytes >= MAX_MESSAGE_BYTES:
        return values.tobytes()
    data = _multiples(values.reshape(-1, values.shape[-1]))
    data = data or _short_floats(values.ravel())
    if data is None or len(data) >= values.nbytes:
        return values.tobytes()
    return data if len(data) % 4 else data + b"\0"


def _multiples(rows: Singles) -> bytes | None:
    if len(rows) > _MOST_ROWS:
        return None
    exponents, planes = bytearray(len(rows)), bytearray(2 * rows.size)
    if not (used := compiled.encode_multiples(np.ascontiguousarray(rows), exponents, planes)):
        return None
    low, high = memoryview(planes)[: rows.size], memoryview(planes)[rows.size :]
    body = _deflate(low, high) if used == 2 else _deflate(low)
    return struct.pack("<BH", used, len(rows)) + exponents + body


def _short_floats(values: Singles) -> bytes | None:
    bits = values.view("<u4")
    if 2 * np.count_nonzero(bits & 0xFF) >= len(bits):
        return None
    planes = bits[bits > 0].view(np.uint8).reshape(-1, 4).T
    body = _deflate(np.packbits(bits > 0).tobytes(), *(each.tobytes() for each in planes))
    return struct.pack("<BI", _FLOATS, len(bits)) + body


def _floats(data: bytes) -> Singles:
    count = int.from_bytes(data[1:5], "little")
    body = np.frombuffer(_inflate(data[5:], MAX_MESSAGE_BYTES), np.uint8)
    if not count <= min(8 * len(body), MAX_MESSAGE_BYTES // 4):
        raise ValueError("a packed vector is cut short, or past the limit for a message")
    present, planes = np.split(body, [(count + 7) // 8])
    values = np.zeros((count, 4), np.uint8)
    kept = np.flatnonzero(np.unpackbits(present, count=count))
    values[kept] = planes.reshape(4, len(kept)).T
    return values.view(_SINGLE).ravel()


def _deflate(*parts: bytes | memoryview) -> bytes:
    """Each part gets a code of its own. Noise has no repeats to look for, but for runs of zeros."""
    deflater = zlib.compressobj(1, wbits=-9, memLevel=6, strategy=zlib.Z_RLE)
    blocks = [deflater.compress(part) + deflater.flush(zlib.Z_BLOCK) for part in parts[:-1]]
    return b"".join([*blocks, deflater.compress(parts[-1]), deflater.flush()])


def unpack(data: bytes) -> Singles:
    """The values as a flat array. Raises ValueError for what `pack` cannot have made."""
    if len(data) % 4 == 0:
        return np.frombuffer(data, _SINGLE)
    if (planes := data[0]) == _FLOATS:
        return _floats(data)
    rows = int.from_bytes(data[1:3], "little")
    if planes > 2 or not rows:
        raise ValueError("a vector is packed in no known way")
    exponents = data[3 : 3 + rows]
    body = _inflate(data[3 + rows :], MAX_MESSAGE_BYTES // 4 * planes)
    if max(memoryview(exponents).cast("b")) > _MOST_EXPONENT:
        raise ValueError("a packed vector is past single precision")
    width, spare = divmod(len(body), planes * rows)
    if spare or not width:
        raise ValueError("a packed vector's rows differ in length")
    values = np.empty((rows, width), np.float32)
    compiled.decode_multiples(exponents, body, values)
    return values.ravel()


def _inflate(data: bytes, most: int) -> bytes:
    inflater = zlib.decompressobj(wbits=-9)
    try:
        body = inflater.decompress(data, most)
    except zlib.error as error:
        raise ValueError("a packed vector is damaged") from error
    if not inflater.eof:
        raise ValueError("a packed vector is cut short, or past the limit for a message")
    return body
