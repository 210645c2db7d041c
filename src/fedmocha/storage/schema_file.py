"""The fleet's schema as part of a stored model or checkpoint."""

from dataclasses import asdict
from typing import Any

from fedmocha.core.messages import Levels, Schema
from fedmocha.core.schema import check_schema
from fedmocha.core.snapshot import Snapshot

_ARRAYS = ("means", "spreads")


def pack_schema(schema: Schema) -> Snapshot:
    values = asdict(schema)
    return Snapshot(values, {name: values.pop(name) for name in _ARRAYS})


def unpack_schema(packed: Snapshot) -> Schema:
    fields: dict[str, Any] = {name: packed.arrays[name] for name in _ARRAYS}
    fields |= {k: tuple(v) if isinstance(v, list) else v for k, v in packed.values.items()}
    fields["text"] = tuple(Levels(each["name"], tuple(each["values"])) for each in fields["text"])
    schema = Schema(**fields)
    check_schema(schema)
    return schema
