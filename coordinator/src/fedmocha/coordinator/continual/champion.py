"""The old models, which stay in use while new ones train. Nothing else keeps any."""

from dataclasses import dataclass, replace
from typing import Any, Self

from fedmocha.core.snapshot import Snapshot, nest, unnest
from fedmocha.models.model import Model
from fedmocha.storage.model_file import pack_model, unpack_model

_STORED = ("plan", "notes", "challenged", "facts")


@dataclass(frozen=True)
class Champion:
    model: Model
    """It has the schema, and the devices' scaling."""
    plan: dict[str, Any] | None
    """To go back to if the new models lose; None while its own stage is still the one under way."""
    notes: list[str]
    challenged: bool = True
    """The new models have to beat it. If not, they need only be delivered."""
    facts: dict[str, Any] | None = None
    """What the result says of it, if its strategy has retired it."""

    def without(self, name: str) -> Self | None:
        model = self.model.without({name})
        return replace(self, model=model) if model else None

    def snapshot(self) -> Snapshot:
        model = pack_model(self.model)
        values = {name: getattr(self, name) for name in _STORED}
        return Snapshot(values | {"model": model.values}, nest("model", model.arrays))

    @classmethod
    def restore(cls, saved: Snapshot) -> Self:
        model = unpack_model(Snapshot(saved.values["model"], unnest("model", saved.arrays)))
        return cls(model, **{name: saved.values[name] for name in _STORED if name in saved.values})
