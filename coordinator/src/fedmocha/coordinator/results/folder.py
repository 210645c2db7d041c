"""The files that a run leaves in its folder."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedmocha.coordinator.results.erasure import erase
from fedmocha.coordinator.results.run import Run
from fedmocha.core.errors import FedmochaError
from fedmocha.models.model import Model
from fedmocha.storage.atomic import replacing
from fedmocha.storage.model_file import write_model

EARLIER_RUN = "earlier-run"
"""The subfolder that keeps the last run's results until the one that replaces it has finished."""
_MODEL, _HISTORY, _RESULT = _FILES = ("model.npz", "history.json", "result.json")
# Indenting takes Python's slow encoder, and nobody reads a larger fleet's result by eye.
_MOST_DEVICES_INDENTED = 1_000
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outputs:
    """Shares nothing with the coordinator, so that another thread may write it."""

    result: dict[str, Any]
    model: Model | None
    history: dict[str, Any]

    def write(self, folder: Path) -> None:
        """The result goes last, so whoever reads `converged` finds the model that it is about."""
        if self.model is None:
            (folder / _MODEL).unlink(missing_ok=True)
        else:
            write_model(folder / _MODEL, self.model)
        indent = 2 if len(self.result["devices"]) <= _MOST_DEVICES_INDENTED else None
        for name, text in (
            (_HISTORY, json.dumps(self.history)),
            (_RESULT, json.dumps(self.result, indent=indent)),
        ):
            with replacing(folder / name) as file:
                file.writelines([text.encode(), b"\n"])


class ResultFolder:
    """Holds the files of one run, and nothing of a device that is left out."""

    def __init__(self, path: Path, resumed: Run | None = None) -> None:
        """`resumed` is a service's run, whose results must keep step with its state."""
        self._path, self._earlier = path, path / EARLIER_RUN
        self._patient = resumed is None
        self._erased: set[str] = set()
        self._foreign: tuple[str, ...] = _FILES
        """What an earlier run may have left here."""
        if resumed is not None and resumed.phase != "waiting":
            stale = (path / _MODEL).exists() and resumed.model() is None
            self._foreign = (_MODEL,) if stale else ()

    def update(self, outputs: Outputs) -> None:
        devices = outputs.result["devices"]
        left_out = {device["name"] for device in devices if device["standing"] == "left-out"}
        try:
            if not self._waits(outputs):
                self._write(outputs)
            if left_out - self._erased:
                erase(self._path, left_out)
                erase(self._earlier, left_out)
        except OSError as error:
            raise FedmochaError(f"cannot write {error.filename}: {error.strerror}") from error
        self._erased = left_out

    def _waits(self, outputs: Outputs) -> bool:
        """A run that cannot be resumed leaves the last one's files alone until it has a model."""
        phase = outputs.result["phase"]
        if not (self._patient and self._foreign) or outputs.model or phase == "finished":
            return False
        return phase == "waiting" or (self._path / _RESULT).exists()

    def _write(self, outputs: Outputs) -> None:
        done = outputs.model is not None and outputs.result["phase"] == "finished"
        if self._foreign and self._set_aside() and not done:
            _log.info("the earlier results are in %s until this run has finished", self._earlier)
        outputs.write(self._path)
        if done and self._earlier.exists():
            for name in (*_FILES, "report.html"):
                (self._earlier / name).unlink(missing_ok=True)
            with suppress(OSError):
                self._earlier.rmdir()

    def _set_aside(self) -> bool:
        # Where some are set aside already, those here are of a run that never finished.
        keep = (self._path / _MODEL).exists() and not (self._earlier / _MODEL).exists()
        if keep:
            self._earlier.mkdir(exist_ok=True)
        for name in (*self._foreign, "report.html"):
            if keep:
                (self._earlier / name).unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    (self._path / name).rename(self._earlier / name)
            else:
                (self._path / name).unlink(missing_ok=True)
        self._foreign = ()
        return keep
