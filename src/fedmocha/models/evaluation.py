"""How a stored model does on labelled rows, beside one constant answer for each device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.columns import positions
from fedmocha.core.errors import InputError
from fedmocha.core.metrics import score
from fedmocha.core.words import listing
from fedmocha.data.table import Table, Text
from fedmocha.models.forecasting import evaluate_forecasts
from fedmocha.models.model import Model
from fedmocha.preprocessing.cleaning import with_targets
from fedmocha.preprocessing.summary import as_labels

_MEANS = ("error", "naive_error", "balanced_error", "auc", "log_loss")
_COUNTS = ("rows", "positives", "found", "unknown_labels", "wild_targets", "unanswered")
_LEAST_CHANCE = 1e-15


def evaluate(model: Model, table: Table, device: str | None, *, as_is: bool) -> dict[str, Any]:
    """One device's figures, of the answers that `predict` gives. Rows without a label count for
    nothing, though a stream's windows are made of them too."""
    if model.schema.outlook:
        return evaluate_forecasts(model, table, device)
    scores = model.scores(table, device)
    labelled = _labelled(table)
    if not len(labelled):
        return {"rows": 0}
    sound = labelled if as_is else _with_sound_targets(model, table, labelled)
    rows = sound[~np.isnan(scores[0, sound])]
    figures = {"rows": len(rows), "wild_targets": len(labelled) - len(sound)}
    figures["unanswered"] = len(sound) - len(rows)
    if not len(rows):
        return figures
    if model.schema.classes:
        return figures | _of_classes(model, scores[:, rows], as_labels(table.target[rows]))
    if isinstance(table.target, Text):
        raise table.error("its target is words, and the model's is a quantity")
    actual = np.asarray(table.target[rows], np.float64)
    error = score(scores[:, rows], actual[None], classes=False).error
    return figures | {"error": error, "naive_error": float(actual.std())}


def of_the_fleet(model: Model, devices: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Measures are means over the devices that have them, as in `result.json`."""

    def known(name: str) -> list[Any]:
        return [each[name] for each in devices.values() if each.get(name) is not None]

    counts = {name: sum(known(name)) if known(name) else None for name in _COUNTS}
    if not counts["rows"]:
        where = f" in a stretch as long as a window of {model.schema.window}"
        raise InputError(f"there is no labelled row{where if counts['unanswered'] else ''}")
    if counts["unknown_labels"] == counts["rows"]:
        raise InputError(f"no row has any of the model's labels, {listing(model.schema.classes)}")
    return {
        **{name: fmean(known(name)) if known(name) else None for name in _MEANS},
        **counts,
        "classes": list(model.schema.classes),
        "devices": [
            {"name": name} | dict.fromkeys(_MEANS + _COUNTS) | dict(each)
            for name, each in devices.items()
        ],
    }


def _labelled(table: Table) -> Indices:
    target = table.target
    return np.flatnonzero(target.codes >= 0 if isinstance(target, Text) else ~np.isnan(target))


def _with_sound_targets(model: Model, table: Table, rows: Indices) -> Indices:
    """Those that training would keep: a code such as -9999 is nothing to be judged by."""
    bare = replace(table.take(rows), places=rows)
    places = with_targets(bare, model.target_kind).places
    assert places is not None
    return places


def _of_classes(model: Model, scores: Array, labels: Text) -> dict[str, Any]:
    """A label that the model does not know is always a mistake."""
    classes = model.schema.classes
    actual, chosen = _places_among(classes, model.schema.positive, labels), model.choices(scores)
    known = actual >= 0
    commonest = np.bincount(np.where(known, actual, len(classes) + labels.codes)).max()
    figures: dict[str, Any] = {
        "error": float(np.mean(actual != chosen)),
        "naive_error": float(1 - commonest / len(actual)),
        "unknown_labels": int(np.sum(~known)),
    }
    if len(classes) == 2:
        figures |= {"positives": int(np.sum(actual == 1)), "found": int(chosen[actual == 1].sum())}
    if not known.any():
        return figures
    scores, actual = scores[:, known], actual[known]
    if model.has_probabilities:
        chances = model.probabilities(scores)
        right = chances[actual, np.arange(len(actual))]
        figures["log_loss"] = float(-np.log(np.maximum(right, _LEAST_CHANCE)).mean())
        # A class's score under the softmax ranks rows only beside the other classes'.
        scores = chances if model.loss == "softmax" and len(scores) > 1 else scores
    members = actual == np.arange(len(classes))[-len(scores) :, None]
    ranking = score(scores, np.where(members, 1.0, -1.0), classes=True)
    return figures | {"balanced_error": ranking.balanced_error, "auc": ranking.auc}


def _places_among(classes: Sequence[str], positive: str | None, labels: Text) -> Indices:
    """Each row's class, or -1. Under `positive=`, every other label is the first class."""
    if positive is None:
        return np.asarray(positions(labels.levels, classes)[labels.codes])
    return np.asarray(positions(labels.levels, classes[1:])[labels.codes] + 1)
