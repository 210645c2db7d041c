"""The fleet's schema as part of a stored model or checkpoint."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fedmocha.core.snapshot import Snapshot
from fedmocha.preprocessing.wellformed import check_schema
from fedmocha.protocol.outline import (
    DeviceScaling,
    LeftOut,
    Levels,
    Outlook,
    Range,
    Schema,
    Sentinel,
    TimeColumn,
    Vocabulary,
)

_ARRAYS = ("means", "spreads", "quantiles", "ranges")
_STORED_AS = {"free_text": "prose", "rare_labels": "strays", "scaling": "units"}
_PARTS = {
    "text": Levels,
    "left_out": LeftOut,
    "sentinels": Sentinel,
    "times": TimeColumn,
    "free_text": Vocabulary,
    "ranges": Range,
}


def pack_schema(schema: Schema) -> Snapshot:
    values = {_STORED_AS.get(name, name): value for name, value in asdict(schema).items()}
    return Snapshot(values, {name: values.pop(name) for name in _ARRAYS})


def unpack_schema(packed: Snapshot) -> Schema:
    names = {stored: name for name, stored in _STORED_AS.items()}
    fields = _thawed({names.get(key, key): value for key, value in packed.values.items()})
    fields |= {name: packed.arrays[name] for name in _ARRAYS if name in packed.arrays}
    fields["scaling"] = unpack_scaling(fields.get("scaling"))
    fields["outlook"] = fields.get("outlook") and Outlook(**_thawed(fields["outlook"]))
    schema = Schema(**fields)
    check_schema(schema)
    return schema


def unpack_scaling(values: Mapping[str, Any] | None) -> DeviceScaling | None:
    return DeviceScaling(**_thawed(values)) if values else None


def _thawed(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON's lists as the tuples that they were."""
    fields = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
    for name in _PARTS.keys() & fields.keys():
        fields[name] = tuple(_PARTS[name](**_thawed(each)) for each in fields[name])
    return fields
