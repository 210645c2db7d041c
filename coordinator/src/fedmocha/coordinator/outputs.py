"""The files that a run leaves in its folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedmocha.coordinator.machine import Coordinator
from fedmocha.core.model import Model
from fedmocha.storage.atomic import replacing
from fedmocha.storage.model_file import write_model

# Indenting takes Python's slow encoder, and nobody reads a larger fleet's result by eye.
_MOST_DEVICES_INDENTED = 1_000


@dataclass(frozen=True)
class Outputs:
    """Shares nothing with the coordinator, so that another thread may write it."""

    result: dict[str, Any]
    model: Model | None
    history: dict[str, Any]

    def write(self, folder: Path) -> None:
        """The result goes last, so whoever reads `converged` finds the model that it is about."""
        if self.model is not None:
            write_model(folder / "model.npz", self.model)
        indent = 2 if len(self.result["devices"]) <= _MOST_DEVICES_INDENTED else None
        for name, text in (
            ("history.json", json.dumps(self.history)),
            ("result.json", json.dumps(self.result, indent=indent)),
        ):
            with replacing(folder / name) as file:
                file.write(f"{text}\n".encode())


def collect(coordinator: Coordinator) -> Outputs:
    return Outputs(coordinator.result(), coordinator.model(), coordinator.history.to_json())
