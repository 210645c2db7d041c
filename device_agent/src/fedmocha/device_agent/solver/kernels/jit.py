"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they go without numba's reference counts, which would cost more
# than a short row's arithmetic and double the time to compile.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def _inner(function: Function, **options: Any) -> Function:
    return cast(Function, njit(no_cpython_wrapper=True, **_OPTIONS, **options)(function))


def kernel(function: Function) -> Function:
    """Compile a function that only other kernels call."""
    return _inner(function, fastmath=False)


def inlined(function: Function) -> Function:
    """Compile a function that is too short to be worth a call."""
    return _inner(function, fastmath=False, forceinline=True)


def vectorised(function: Function) -> Function:
    """Compile a loop whose sums may be reordered."""
    return _inner(function, fastmath={"reassoc", "contract"})


def entry(*arguments: Any) -> Callable[[Function], Function]:
    """Compile, or load from the cache, a function that Python calls with these types."""
    return cast(Callable[[Function], Function], njit(arguments, nogil=True, cache=True, **_OPTIONS))
