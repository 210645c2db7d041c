"""Running out of memory, as one line with advice."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from fedmocha.core.errors import FedmochaError

_ADVICE = (
    "free some or raise its limit, or use fewer rows, columns, `components=` or `processes=`; "
    "a given `lam=` needs less than tuning"
)
OUT_OF_MEMORY = f"out of memory: {_ADVICE}"
PERHAPS_MEMORY = f"perhaps for lack of memory: {_ADVICE}"
# How a library that cannot be loaded says it, and a thread that gets no stack.
_SIGNS = ("failed to map segment", "cannot map zero-fill pages", "can't start new thread")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Libraries raise errors of their own over it, so those behind this one count too."""
    if error is None or isinstance(error, FedmochaError):
        return False
    return (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or any(sign in str(error) for sign in _SIGNS)
        or is_out_of_memory(error.__context__)
    )


@contextmanager
def memory_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise FedmochaError(OUT_OF_MEMORY) from error
        raise
