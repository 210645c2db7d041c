"""Messages as the plain values that JSON holds.

protobuf's own `json_format` writes 64-bit numbers as strings and drops unknown fields, where
scripts want numbers and null, and it is several times slower.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

_Convert = Callable[[Any], Any]


def plain(message: Message) -> dict[str, Any]:
    """Every field under its own name, with None for one that is absent or not finite."""
    return {
        name: None if optional and not message.HasField(name) else convert(getattr(message, name))
        for name, optional, convert in _fields(message.DESCRIPTOR)
    }


@cache
def _fields(message: Descriptor) -> list[tuple[str, bool, _Convert]]:
    return [(field.name, field.has_presence, _converter(field)) for field in message.fields]


def _converter(field: FieldDescriptor) -> _Convert:
    if field.message_type and field.message_type.GetOptions().map_entry:
        return lambda entries: dict(sorted(entries.items()))
    convert: _Convert = plain if field.message_type else _scalar
    return (lambda values: list(map(convert, values))) if field.is_repeated else convert


def _scalar(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value
