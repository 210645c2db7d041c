"""A model as plain JSON, in the format that docs/models.md describes."""

from typing import Any

import numpy as np

from fedmocha.core.forest import ROOT, TreeModel
from fedmocha.core.model import Model
from fedmocha.core.transform import Transform
from fedmocha.core.windows import parse_window

_NEWEST = {"wave", "spread", "buckets", "vector", "window", "trees", "ranks"}


def to_json(model: Model, device: str | None = None) -> dict[str, Any]:
    """With `device`, nothing of any other device's model is included."""
    common = model.transform_of(device)
    devices = {name: _own_part(model, name) for name in ((device,) if device else model.devices)}
    for name in () if device else model.units.keys() & devices.keys():
        if model.units[name].columns or model.units[name].sentinels:
            devices[name] |= _features(model, model.transform_of(name))
    features = _features(model, common)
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
        **({"privacy": model.privacy} if model.privacy else {}),
        "classes": list(model.schema.classes),
        **features,
        "default": _own_part(model, device),
        "devices": devices,
    }


def _own_part(model: Model, device: str | None) -> dict[str, Any]:
    if isinstance(model, TreeModel):
        transform = model.transform_of(device)
        weights = model.weights_of(device).astype(np.float64) / transform.target_gain
        start = weights[:, -1] + transform.target_centre
        return {"values": weights[:, :-1].tolist(), "start": start.tolist()}
    coef, intercept = model.of_inputs(device)
    return {"coef": coef.tolist(), "intercept": intercept.tolist()}


def _features(model: Model, transform: Transform) -> dict[str, Any]:
    inputs = [each for part in transform.parts for each in part.export()]
    if isinstance(model, TreeModel):
        return {"inputs": inputs, "trees": _trees(model, transform)}
    if not transform.features.components:
        return {"inputs": inputs, "random_features": None}
    random_features = {
        "count": transform.features.components,
        "centre": transform.shift.tolist(),
        "frequencies": (transform.directions.T * transform.gain).tolist(),
    }
    return {"inputs": inputs, "random_features": random_features}


def _trees(model: TreeModel, transform: Transform) -> list[list[list[float]]]:
    grid, counts = model.grid, np.frombuffer(model.grid.counts, np.uint8).astype(np.intp)
    columns = np.repeat(np.array(grid.columns, np.intp), counts)
    thresholds = grid.thresholds / transform.factor[columns] + transform.shift[columns]
    firsts = (counts.cumsum() - counts).tolist()
    trees: list[list[list[float]]] = []
    for parent, threshold, column in model.leaves.tolist():
        if parent == ROOT:
            trees.append([])
        else:
            trees[-1].append([parent, grid.columns[column], thresholds[firsts[column] + threshold]])
    return trees
