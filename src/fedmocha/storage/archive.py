"""A `Snapshot` as one `.npz` file that names its kind and its format's version."""

import json
import zlib
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from fedmocha.core.errors import InputError
from fedmocha.core.snapshot import Snapshot
from fedmocha.storage.atomic import replacing, spare_of


def write_archive(
    path: Path, kind: str, version: int, snapshot: Snapshot, *, private: bool = False
) -> None:
    header = json.dumps({"kind": kind, "version": version, "values": snapshot.values})
    with replacing(path, private=private) as file:
        # The header goes last, so that damage which hides any entry hides it too.
        np.savez(file, allow_pickle=False, **snapshot.arrays, fedmocha=np.bytes_(header.encode()))


def read_archive(path: Path, kind: str, version: int) -> Snapshot:
    """Read a file of this `kind` whose format is at `version` or an earlier one."""
    try:
        return _read(path, kind, version)
    except InputError:
        if not (path.exists() and spare_of(path).exists()):
            raise
    return _read(spare_of(path), kind, version)


def _read(path: Path, kind: str, version: int) -> Snapshot:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            # NumPy would trust a damaged shape, and stop reading short of the checksum.
            if archive.zip is None or archive.zip.testzip() is not None:
                raise BadZipFile
            arrays = dict(archive)
        header = json.loads(arrays.pop("fedmocha").item())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (BadZipFile, EOFError, KeyError, RuntimeError, ValueError, zlib.error) as error:
        raise InputError(f"{path} is damaged, or is not a fedmocha {kind}") from error
    if header["kind"] != kind:
        raise InputError(f"{path} is a fedmocha {header['kind']}, not a {kind}")
    if header["version"] not in range(1, version + 1):
        raise InputError(
            f"{path} has format version {header['version']}, and this fedmocha reads up to "
            f"version {version}: upgrade fedmocha"
        )
    return Snapshot(header["values"], arrays)
