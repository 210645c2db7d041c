"""Which columns matter to the fleet, and where one device departs from it."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

import numpy as np

from fedmocha.coordinator.results.run import Run
from fedmocha.core.arrays import Array, Indices
from fedmocha.models.forest import ROOT, TreeModel
from fedmocha.models.model import Model
from fedmocha.protos.v1.status_pb2 import ColumnEffect

_FOR_THE_FLEET = 12
_FOR_A_DEVICE = 5
# Models that differ by less than this share of the greatest effect differ by rounding.
_SAME = 1e-4
_NO_WORDS: Mapping[str, str] = MappingProxyType({})


def why_none(run: Run, model: Model | None) -> str:
    """Empty if it can be told which columns matter."""
    if "columns" not in run.report.panels:
        return "This method's weights are too noisy to tell."
    if model is None:
        return "No model was written." if run.is_over else "There is no model yet."
    if isinstance(model, TreeModel):
        return "" if len(model.leaves) > len(model.roots) else "No tree has a split."
    if type(model) is not Model:
        return "This model is not linear, so it has no weight for each column."
    if model.features.components:
        return "An rbf model weighs random features, so it has no weight for each column."
    return ""


def weigh(model: Model, words: Mapping[str, str] = _NO_WORDS) -> "Effects | Splits":
    """`words` are those behind the names of a text's hashes."""
    model = model.generations()[0] if model.earlier else model
    return Splits(model, words) if isinstance(model, TreeModel) else Effects(model, words)


class Effects:
    """Weights in standard deviations of their columns, so that one compares with another."""

    def __init__(self, model: Model, words: Mapping[str, str]) -> None:
        self._model, self._names, self._words = model, _names(model, words), words
        weights, spreads = model.weights[..., :-1], model.schema.spreads
        # A device may learn its target in a scale of its own.
        scalings = map(model.scaling.get, model.devices)
        self._gains = np.array([each.target_gain if each else 1.0 for each in scalings])
        if (self._gains != 1).any():
            weights = weights / self._gains[:, None, None]
        self._scaling = np.ones(weights.shape[-1])
        self._as_they_came = model.features.scale in ("none", "center")
        if self._as_they_came:
            self._scaling[: len(spreads)] = spreads
        self._mean = weights.mean(axis=0) * self._scaling
        self._squares = np.einsum("dof,dof->of", weights, weights) / len(weights) * self._scaling**2
        self._least = _SAME * np.sqrt(self._squares.max(initial=0))

    @property
    def note(self) -> str:
        schema = self._model.schema
        unknown = self._as_they_came and len(schema.spreads) < len(schema.means)
        step = "one unit" if unknown else "one standard deviation"
        step += " of a column's rank" if self._model.features.scale == "rank" else " of a column"
        has_indicators = len(self._names) > len(schema.means)
        cause = f"{step}, or the presence of a value," if has_indicators else step
        target = "a class's score" if schema.classes else "the prediction"
        note = f"What {cause} adds to {target}. Columns that move together share their weight."
        if len(self._names) > _FOR_THE_FLEET:
            note += f" The weightiest {_FOR_THE_FLEET} of {len(self._names):,}."
        return note + _about_words(self._model, self._words)

    def of_fleet(self) -> list[ColumnEffect]:
        """By their size on each device, so that a column counts even where devices disagree."""
        return [self._effect(*place) for place in _greatest(self._squares, _FOR_THE_FLEET)]

    def departures(self, device: str) -> list[ColumnEffect]:
        if device not in self._model.positions:
            return []
        own = self._model.weights_of(device)[:, :-1] * self._scaling
        own = own / self._gains[self._model.positions[device]]
        distances = np.abs(own - self._mean)
        places = _greatest(distances, _FOR_A_DEVICE)
        return [self._effect(*at, own[at]) for at in places if distances[at] > self._least]

    def _effect(self, output: int, column: int, own: float | None = None) -> ColumnEffect:
        classes, mean = self._model.schema.classes, self._mean[output, column]
        return ColumnEffect(
            name=self._names[column],
            # With one output, the score is the last class's.
            label=classes[output - len(self._mean)] if classes else "",
            effect=mean,
            spread=max(self._squares[output, column] - mean**2, 0) ** 0.5,
            own=own,
        )


class Splits:
    """How often a forest splits on each column."""

    def __init__(self, model: TreeModel, words: Mapping[str, str]) -> None:
        self._names, splits = _names(model, words), model.leaves[model.leaves["parent"] != ROOT]
        columns = np.array(model.bin_edges.columns)[splits["column"]]
        self._shares = np.bincount(columns, minlength=1) / max(len(splits), 1)
        self.note = (
            f"Each column's share of the forest's {len(splits):,} splits. One with many different "
            f"values has more chances to be split on.{_about_words(model, words)}"
        )

    def of_fleet(self) -> list[ColumnEffect]:
        return [
            ColumnEffect(name=self._names[column], split_share=self._shares[column])
            for _, column in _greatest(self._shares[None], _FOR_THE_FLEET)
            if self._shares[column]
        ]

    def departures(self, device: str) -> list[ColumnEffect]:
        """Every device has the same splits."""
        return []


def _names(model: Model, words: Mapping[str, str]) -> Sequence[str]:
    if not words:
        return model.feature_names
    return [
        f"{name.rpartition('#')[0]}: {words[name]}" if name in words else name
        for name in model.feature_names
    ]


def _about_words(model: Model, words: Mapping[str, str]) -> str:
    if not model.schema.free_text:
        return ""
    if words:
        return " A word stands for all that begin with the same five letters."
    example = f"{model.schema.free_text[0].name}#123"
    return (
        f" A name such as {example} is a word's hash: the words themselves stay on the devices. "
        "Only the report of a `run` or `simulate` has them."
    )


def _greatest(sizes: Array, most: int) -> list[tuple[int, int]]:
    """Places in outputs × columns, with each column at its greatest output only."""
    peaks = sizes.max(axis=0)
    columns: Indices = np.arange(len(peaks))
    if len(peaks) > most:
        columns = np.argpartition(-peaks, most)[:most]
    return [(int(sizes[:, i].argmax()), int(i)) for i in sorted(columns, key=lambda i: -peaks[i])]
