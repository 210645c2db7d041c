"""How kernels are compiled, cached and loaded."""

import functools
import hashlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Protocol, TypeVar

import numba
from filelock import FileLock
from numba.extending import register_jitable

from fedmocha.core import losses
from fedmocha.core.errors import FedmochaError

Function = TypeVar("Function", bound=Callable[..., Any])


class Decorator(Protocol):
    def __call__(self, function: Function) -> Function: ...


_HERE = Path(__file__).parent
_LOADING = threading.Lock()
_entries: list[tuple[Any, list[tuple[Any, ...]]]] = []
_SCRIPT = f"import sys; sys.modules['scipy'] = None; from {__name__} import load; load()"
_COMPILE = [sys.executable, "-P", "-c", _SCRIPT]
_unwanted: list[str] = []

# These compile functions that only kernels call. Left unsaid, `fastmath` would be the caller's.
_inner: Callable[..., Decorator] = functools.partial(
    register_jitable, error_model="numpy", fastmath=False
)
kernel = _inner()
inlined = _inner(forceinline=True)
"""For whatever takes arrays: inlined, it is seen to need no reference counts (see `borrow`)."""
vectorised = _inner(fastmath={"reassoc", "contract"})
"""For a loop whose sums may be reordered."""


@_inner(forceinline=True, locals={"address": numba.types.voidptr})
def borrow(array: Any) -> Any:
    """A view with no reference count, whose upkeep would cost more than a short row's sums."""
    address = array.ctypes.data
    return numba.carray(address, array.shape, array.dtype)  # type: ignore[attr-defined]


def entry(*signatures: tuple[Any, ...]) -> Decorator:
    """Declare a function that Python calls, after `warm_up`, with one of these lists of types."""

    def declare(function: Function) -> Function:
        _entries.append((function, list(signatures)))
        return function

    return declare


def _version() -> str:
    """Differs between any two installations whose compiled kernels might."""
    sources = [*sorted(_HERE.glob("*.py")), _HERE.parent / "state.py", Path(losses.__file__)]
    text = ascii([numba.__version__, sys.version, _HERE, *map(Path.read_bytes, sources)])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def load() -> None:
    """Replace each entry by its compiled form, from the cache if that has it."""
    version = _version() if _entries else ""
    jit: Any = functools.partial(numba.njit, cache=True, nogil=True, error_model="numpy")
    while _entries:
        function, signatures = _entries[0]
        # Numba names cache files after the function, and notices changes only in its own file.
        function.__qualname__ = f"{function.__name__}_{version}"
        try:
            compiled = jit(signatures)(function)
        except (EOFError, UnpicklingError):
            jit(function).recompile()  # Empties a cache that a power cut left half written.
            compiled = jit(signatures)(function)
        function.__globals__[function.__name__] = compiled
        del _entries[0]


@functools.cache
def warm_up() -> None:
    """Load the kernels, which serve every loss and layout. The first time ever, compile them.

    One child process compiles for all who wait, and takes the compiler's memory away with it.
    """
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or _HERE / "__pycache__")
    done, lock = folder / f"kernels-{_version()}.done", folder / "kernels.lock"
    # Should any of this fail, `load` does the same work, and there its error shows.
    with suppress(OSError, subprocess.CalledProcessError):
        folder.mkdir(parents=True, exist_ok=True)
        lock.touch()  # On Windows, a lock that cannot be made would be waited for.
        with FileLock(lock):
            if not done.exists():
                subprocess.run(_COMPILE, stdin=subprocess.DEVNULL, capture_output=True, check=True)
                done.touch()
    try:
        with _LOADING, _hiding(_unwanted):
            load()
    except (OSError, RuntimeError) as error:
        raise FedmochaError(
            f"cannot keep the compiled solver ({error}): set NUMBA_CACHE_DIR to a writable folder"
        ) from error


def do_without_blas() -> None:
    """Numba imports SciPy's if it can: 17 MB and 0.2 s, which no kernel uses. For a process that
    is ours alone, since another's compiled code might."""
    _unwanted[:] = ["scipy.linalg.cython_blas"]


@contextmanager
def _hiding(modules: list[str]) -> Iterator[None]:
    hidden: dict[str, Any] = {name: None for name in modules if name not in sys.modules}
    sys.modules.update(hidden)
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
