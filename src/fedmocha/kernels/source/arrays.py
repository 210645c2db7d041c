"""From a NumPy array to a pointer, once its type and its order have been checked.

A pointer is good for as long as the caller holds the array. Cython's memoryviews would do the
same, but take longer to make than a small device's problem takes to solve.
"""

import cython
from cython import address, bint, cast, cfunc, p_double, p_float, p_void
from cython.cimports.cpython.buffer import (
    PyBUF_C_CONTIGUOUS,
    PyBUF_FORMAT,
    PyBUF_WRITABLE,
    PyBuffer_Release,
    PyObject_GetBuffer,
)
from cython.cimports.libc.string import strcspn, strlen

Index = cython.typedef(cython.Py_ssize_t)


@cfunc
def start_of(array: object, item_bytes: Index, codes: cython.p_const_char, written: bint) -> p_void:
    """The items must be of one of `codes`, the letters of the `struct` module, if there are any."""
    view = cython.declare(cython.Py_buffer)
    wanted: cython.int = PyBUF_C_CONTIGUOUS
    wanted |= (PyBUF_WRITABLE if written else 0) | (PyBUF_FORMAT if codes[0] else 0)
    PyObject_GetBuffer(array, address(view), wanted)
    start = view.buf
    fits: bint = view.itemsize == item_bytes
    if codes[0]:
        fits = fits and view.format[0] != b">" and strcspn(view.format, codes) < strlen(view.format)
    PyBuffer_Release(address(view))
    if not fits:
        raise TypeError(f"a kernel cannot take an array of {array.dtype} here")
    return start


@cfunc
def doubles(array: object) -> p_double:
    return cast(p_double, start_of(array, 8, b"d", False))


@cfunc
def written_doubles(array: object) -> p_double:
    return cast(p_double, start_of(array, 8, b"d", True))


@cfunc
def singles(array: object) -> p_float:
    return cast(p_float, start_of(array, 4, b"f", False))


@cfunc
def int64s(array: object) -> cython.p_longlong:
    return cast(cython.p_longlong, start_of(array, 8, b"lq", False))


@cfunc
def int32s(array: object) -> cython.p_int:
    return cast(cython.p_int, start_of(array, 4, b"il", False))


@cfunc
def octets(array: object) -> cython.p_uchar:
    """Of `uint8` or of `bool`."""
    return cast(cython.p_uchar, start_of(array, 1, b"B?", False))
