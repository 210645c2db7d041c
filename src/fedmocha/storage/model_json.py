"""A model as plain JSON, in the format that docs/models.md describes."""

from typing import Any

import numpy as np

from fedmocha.core.columns import among
from fedmocha.models.forest import ROOT, TreeModel
from fedmocha.models.model import Model
from fedmocha.preprocessing.guards import (
    column_limits,
    never_negative,
    sampling_steps,
    sentinels_of,
)
from fedmocha.preprocessing.schema import numeric_sources
from fedmocha.preprocessing.transform import Transform
from fedmocha.preprocessing.windows import has_slopes, parse_window
from fedmocha.protocol.outline import Schema

_SINCE_VERSION_3 = {"wave", "spread", "buckets", "vector", "window", "trees", "ranks"}
_OF_A_TRAINING = ("loss", "classes", "inputs", "window", "trees", "random_features")
_WORD_BUCKETS = 2**20  # The buckets for runs of letters come after these.


def to_json(model: Model, device: str | None = None) -> dict[str, Any]:
    """With `device`, nothing of any other device's model is included."""
    model = model.of(device)
    features = _features(model, model.transform_of(device))
    devices = {name: _own_part(model, name) for name in ((device,) if device else model.devices)}
    for name, own in model.scaling.items():
        has_own_inputs = own.columns or own.sentinels or own.ranges or own.times or own.step
        if has_own_inputs and not device and name in devices:
            devices[name] |= _features(model, model.transform_of(name))
    version = _version(model, features, devices)
    for earlier in () if device else model.earlier:
        for name in earlier.devices:
            whole, version = to_json(earlier, name), 4
            # None stands in the way of what only the newer model has.
            devices[name] = dict.fromkeys(features) | whole["default"]
            devices[name] |= {key: whole[key] for key in _OF_A_TRAINING if key in whole}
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


def _version(model: Model, features: dict[str, Any], devices: dict[str, dict[str, Any]]) -> int:
    """An export that an older reader would score rightly keeps that reader's number. Ranges and
    signs raise none, since a reader that passes over them does as well as it always has."""
    inputs = [each for part in (features, *devices.values()) for each in part.get("inputs", ())]
    keys = {key for each in (*inputs, features) for key in each}
    letters = any(bucket >= _WORD_BUCKETS for each in inputs for bucket in each.get("buckets", ()))
    if has_slopes(model.schema) or letters or "zones" in keys:
        return 4
    if keys & _SINCE_VERSION_3:
        return 3
    own = (model.scaling[name] for name, each in devices.items() if "inputs" in each)
    return 2 if "missing" in keys or any(scaling.columns for scaling in own) else 1


def _own_part(model: Model, device: str | None) -> dict[str, Any]:
    transform = model.transform_of(device)
    sign = {"never_negative": True} if never_negative(transform.schema) else {}
    if isinstance(model, TreeModel):
        weights = model.weights_of(device).astype(np.float64) / transform.target_gain
        start = weights[:, -1] + transform.target_centre
        return {"values": weights[:, :-1].tolist(), "start": start.tolist(), **sign}
    coef, intercept = model.of_inputs(device)
    return {"coef": coef.tolist(), "intercept": intercept.tolist(), **sign}


def _features(model: Model, transform: Transform) -> dict[str, Any]:
    found: dict[str, Any] = {"inputs": [each for part in transform.parts for each in part.export()]}
    if model.schema.window:
        found["window"] = _window(transform.schema)
    if isinstance(model, TreeModel):
        return found | {"trees": _trees(model, transform)}
    if not transform.features.components:
        return found | {"random_features": None}
    random_features = {
        "count": transform.features.components,
        "centre": transform.shift.tolist(),
        "frequencies": (transform.directions.T * transform.gain).tolist(),
    }
    return found | {"random_features": random_features}


def _window(schema: Schema) -> dict[str, Any]:
    window, names = parse_window(schema.window), numeric_sources(schema)
    channels: dict[str, dict[str, Any]] = {name: {} for name in names}
    if limits := column_limits(schema):
        for name, *ends in zip(names, limits.low.tolist(), limits.high.tolist(), strict=True):
            channels[name]["range"] = [end if np.isfinite(end) else None for end in ends]
    for code in sentinels_of(schema):
        for name in among(names, [code.name]):
            channels[name].setdefault("missing", []).append(code.value)
    steps = list(sampling_steps(schema))
    return window._asdict() | {"bands": window.bands, "steps": steps, "channels": channels}


def _trees(model: TreeModel, transform: Transform) -> list[list[list[float]]]:
    bin_edges = model.bin_edges
    counts = np.frombuffer(bin_edges.counts, np.uint8).astype(np.intp)
    columns = np.repeat(np.array(bin_edges.columns, np.intp), counts)
    thresholds = bin_edges.thresholds / transform.factor[columns] + transform.shift[columns]
    firsts = (counts.cumsum() - counts).tolist()
    trees: list[list[list[float]]] = []
    for parent, threshold, column in model.leaves.tolist():
        if parent == ROOT:
            trees.append([])
        else:
            edge = thresholds[firsts[column] + threshold]
            trees[-1].append([parent, bin_edges.columns[column], edge])
    return trees
