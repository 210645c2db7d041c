"""Hypothesis strategies for messages of any content, and for damage to their bytes."""

from dataclasses import fields, is_dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import UnionType
from typing import get_args, get_origin, get_type_hints

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from fedmocha import methods
from fedmocha.core.arrays import Array, Singles
from fedmocha.protos.v1 import device_pb2

PAYLOADS = {
    name: kind
    for file in sorted(Path(methods.__file__).parent.glob("*/messages.py"))
    for name, kind in vars(import_module(f"fedmocha.methods.{file.parent.name}.messages")).items()
    if is_dataclass(kind)
}
"""And their parts."""


def seeded(examples):
    """The same examples on every run, and no clock."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def hints_of(kind):
    hints = get_type_hints(kind)
    return {each.name: hints[each.name] for each in fields(kind)}


def payloads_of(envelope):
    """Of every method that the envelope has room for."""
    proto = device_pb2.DESCRIPTOR.message_types_by_name[envelope.__name__]
    names = (each.message_type.name for each in proto.oneofs_by_name["payload"].fields)
    return st.one_of(*(anything(PAYLOADS[name]) for name in names))


def anything(annotation):
    """Well-typed values, however senseless."""
    if annotation in (Singles, Array):
        dtype = np.float32 if annotation is Singles else np.float64
        return st.lists(st.floats(width=32), max_size=6).map(lambda xs: np.array(xs, dtype))
    if isinstance(annotation, UnionType):
        return st.one_of(*map(anything, get_args(annotation)))
    if get_origin(annotation) is tuple:
        return st.lists(anything(get_args(annotation)[0]), max_size=4).map(tuple)
    if is_dataclass(annotation):
        parts = (
            payloads_of(annotation) if name == "payload" else anything(hint)
            for name, hint in hints_of(annotation).items()
        )
        return st.builds(annotation, *parts)
    if annotation is int:
        return st.integers(0, 3) | st.integers(0, 2**31 - 1)
    return st.text(max_size=8) if annotation is str else st.from_type(annotation)


def _splice(position, removed, added, data):
    at = position % (len(data) + 1)
    return data[:at] + added + data[at + removed :]


def damage():
    """Functions that cut a frame short, or change or add bytes."""
    removed = st.sampled_from([0, 1, 4, 2**31])
    return st.builds(partial, st.just(_splice), st.integers(0, 999), removed, st.binary(max_size=4))


def damaged(frames):
    return st.builds(lambda frame, harm: harm(frame), frames, damage())


@st.composite
def tampering(draw, message):
    """Functions that make one field senseless, or its numbers wild at their right length."""
    name, annotation = draw(st.sampled_from(list(hints_of(type(message)).items())))
    if hasattr(message, "payload") and draw(st.booleans()):
        name = "payload"
    if name == "payload" or is_dataclass(annotation):
        change = draw(tampering(getattr(message, name)))
    elif annotation in (Singles, Array) and draw(st.booleans()):
        wild = draw(st.sampled_from([np.nan, np.inf, -np.inf, 3e38, -1.0, 0.0]))
        change = partial(np.full_like, fill_value=wild)
    else:
        value = draw(anything(annotation))
        return lambda message: replace(message, **{name: value})
    return lambda message: replace(message, **{name: change(getattr(message, name))})
