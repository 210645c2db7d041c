"""What `protos/packing.py` calls: small multiples of a power of two, to bytes and back.

A multiple's code has its sign in the last bit: 0, -1, 1, -2 and so on. So a small one has no high
byte. The codes' low bytes come first, and then their high ones.
"""

import cython
from cython import cast
from cython.cimports.libc.math import fabs, frexp, ldexp

from fedmocha.kernels.source.arrays import Index, octets, singles


def encode_multiples(rows: object, exponents: object, planes: object) -> int:
    """Write each row's exponent as a signed byte, and the two `planes`. Returns how many of these
    are needed, or 0 if some row is no such multiples."""
    count: Index = rows.shape[0]
    width: Index = rows.shape[1]
    values, powers, low = singles(rows), octets(exponents), octets(planes)
    high = low + count * width
    exponent: cython.int = 0
    all_codes: cython.int = 0
    for i in range(count):
        own, largest = values + i * width, 0.0
        for j in range(width):
            if not fabs(own[j]) < 1e30:
                return 0
            largest = max(largest, fabs(own[j]))
        if 0 < largest <= 1e-30:
            return 0
        frexp(largest, cython.address(exponent))
        exponent -= 15
        scale = ldexp(1.0, -exponent)
        used: cython.int = 0
        for j in range(width):
            multiple: cython.int = cast(cython.int, own[j] * scale)
            if multiple != own[j] * scale:
                return 0
            used |= multiple
        while used != 0 and used & 1 == 0:  # A bit that no multiple uses.
            used, exponent, scale = used // 2, exponent + 1, scale / 2
        powers[i] = exponent & 0xFF
        for j in range(width):
            multiple = cast(cython.int, own[j] * scale)
            code: cython.int = 2 * multiple if multiple >= 0 else -2 * multiple - 1
            low[i * width + j], high[i * width + j] = code & 0xFF, code >> 8
            all_codes |= code
    return 2 if all_codes > 0xFF else 1


def decode_multiples(exponents: object, planes: object, rows: object) -> None:
    """Write the `rows`, from one plane or two."""
    count: Index = rows.shape[0]
    width: Index = rows.shape[1]
    values, powers, low = singles(rows), octets(exponents), octets(planes)
    has_high: cython.bint = len(planes) > count * width
    for i in range(count):
        unit = ldexp(1.0, cast(cython.schar, powers[i]))
        for at in range(i * width, (i + 1) * width):
            code: cython.int = low[at] + (256 * low[count * width + at] if has_high else 0)
            values[at] = unit * ((code >> 1) ^ -(code & 1))
