"""What `flower.secure` has left for a peer's process."""

import os
from pathlib import Path


def certificates():
    """The authority's, the server's and the server's key; None without TLS."""
    if folder := os.environ.get("CERTIFICATES"):
        names = ("authority.pem", "server.pem", "server.key")
        return tuple(Path(folder, name).read_bytes() for name in names)
    return None
