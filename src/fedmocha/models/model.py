"""A trained fleet's models, and what they say about new rows."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedmocha.core.arrays import Array, Indices, Singles
from fedmocha.core.columns import among, positions, without
from fedmocha.core.errors import InputError
from fedmocha.core.job import Option
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.losses import log_probabilities, make_loss
from fedmocha.core.metrics import choices
from fedmocha.core.relationships import Relationships
from fedmocha.core.words import listing, quote
from fedmocha.data.table import Table, column_names
from fedmocha.models.other_units import FEWEST_CELLS
from fedmocha.models.row_checks import RowChecks, scaling_without_checks, without_checks
from fedmocha.preprocessing.cleaning import level_counts
from fedmocha.preprocessing.guards import never_negative
from fedmocha.preprocessing.rows import Rows
from fedmocha.preprocessing.schema import lacking
from fedmocha.preprocessing.summary import as_labels
from fedmocha.preprocessing.transform import Transform
from fedmocha.preprocessing.windows import blended, has_slopes, scoring_windows
from fedmocha.protocol.messages import Setup
from fedmocha.protocol.outline import DeviceScaling, Features, Schema

_NEVER = -1e6  # The score of a class that a model does not know.


class Basis(NamedTuple):
    """What a device's own model rests on. The next one is judged by how much of that it has."""

    rows: int = 0
    fleet_rows: int = 0
    fleet_devices: int = 0
    terms: int = 0
    """As its `EvaluateRequest` had them; 0 if that is not known."""
    settled: bool = True


def check_share(share: float) -> None:
    """Of the true values, that an interval is to hold."""
    Option(float, "", above=0, below=1).check("`interval=`", share)


