"""Copying single files to and from a container, which need not be running."""

import io
import tarfile
import time
from pathlib import PurePosixPath

from docker.errors import NotFound
from docker.models.containers import Container

from fedmocha.fleet import layout


def put_file(container: Container, path: PurePosixPath, content: bytes) -> None:
    entry = tarfile.TarInfo(path.name)
    entry.size, entry.mode, entry.mtime = len(content), 0o400, int(time.time())
    entry.uid = entry.gid = layout.USER
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(entry, io.BytesIO(content))
    container.put_archive(str(path.parent), packed.getvalue())


def get_file(container: Container, path: PurePosixPath) -> bytes | None:
    """None where there is no such file."""
    try:
        chunks, _ = container.get_archive(str(path))
    except NotFound:
        return None
    with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
        file = archive.extractfile(path.name)
        return file.read() if file else None
