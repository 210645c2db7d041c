"""A file is saved though a reader has it open, which on Windows bars replacing it."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from fedmocha.core.errors import FedmochaError
from fedmocha.core.snapshot import Snapshot
from fedmocha.storage import atomic
from fedmocha.storage.archive import read_archive, write_archive


def save(path, size):
    write_archive(path, "model", 1, Snapshot({}, {"w": np.arange(size)}))


def size_of(path):
    return len(read_archive(path, "model", 1).arrays["w"])


@pytest.fixture
def held(tmp_path, monkeypatch):
    """Other systems are made to refuse as Windows does."""
    save(path := tmp_path / "model.npz", 5000)
    monkeypatch.setattr(atomic, "_PATIENCE_SECONDS", 0.05)
    replace = Path.replace

    def refusing(source, target):
        if target == path:
            error = PermissionError(13, "Access is denied")
            error.winerror = 5
            raise error
        return replace(source, target)

    if sys.platform != "win32":
        monkeypatch.setattr(Path, "replace", refusing)
    with path.open("rb"):
        yield path


@pytest.mark.parametrize("size", [3, 9000])
def test_it_is_saved(held, size):
    save(held, size)
    assert size_of(held) == size and list(held.parent.iterdir()) == [held]


def test_a_failure_in_the_middle_loses_nothing(held, monkeypatch):
    def half(whole, file):
        file.write(whole.read(200))
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(FedmochaError, match="No space"):
        patch.setattr(shutil, "copyfileobj", half)
        save(held, 7)
    assert size_of(held) == 7
    save(held, 8)
    assert size_of(held) == 8 and list(held.parent.iterdir()) == [held]
