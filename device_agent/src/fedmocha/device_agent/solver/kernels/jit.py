"""How kernels are compiled, cached and loaded."""

import functools
import hashlib
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from filelock import FileLock
from numba import njit
from numba.core.caching import FunctionCache

from fedmocha.core.errors import FedmochaError
from fedmocha.core.losses import Loss

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they go without numba's reference counts, which would cost more
# than a short row's arithmetic.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_entries: list[tuple[Any, tuple[Any, ...]]] = []

# Numba imports SciPy's BLAS if it can: 30 MB that no kernel uses.
_COMPILE = f"""
import sys
sys.modules["scipy"] = None
from {__name__} import attach_caches, compile_entries
attach_caches()
compile_entries()
"""


def _inner(function: Function, **options: Any) -> Function:
    options |= {**_OPTIONS, "no_cpython_wrapper": True}
    return cast(Function, njit(**options)(function))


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
    """Declare a function that Python calls, after `warm_up`, with exactly these types."""

    def declare(function: Function) -> Function:
        dispatcher: Any = njit(nogil=True, **_OPTIONS)(function)
        _entries.append((dispatcher, arguments))
        return cast(Function, dispatcher)

    return declare


@functools.cache
def _sources_digest() -> str:
    folder = Path(__file__).parent
    sources = [*sorted(folder.glob("*.py")), folder.parent / "state.py"]
    text = b"".join(source.read_bytes() for source in sources) + repr(Loss._fields).encode()
    return hashlib.sha256(text).hexdigest()


class _Cache(FunctionCache):
    """Numba's cache, with two changes."""

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        # Numba would notice a change only in the entry's own file.
        return super()._index_key(sig, codegen), _sources_digest()  # type: ignore[no-untyped-call]

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba would first import its whole compiler, and SciPy: a second and 50 MB.
        return self._load_overload(sig, target_context)  # type: ignore[no-untyped-call]

    def holds(self, sig: Any, codegen: Any) -> bool:
        return self._cache_file.load(self._index_key(sig, codegen)) is not None


def attach_caches() -> None:
    try:
        for dispatcher, _ in _entries:
            dispatcher._cache = _Cache(dispatcher.py_func)  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise FedmochaError(
            "there is nowhere to keep the compiled solver: set NUMBA_CACHE_DIR to a writable folder"
        ) from error


def compile_entries() -> None:
    """Compile or load each entry, and put its machine code in its dispatcher's place.

    The dispatcher's check of the arguments' types takes longer than most calls do.
    """
    for dispatcher, arguments in _entries:
        code = dispatcher.compile(arguments)
        setattr(sys.modules[dispatcher.py_func.__module__], dispatcher.__name__, code)


def _cached() -> bool:
    return all(each._cache.holds(types, each.targetctx.codegen()) for each, types in _entries)


@functools.cache
def warm_up() -> None:
    """Load the kernels, which serve every loss and layout. The first time ever, compile them.

    One child process compiles for all who wait, and takes the compiler's memory away with it.
    """
    attach_caches()
    if not _cached():
        with FileLock(Path(_entries[0][0]._cache.cache_path) / "compile.lock"):
            if not _cached():
                # Should the child fail, the same work is done below, where its error shows.
                command = [sys.executable, "-P", "-c", _COMPILE]
                subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    compile_entries()
