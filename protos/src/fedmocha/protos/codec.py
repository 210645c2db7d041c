"""Messages to bytes and back, by one mapping that is read off the dataclasses' annotations.

A decoded array may be a read-only view of the bytes that arrived.
"""

import re
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from types import UnionType
from typing import Any, cast, get_args, get_origin, get_type_hints

import numpy as np
from google.protobuf.message import DecodeError

from fedmocha.core.arrays import Array, Packed, Singles
from fedmocha.core.errors import FedmochaError, PeerError
from fedmocha.core.limits import MAX_FEATURES, MAX_MESSAGE_BYTES
from fedmocha.protocol.messages import Downlink, Payload, Uplink
from fedmocha.protos.packing import pack, unpack
from fedmocha.protos.v1 import device_pb2

PING = device_pb2.Downlink(ping=device_pb2.Ping()).SerializeToString()
"""The same bytes in both directions. Drivers deal with it: no state machine ever sees one."""

_Convert = Callable[[Any], Any]
_ELEMENTS: dict[Any, np.dtype[Any]] = {Singles: np.dtype("<f4"), Array: np.dtype("<f8")}
_SCALARS = (bool, int, float, str, bytes)


def _converters(annotation: Any) -> tuple[_Convert | None, _Convert | None]:
    """How a value is written into a protobuf field and read back; None where it goes as it is."""
    if annotation in _SCALARS:
        return None, None
    if annotation == Packed:
        return pack, unpack
    if annotation in _ELEMENTS:
        element = _ELEMENTS[annotation]
        empty = np.frombuffer(b"", element)
        return (
            lambda array: array.astype(element, copy=False).tobytes(),
            lambda data: np.frombuffer(data, element) if data else empty,
        )
    if isinstance(annotation, UnionType):
        return _converters(get_args(annotation)[0])
    if get_origin(annotation) is tuple:
        write, read = _converters(get_args(annotation)[0])
        if write is None or read is None:
            return None, lambda items: tuple(_bounded(items))
        return lambda items: list(map(write, items)), lambda items: tuple(
            map(read, _bounded(items))
        )
    layout = _layout(annotation)
    return layout.write, layout.read


def _bounded(items: Any) -> Any:
    if len(items) > MAX_FEATURES:
        raise ValueError(f"a list has {len(items):,} items, and the limit is {MAX_FEATURES:,}")
    return items


class _Fields:
    """The fields of one dataclass, which a protobuf message has under the same names."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        hints = get_type_hints(kind, include_extras=True)
        names = [each.name for each in fields(kind)]
        self._is_envelope = "payload" in names
        self._fields = [
            (name, isinstance(hints[name], UnionType), *_converters(hints[name]))
            for name in names
            if name != "payload"
        ]

    def write(self, message: Any) -> dict[str, Any]:
        values = {}
        for name, _, write, _ in self._fields:
            value = getattr(message, name)
            if value is not None:
                values[name] = value if write is None else write(value)
        if self._is_envelope and message.payload is not None:
            kind: type = type(message.payload)
            values[_field_name(kind)] = _layout(kind).write(message.payload)
        return values

    def read(self, proto: Any) -> Any:
        values = {"payload": _read_payload(proto)} if self._is_envelope else {}
        for name, optional, _, read in self._fields:
            if optional and not proto.HasField(name):
                values[name] = None
            else:
                values[name] = getattr(proto, name) if read is None else read(getattr(proto, name))
        return self._kind(**values)


def _read_payload(envelope: Any) -> Any:
    """None for one of a method that this process does not have, which its receiver refuses."""
    if (field := envelope.WhichOneof("payload")) is None:
        return None
    payload = getattr(envelope, field)
    kind: type | None = Payload.kinds.get(payload.DESCRIPTOR.name)
    return kind and _layout(kind).read(payload)


@cache
def _field_name(kind: type) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind.__name__).lower()


_layout = cache(_Fields)
_ENVELOPES: dict[type, tuple[Any, str, _Fields]] = {
    kind: (envelope, _field_name(kind), _layout(kind))
    for envelope, kinds in ((device_pb2.Uplink, Uplink), (device_pb2.Downlink, Downlink))
    for kind in get_args(kinds)
}
_LAYOUTS = {field: layout for _, field, layout in _ENVELOPES.values()}


def encode(message: Uplink | Downlink) -> bytes:
    envelope, field, layout = _ENVELOPES[type(message)]
    data: bytes = envelope(**{field: layout.write(message)}).SerializeToString()
    if len(data) > MAX_MESSAGE_BYTES:
        raise FedmochaError(
            f"one {field} takes {len(data) / 2**20:,.0f} MiB, and the limit for a message is "
            f"{MAX_MESSAGE_BYTES // 2**20} MiB: use fewer features, classes or folds"
        )
    return data


def _decode(envelope: Any, data: bytes) -> Any:
    try:
        proto = envelope.FromString(data)
        field = proto.WhichOneof("kind")
        if field not in _LAYOUTS:
            raise PeerError("a message is of no kind that this version of fedmocha knows")
        return _LAYOUTS[field].read(getattr(proto, field))
    except (DecodeError, ValueError) as error:
        raise PeerError(f"a message is malformed: {error}") from error


def decode_uplink(data: bytes) -> Uplink:
    return cast("Uplink", _decode(device_pb2.Uplink, data))


def decode_downlink(data: bytes) -> Downlink:
    return cast("Downlink", _decode(device_pb2.Downlink, data))
