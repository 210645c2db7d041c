"""`model.npz`: arrays that NumPy alone can score with, and what fedmocha needs to read it back."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np

from fedmocha.core.errors import InputError, PeerError
from fedmocha.core.relationships import Relationships
from fedmocha.core.snapshot import Snapshot, nest, unnest
from fedmocha.models.forest import (
    TreeModel,
    check_bin_edges,
    pack_bin_edges,
    read_trees,
    unpack_bin_edges,
)
from fedmocha.models.model import Basis, Model
from fedmocha.preprocessing.schema import outputs
from fedmocha.protocol.outline import Features
from fedmocha.storage.archive import read_archive, write_archive
from fedmocha.storage.schema_file import pack_schema, unpack_scaling, unpack_schema

_KIND = "model"
_VERSION = 3
_SETTINGS = ("loss", "loss_width", "weighting", "balanced")


def write_model(path: Path, model: Model) -> None:
    write_archive(Path(path), _KIND, _VERSION, pack_model(model))


def pack_model(model: Model) -> Snapshot:
    schema = pack_schema(model.schema)
    arrays: dict[str, Any] = {
        "devices": np.array(model.devices, np.str_),
        "features": np.array(model.feature_names, np.str_),
        "classes": np.array(model.schema.classes, np.str_),
        "weights": model.weights,
        "freedom": model.adaptation,
        **schema.arrays,
    }
    if isinstance(model, TreeModel):
        arrays |= pack_bin_edges(model.bin_edges) | {"leaves": model.leaves, "shared": model.shared}
        arrays["pull"] = np.array(model.shrinkage)
    if model.privacy:
        arrays["privacy"] = np.array(model.privacy)
    if model.has_coef:
        arrays |= {"coef": model.coef, "intercept": model.intercept}
    if model.features.components:
        arrays["directions"] = model.transform.directions
    if model.relationships is not None:
        arrays |= model.relationships.to_arrays()
    values = {name: getattr(model, name) for name in _SETTINGS}
    values |= {"schema": schema.values, "features": asdict(model.features)}
    values["pads"], values["spreads"] = model.pads, dict(model.spreads)
    values["units"] = {name: asdict(scaling) for name, scaling in model.scaling.items()}
    values["basis"], values["earlier"] = model.basis, []
    for number, earlier in enumerate(map(pack_model, model.earlier)):
        values["earlier"].append(earlier.values)
        arrays |= nest(f"earlier{number}", earlier.arrays)
    return Snapshot(values, arrays)


def model_path(path: Path) -> Path:
    """A `model.npz` may be named by its folder."""
    return path / "model.npz" if path.is_dir() else path


def read_model(path: Path) -> Model:
    stored = read_archive(Path(path), _KIND, _VERSION)
    try:
        return unpack_model(stored)
    except (KeyError, TypeError, ValueError, PeerError) as error:
        raise InputError(f"{path} is damaged, or is not a fedmocha model") from error


def unpack_model(packed: Snapshot) -> Model:
    values, arrays = packed.values, packed.arrays
    schema = unpack_schema(Snapshot(values["schema"], arrays))
    related = any(name.startswith("omega") for name in arrays)
    scaling = {name: unpack_scaling(own) for name, own in values.get("units", {}).items()}
    model = Model(
        devices=tuple(arrays["devices"].tolist()),
        weights=arrays["weights"],
        schema=schema,
        features=Features(**values["features"]),
        adaptation=arrays["freedom"],
        relationships=Relationships.from_arrays(arrays) if related else None,
        directions=arrays.get("directions"),
        privacy=str(arrays.get("privacy", "")),
        pads=bool(schema.window) and values.get("pads", True),
        scaling={name: own for name, own in scaling.items() if own is not None},
        spreads=values.get("spreads", {}),
        basis=Basis(*values["basis"]) if values.get("basis") else None,
        earlier=tuple(
            unpack_model(Snapshot(earlier, unnest(f"earlier{number}", arrays)))
            for number, earlier in enumerate(values.get("earlier", ()))
        ),
        **{name: values[name] for name in _SETTINGS},
    )
    size = model.transform.size
    if "leaves" in arrays:
        model = _with_trees(model, arrays)
        size = len(model.leaves) + 1
    if model.weights.shape != (len(model.devices), outputs(schema), size):
        raise ValueError("the weights do not fit the schema")
    return model


def _with_trees(model: Model, arrays: dict[str, Any]) -> TreeModel:
    bin_edges, shared = unpack_bin_edges(arrays), arrays["shared"]
    check_bin_edges(bin_edges, model.transform.size - 1)
    leaves = read_trees(arrays["leaves"].tobytes(), bin_edges, len(arrays["leaves"]))
    if shared.shape not in ((count, outputs(model.schema)) for count in (0, len(leaves))):
        raise ValueError("the fleet's values do not fit the trees")
    common = {each.name: getattr(model, each.name) for each in fields(model)}
    return TreeModel(
        **common, bin_edges=bin_edges, leaves=leaves, shared=shared, shrinkage=float(arrays["pull"])
    )
