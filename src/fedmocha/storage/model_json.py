"""A model as plain JSON, in the format that docs/models.md describes."""

from typing import Any

from fedmocha.core.model import Model
from fedmocha.core.table import column_names

_VERSION = 1


def to_json(model: Model, device: str | None = None) -> dict[str, Any]:
    """With `device`, nothing of any other device's model is included."""
    schema = model.schema
    names = column_names(schema.names, len(schema.means))
    inputs: list[dict[str, Any]] = [
        {"column": name, "fill": mean}
        for name, mean in zip(names, schema.means.tolist(), strict=True)
    ]
    inputs += [
        {"column": column.name, "equals": value}
        for column in schema.text
        for value in column.values
    ]
    chosen = model.devices if device is None else (device,)
    return {
        "format": "fedmocha-model",
        "version": _VERSION,
        "loss": model.loss,
        "classes": list(schema.classes),
        "inputs": inputs,
        "random_features": _random_features(model) if model.features.components else None,
        "default": _linear_part(model, device),
        "devices": {name: _linear_part(model, name) for name in chosen},
    }


def _linear_part(model: Model, device: str | None) -> dict[str, Any]:
    coef, intercept = model.in_users_units(model.weights_of(device))
    return {"coef": coef.tolist(), "intercept": intercept.tolist()}


def _random_features(model: Model) -> dict[str, Any]:
    transform = model.transform
    return {
        "count": model.features.components,
        "centre": transform.shift.tolist(),
        "frequencies": (transform.directions.T * transform.gain).tolist(),
    }
