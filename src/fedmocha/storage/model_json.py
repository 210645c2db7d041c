"""A model as plain JSON, in the format that docs/models.md describes."""

from typing import Any

from fedmocha.core.model import Model
from fedmocha.core.transform import Transform
from fedmocha.core.windows import parse_window

_NEWEST = {"wave", "spread", "buckets", "vector", "window"}


def to_json(model: Model, device: str | None = None) -> dict[str, Any]:
    """With `device`, nothing of any other device's model is included."""
    common = model.transform_of(device)
    devices = {name: _linear_part(model, name) for name in ((device,) if device else model.devices)}
    for name in () if device else model.units.keys() & devices.keys():
        devices[name] |= _features(model.transform_of(name))
    features = _features(common)
    if model.schema.window:
        window = parse_window(model.schema.window)
        features["window"] = window._asdict() | {"bands": window.bands}
    # An export that an older reader would score rightly keeps that reader's number.
    keys = {key for each in (*features["inputs"], *devices.values(), features) for key in each}
    own_inputs = any("inputs" in each for each in devices.values())
    version = 3 if keys & _NEWEST else 2 if "missing" in keys or own_inputs else 1
    return {
        "format": "fedmocha-model",
        "version": version,
        "loss": model.loss,
        "classes": list(model.schema.classes),
        **features,
        "default": _linear_part(model, device),
        "devices": devices,
    }


def _linear_part(model: Model, device: str | None) -> dict[str, Any]:
    coef, intercept = model.in_users_units(device)
    return {"coef": coef.tolist(), "intercept": intercept.tolist()}


def _features(transform: Transform) -> dict[str, Any]:
    inputs = [each for part in transform.parts for each in part.export()]
    if not transform.features.components:
        return {"inputs": inputs, "random_features": None}
    random_features = {
        "count": transform.features.components,
        "centre": transform.shift.tolist(),
        "frequencies": (transform.directions.T * transform.gain).tolist(),
    }
    return {"inputs": inputs, "random_features": random_features}
