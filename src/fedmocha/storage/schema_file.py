"""The fleet's schema as part of a stored model or checkpoint."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fedmocha.core.snapshot import Snapshot
from fedmocha.preprocessing.wellformed import check_schema
from fedmocha.protocol.outline import (
    LeftOut,
    Levels,
    Range,
    Schema,
    Sentinel,
    TimeColumn,
    Units,
    Vocabulary,
)

_ARRAYS = ("means", "spreads", "quantiles", "ranges")
_PARTS = {
    "text": Levels,
    "left_out": LeftOut,
    "sentinels": Sentinel,
    "times": TimeColumn,
    "prose": Vocabulary,
    "ranges": Range,
}


def pack_schema(schema: Schema) -> Snapshot:
    values = asdict(schema)
    return Snapshot(values, {name: values.pop(name) for name in _ARRAYS})


def unpack_schema(packed: Snapshot) -> Schema:
    fields = _thawed(packed.values)
    fields |= {name: packed.arrays[name] for name in _ARRAYS if name in packed.arrays}
    fields["units"] = unpack_units(fields.get("units"))
    schema = Schema(**fields)
    check_schema(schema)
    return schema


def unpack_units(values: Mapping[str, Any] | None) -> Units | None:
    return Units(**_thawed(values)) if values else None


def _thawed(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON's lists as the tuples that they were."""
    fields = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
    for name in _PARTS.keys() & fields.keys():
        fields[name] = tuple(_PARTS[name](**_thawed(each)) for each in fields[name])
    return fields
