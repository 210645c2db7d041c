"""The agreement and the models that stand until new ones have earned their place."""

from dataclasses import dataclass, replace
from typing import Any, Self

from fedmocha.core.snapshot import Snapshot, nest, unnest
from fedmocha.models.model import Model
from fedmocha.storage.model_file import pack_model, unpack_model


@dataclass(frozen=True)
class Champion:
    model: Model
    """It has the schema, and the devices' units."""
    plan: dict[str, Any]
    notes: list[str]
    challenged: bool = True
    """False once it has won, and is only being fitted to the newest rows."""

    def without(self, name: str) -> Self | None:
        model = self.model.without({name})
        return replace(self, model=model) if model else None

    def snapshot(self) -> Snapshot:
        model = pack_model(self.model)
        values = {"plan": self.plan, "notes": self.notes, "challenged": self.challenged}
        return Snapshot(values | {"model": model.values}, nest("model", model.arrays))

    @classmethod
    def restore(cls, saved: Snapshot) -> Self:
        model = unpack_model(Snapshot(saved.values["model"], unnest("model", saved.arrays)))
        return cls(model, *(saved.values[name] for name in ("plan", "notes", "challenged")))
