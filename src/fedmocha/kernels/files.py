"""Where the kernels' source and libraries lie. The build runs this too, with nothing installed."""

import hashlib
from pathlib import Path

SOURCE, BUILT = Path(__file__).with_name("source"), Path(__file__).with_name("built")
MODULE = "compiled"
PORTABLE, AVX2 = "portable", "avx2"


def sources() -> list[Path]:
    return sorted(SOURCE.glob("[a-z]*.py"))


def library_name(instructions: str) -> str:
    """It has a digest of the source, so a library of any other source is never found."""
    source = b"".join(path.read_bytes() for path in sources())
    return f"{instructions}-{hashlib.sha256(source).hexdigest()[:16]}.so"
