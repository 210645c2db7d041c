"""The settings to go back to, if those of a retraining turn out worse."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from fedmocha.core.snapshot import Snapshot, nest, unnest
from fedmocha.protocol.outline import DeviceScaling, Schema
from fedmocha.storage.schema_file import pack_schema, unpack_scaling, unpack_schema

_PLAIN = ("plan", "notes", "challenged")


@dataclass(frozen=True)
class Fallback:
    schema: Schema
    scaling: dict[str, DeviceScaling]
    plan: dict[str, Any]
    notes: list[str]
    challenged: bool = True
    """The verdict is still to come. If not, the fleet has gone back, and is fitting these again."""

    def without(self, name: str) -> Self:
        scaling = {device: each for device, each in self.scaling.items() if device != name}
        return replace(self, scaling=scaling)

    def snapshot(self) -> Snapshot:
        schema, values = pack_schema(self.schema), {name: getattr(self, name) for name in _PLAIN}
        values["units"] = {name: asdict(each) for name, each in self.scaling.items()}
        return Snapshot(values | {"schema": schema.values}, nest("schema", schema.arrays))

    @classmethod
    def restore(cls, saved: Snapshot) -> Self:
        values = saved.values
        schema = unpack_schema(Snapshot(values["schema"], unnest("schema", saved.arrays)))
        scaling = {n: own for n, each in values["units"].items() if (own := unpack_scaling(each))}
        plain = {name: values[name] for name in _PLAIN if name in values}
        return cls(schema, scaling, **plain)
