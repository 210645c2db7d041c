"""A model as plain JSON, in the format that docs/models.md describes."""

from typing import Any

from fedmocha.core.model import Model
from fedmocha.core.table import column_names
from fedmocha.core.transform import Transform


def to_json(model: Model, device: str | None = None) -> dict[str, Any]:
    """With `device`, nothing of any other device's model is included."""
    common = model.transform_of(device)
    devices = {name: _linear_part(model, name) for name in ((device,) if device else model.devices)}
    for name in () if device else model.units.keys() & devices.keys():
        devices[name] |= _features(model.transform_of(name))
    # An export that a reader of version 1 would score rightly keeps that number.
    plain = not common.sentinels and not any("inputs" in each for each in devices.values())
    return {
        "format": "fedmocha-model",
        "version": 1 if plain else 2,
        "loss": model.loss,
        "classes": list(model.schema.classes),
        **_features(common),
        "default": _linear_part(model, device),
        "devices": devices,
    }


def _linear_part(model: Model, device: str | None) -> dict[str, Any]:
    coef, intercept = model.in_users_units(device)
    return {"coef": coef.tolist(), "intercept": intercept.tolist()}


def _features(transform: Transform) -> dict[str, Any]:
    schema = transform.schema
    names = column_names(schema.names, len(schema.means))
    inputs: list[dict[str, Any]] = [
        {"column": name, "fill": mean}
        for name, mean in zip(names, transform.means.tolist(), strict=True)
    ]
    for column, value in transform.sentinels:
        inputs[column].setdefault("missing", []).append(value)
    inputs += [
        {"column": column.name, "equals": value}
        for column in schema.text
        for value in column.values
    ]
    if not transform.features.components:
        return {"inputs": inputs, "random_features": None}
    random_features = {
        "count": transform.features.components,
        "centre": transform.shift.tolist(),
        "frequencies": (transform.directions.T * transform.gain).tolist(),
    }
    return {"inputs": inputs, "random_features": random_features}