@dataclass(frozen=True, eq=False)
class Model:
    devices: tuple[str, ...]
    weights: Array
    """Devices × outputs × weights, for the design matrix."""
    schema: Schema
    features: Features
    loss: str
    loss_width: float
    weighting: str
    balanced: bool
    adaptation: Array
    """For each output, the τ with which a newcomer refines the fleet's mean model."""
    relationships: Relationships | None = None
    directions: Singles | None = None
    """The random features' directions, if stored. Otherwise they follow from the seed."""
    scaling: Mapping[str, DeviceScaling] = field(default_factory=dict)
    """The per-device scaling, for the devices that do not use the fleet's."""
    privacy: str = ""
    """After private training: `released` if it is made of noisy sums alone and may be published,
    or `finished` if it was then fitted to a device's rows, and is not private."""
    pads: bool = False
    """Whether it scores streams as the models of 0.2 do: a stretch that is too short is repeated
    until it fills a window, and each row gets the scores of the nearest window."""
    basis: Basis | None = None
    """Of a device's own copy."""
    spreads: Mapping[str, float] = field(default_factory=dict)
    """Of a tuned quantity: each device's RMSE on held-out rows, and under "" a newcomer's. A
    forecast has only that, in units of each history's spread."""
    earlier: "tuple[Model, ...]" = ()
    """Of earlier trainings, for the devices that still use those. They may have other columns and
    be of another kind. Such a device's `weights` here only stand in for its own."""

    def of(self, device: str | None) -> "Model":
        """This model or, for a device that uses an earlier one, that."""
        return self._earlier_of.get(device or "", self)

    @cached_property
    def _earlier_of(self) -> "dict[str, Model]":
        return {name: model for model in self.earlier for name in model.devices}

    def generations(self) -> "list[Model]":
        """Newest first, each with just the devices that use it."""
        newest = replace(self, earlier=()).without(self._earlier_of.keys())
        return [newest, *self.earlier] if newest else list(self.earlier)

    def beside(self, earlier: "Sequence[Model]") -> Self:
        """With these for the devices that they have. Any that it lacks come after its own."""
        if not earlier:
            return self
        names = tuple(n for model in earlier for n in model.devices if n not in self.positions)
        means = np.repeat(self._mean[None], len(names), axis=0).astype(self.weights.dtype)
        weights = np.concatenate([self.weights, means])
        return replace(self, devices=self.devices + names, weights=weights, earlier=tuple(earlier))

    def _as_own_scores(self, other: "Model", scores: Array, unknown: float = _NEVER) -> Array:
        """The other model's scores, or any part of them, for the classes that this one has."""
        classes = self.schema.classes
        if other.schema.classes == classes:
            return scores
        if len(scores) == 1:
            scores = np.concatenate([-scores, scores]) / (2 if self.loss == "softmax" else 1)
        scores = np.concatenate([scores, np.full_like(scores[:1], unknown)])
        scores = scores[positions(classes, other.schema.classes)]
        return scores if len(classes) > 2 else scores[1:] - scores[:1]

    @cached_property
    def transform(self) -> Transform:
        return Transform(self.schema, self.features, self.directions)

    def transform_of(self, device: str | None) -> Transform:
        if device is None or device not in self.scaling:
            return self.transform
        schema = replace(self.schema, scaling=self.scaling[device])
        return Transform(schema, self.features, self.directions)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """What `coef` multiplies: the user's columns, or an rbf model's random features."""
        count = self.features.components
        if not count:
            return self.transform.input_names()
        pairs = range((count + 1) // 2)
        return tuple(f"{wave}{i}" for wave in ("cos", "sin") for i in pairs)[:count]

    @property
    def coef(self) -> Array:
        """Devices × features, or devices × classes × features for more than two classes."""
        return _drop_single_output(self._everyones[0])

    @property
    def intercept(self) -> Array:
        return _drop_single_output(self._everyones[1])

    @property
    def target_kind(self) -> str:
        return "classes" if self.schema.classes else "numbers"

    @property
    def has_coef(self) -> bool:
        return self.features.scale != "rank"

    def in_users_units(self, device: str | None) -> tuple[Array, Array]:
        """A device's coefficients and intercepts, with the scaling folded in."""
        self._check_coef()
        return self.of_inputs(device)

    def of_inputs(self, device: str | None) -> tuple[Array, Array]:
        """A device's coefficients and intercepts for an export's inputs, which may be ranks."""
        return _unscaled(self.weights_of(device), self.transform_of(device))

    def _check_coef(self) -> None:
        if not self.has_coef:
            raise InputError(
                "a model of trees or ranks has no coefficients: predict with it, or export it"
            )

    @cached_property
    def _everyones(self) -> tuple[Array, Array]:
        self._check_coef()
        coef, intercept = _unscaled(self.weights, self.transform)
        for name in self.scaling.keys() & self.positions.keys():
            coef[self.positions[name]], intercept[self.positions[name]] = self.in_users_units(name)
        for device, model in self._earlier_of.items():
            # Where these features can express its model, that takes the stand-in's place.
            if model.has_coef and not (model.features.components or self.features.components):
                places = positions(model.feature_names, self.feature_names)
                if (places >= 0).all():
                    (own, level), row = model.in_users_units(device), self.positions[device]
                    coef[row], intercept[row] = 0, self._as_own_scores(model, level)
                    coef[row][:, places] = self._as_own_scores(model, own, unknown=0)
        return coef, intercept

    def weights_of(self, device: str | None) -> Array:
        """Outputs × weights of one device or, for None, of the fleet's mean model."""
        if device is None:
            return self._mean
        if device not in self.positions:
            raise InputError(
                f"the model has no device {quote(device)}: it has {listing(self.devices)}"
            )
        return np.asarray(self.weights[self.positions[device]])

    def scores(self, table: Table, device: str | None = None) -> Array:
        """Outputs × rows. For a regression these are the predictions. They are NaN for the rows of
        a stream's stretch that is too short for a window."""
        if (own := self.of(device)) is not self:
            return self._as_own_scores(own, own.scores(table, device))
        weights, transform = self.weights_of(device), self.transform_of(device)
        if self.schema.window and not table.window:
            return self._stream_scores(table, device)
        self.check_columns(table)
        if (table.sparse or transform.sparse) and not self.features.components:
            scores = self.score_rows(transform.rows(table, None), weights)
        else:
            scores, rows = np.empty((len(weights), len(table))), np.arange(len(table))
            for place, _ in table.blocks(rows, transform.size):
                scores[:, place] = self.score_rows(transform.rows(table, rows[place]), weights)
        scores = scores / transform.target_gain + transform.target_centre
        return np.maximum(scores, 0) if never_negative(transform.schema) else scores

    def interval(self, predicted: Array, device: str | None, share: float) -> Array:
        """Two rows: the ends between which that share of the true values should lie."""
        check_share(share)
        model = self.of(device)
        if model.schema.classes:
            raise InputError("intervals are for a quantity, and this model has classes")
        if (spread := model.spreads.get(device or "", model.spreads.get(""))) is None:
            raise InputError(
                "intervals come from the rows that tuning holds out, and this model has no such "
                "errors: train it again, without `lam=` or `epsilon=`"
            )
        ends = predicted + np.array([[-1], [1]]) * spread * NormalDist().inv_cdf((1 + share) / 2)
        floor = 0 if never_negative(model.transform_of(device).schema) else -np.inf
        return np.asarray(np.maximum(ends, floor))

    def _stream_scores(self, table: Table, device: str | None) -> Array:
        # A fleet that began under 0.2 goes on as it did. Private windows never have slopes.
        pad = self.pads or not (has_slopes(self.schema) or self.privacy)
        windows, places = scoring_windows(table, self.transform_of(device).schema, pad=pad)
        if not len(windows):
            return np.full((self.weights.shape[1], len(table)), np.nan)
        return blended(self.scores(windows, device), places)

    @property
    def degrees_of_freedom(self) -> float:
        """Roughly, how many rows one device's model can learn by heart."""
        return float(self.weights[0].size)

    def is_like(self, other: "Model") -> bool:
        """Whether they are of one stage of training, and differ only in their devices' weights."""
        return other.schema is self.schema

    def score_rows(self, rows: Rows, weights: Array) -> Array:
        return rows.scores(weights)

    def scores_by_device(self, table: Table, rows: Mapping[str, Indices]) -> Array:
        """Score each device's rows with its own model, and a stranger's with the fleet's."""
        scores = np.empty((self.weights.shape[1], len(table)))
        for name, own in rows.items():
            scores[:, own] = self.scores(table.take(own), name if name in self.positions else None)
        return scores

    def check_rows(self, table: Table, device: str | None = None) -> Counter[str]:
        """Refuse a column in other units, or a stream at another rate. Returns how many of each
        column's cells are wild, which `scores` takes for empty."""
        if self.of(device).schema.outlook:  # Each forecast is in its own history's units.
            return Counter()
        return self.of(device).checks_of(device).check(table)

    def checks_of(self, device: str | None) -> RowChecks:
        owner = device if device in self.scaling else None
        if owner not in self._checks:
            self._checks[owner] = RowChecks(self.transform_of(owner).schema)
        return self._checks[owner]

    @cached_property
    def _checks(self) -> dict[str | None, RowChecks]:
        return {}

    def check_rows_by_device(self, table: Table, rows: Mapping[str, Indices]) -> Counter[str]:
        """`check_rows` for each device. Devices with too few rows to judge are judged together."""
        wild: Counter[str] = Counter()
        few = []
        for name, own in rows.items():
            usual = name not in self.scaling and name not in self._earlier_of
            if len(own) < FEWEST_CELLS and usual and not self.schema.window:
                few.append(own)
            else:
                prefix = f"{table.source}: " if table.source else ""
                source = f"{prefix}on {quote(name)}"
                wild += self.check_rows(replace(table.take(own), source=source), name)
        return wild + self.check_rows(table.take(np.concatenate(few))) if few else wild

    @cached_property
    def as_is(self) -> Self:
        """The same model, for which no cell is wild and no column or rate is refused."""
        scaling = {name: scaling_without_checks(each) for name, each in self.scaling.items()}
        earlier = tuple(model.as_is for model in self.earlier)
        return replace(self, schema=without_checks(self.schema), scaling=scaling, earlier=earlier)

    def check_columns(self, table: Table) -> None:
        """Refuse rows without a column that every device had."""
        schema = self.schema
        if (table.names or ()) == schema.names and not (
            schema.text or schema.times or schema.free_text
        ):
            return
        present = [*column_names(table.names, table.numbers.shape[1]), *table.text]
        if missing := without(lacking(schema, present), schema.optional):
            raise table.error(f"its columns differ from the fleet's: it lacks {listing(missing)}")

    def check_labels(self, table: Table) -> None:
        """Refuse rows to learn from whose labels the fleet never saw. Among rows of its classes, a
        label of too few rows for a class is let pass, and they count as unlabelled."""
        classes = self.schema.classes
        if not classes or self.schema.positive is not None:
            return
        counts = level_counts(as_labels(table.target))
        unknown = without(list(counts), classes + self.schema.rare_labels)
        if among(list(counts), classes):
            unknown = [label for label in unknown if counts[label] >= FEWEST_ROWS]
        if unknown:
            raise table.error(
                f"it has the labels {listing(unknown)}, and the model's are {listing(classes)}"
            )

    def choices(self, scores: Array) -> Indices:
        """Each row's class, as a position in `schema.classes`."""
        return choices(scores)

    def labels(self, scores: Array) -> list[str | None]:
        return list(self.chosen(np.array(self.schema.classes), scores).tolist())

    def chosen(self, classes: NDArray[Any], scores: Array) -> NDArray[Any]:
        """Each row's class, out of the caller's spelling of them. A row without scores has None."""
        chosen: NDArray[Any] = classes[self.choices(scores)]
        if self.schema.window and (empty := np.isnan(scores[0])).any():
            chosen = chosen.astype(object)
            chosen[empty] = None
        return chosen

    @property
    def has_probabilities(self) -> bool:
        """The scores of a released private model have no natural size."""
        return self.loss in ("logistic", "softmax") and self.privacy != "released"

    def probabilities(self, scores: Array) -> Array:
        """Classes × rows, summing to 1."""
        loss = make_loss(self.loss, self.loss_width)
        if not self.schema.window:
            return np.exp(log_probabilities(loss, scores))
        chances = np.exp(log_probabilities(loss, np.nan_to_num(scores)))
        return np.where(np.isnan(scores[0]), np.nan, chances)

    def without(self, names: Set[str]) -> "Model | None":
        """The model without these devices; None if no other is left."""
        if self.earlier:
            left = [rest for each in self.generations() if (rest := each.without(names))]
            return left[0].beside(left[1:]) if left else None
        if not (rows := [row for row, name in enumerate(self.devices) if name not in names]):
            return None
        return replace(
            self,
            devices=tuple(self.devices[row] for row in rows),
            weights=self.weights[rows],
            scaling={name: each for name, each in self.scaling.items() if name not in names},
            spreads={name: each for name, each in self.spreads.items() if name not in names},
            relationships=self.relationships and self.relationships.without(names),
        )

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.devices)}

    @cached_property
    def _mean(self) -> Array:
        return np.asarray(self.weights.mean(axis=0))


def model_terms(schema: Schema, setup: Setup) -> dict[str, Any]:
    """The fields of a `Model` that its stage determines."""
    names = ("features", "loss", "loss_width", "weighting", "balanced")
    return {"schema": schema} | {name: getattr(setup, name) for name in names}


def _unscaled(weights: Array, transform: Transform) -> tuple[Array, Array]:
    weights = weights / transform.target_gain
    coef, intercept = weights[..., :-1], weights[..., -1] + transform.target_centre
    if transform.features.components:
        return coef, intercept
    coef = coef * transform.factor
    return coef, intercept - coef @ transform.shift


def _drop_single_output(values: Array) -> Array:
    return values[:, 0] if values.shape[1] == 1 else values
