"""The paper's Human Activity Recognition data, from the UCI Machine Learning Repository."""

import http.client
import io
import urllib.request
import zlib
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from fedmocha.core.errors import FedmochaError, InputError

URL = (
    "https://archive.ics.uci.edu/static/public/240/human+activity+recognition+using+smartphones.zip"
)
CREDIT = (
    "Anguita, Ghio, Oneto, Parra and Reyes-Ortiz (2013), Human Activity Recognition Using "
    "Smartphones, UCI Machine Learning Repository"
)
_MOST_BYTES = 2**29  # Of the download and of each file in it; the real ones are under 70 MB.
_TIMEOUT = 60


def fetch_har(url: str = URL) -> dict[str, Any]:
    """`X`, `y` and `task`, with UCI's training and test subjects together."""
    if not url.lower().startswith(("https://", "http://")):
        raise InputError(f"{url} is not an http or https address")
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT) as response:
            download = _bounded(response)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise FedmochaError(f"cannot download {url}: {getattr(error, 'reason', error)}") from error
    try:
        return _unpack(ZipFile(download))
    except (BadZipFile, KeyError, ValueError, zlib.error) as error:
        raise FedmochaError(f"{url} is not UCI's archive of this data: {error}") from error


def _bounded(stream: Any) -> io.BytesIO:
    data = stream.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError(f"a file is larger than {_MOST_BYTES >> 20} MiB")
    return io.BytesIO(data)


def _unpack(archive: ZipFile) -> dict[str, Any]:
    # UCI wraps the original archive in another.
    if (inner := "UCI HAR Dataset.zip") in archive.namelist():
        archive = ZipFile(_bounded(archive.open(inner)))

    def load(name: str, dtype: type, ndmin: Any) -> Any:
        paths = (f"UCI HAR Dataset/{part}/{name}_{part}.txt" for part in ("train", "test"))
        return np.concatenate(
            [np.loadtxt(_bounded(archive.open(path)), dtype, ndmin=ndmin) for path in paths]
        )

    X, y, task = load("X", np.float32, 2), load("y", np.int8, 1), load("subject", np.int16, 1)
    if not len(X) == len(y) == len(task):
        raise ValueError("its files differ in length")
    order = np.argsort(task, kind="stable")
    return {"X": X[order], "y": y[order], "task": task[order]}
