"""One classifier a device."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, column_or_1d

from fedmocha.core.arrays import Array
from fedmocha.core.columns import among, positions
from fedmocha.core.errors import InputError
from fedmocha.core.job import CLASSIFICATION_LOSSES
from fedmocha.core.words import listing
from fedmocha.data.table import Text
from fedmocha.estimators.base import WANTS_DEVICES, MultiTaskEstimator


class MultiTaskClassifier(ClassifierMixin, MultiTaskEstimator):  # type: ignore[misc]
    """A classifier for each device, all learned together.

    The keywords are the job options of `fedmocha run --help`, and `device_column`: the name (or,
    in an array, the position) of a column of X that stands in for `devices`. The classes are
    always the labels of y, so to learn one against the rest, fit `y == label`.

    After `fit`, the rows of `coef_`, `intercept_` and `omega_` follow `devices_`, and the last
    axis of `coef_` follows `features_`. A device that `fit` never saw gets the fleet's mean model.
    """

    __metadata_request__decision_function = WANTS_DEVICES
    __metadata_request__predict_proba = WANTS_DEVICES

    _losses = CLASSIFICATION_LOSSES

    def fit(self, X: Any, y: Any, devices: Any = None) -> Self:
        table, devices = self._rows(X, devices, reset=True)
        y = column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        if self.epsilon:
            classes, codes = _declared(table.declared_target.values, classes, codes)
        if len(classes) < 2:
            raise InputError(f"y has only one class: {listing(list(map(str, classes)))}")
        if self.positive is not None:
            _check_positive(self.positive, classes)
        # The fleet sees positions, so that it neither merges nor reorders Python's labels.
        target = Text(tuple(map(str, range(len(classes)))), codes)
        self._train(table, target, devices, positive=None)
        self.classes_ = classes[list(map(int, self.model_.schema.classes))]
        schema = replace(self.model_.schema, classes=tuple(map(str, self.classes_)))
        self.model_ = replace(self.model_, schema=schema)
        return self

    def decision_function(self, X: Any, devices: Any = None) -> Array:
        scores = self._scores(X, devices)
        return np.asarray(scores[0] if len(scores) == 1 else scores.T)

    def predict(self, X: Any, devices: Any = None) -> Any:
        scores = self._scores(X, devices)
        return self.model_.chosen(self.classes_, scores)

    @available_if(lambda self: not self.epsilon and self.loss in (None, "logistic", "softmax"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any, devices: Any = None) -> Array:
        scores = self._scores(X, devices)
        return self.model_.probabilities(scores).T

    def score(self, X: Any, y: Any, sample_weight: Any = None, devices: Any = None) -> float:
        """The share of rows that are right. One without a prediction is wrong."""
        scores = self._scores(X, devices)
        predicted, answered = self.classes_[self.model_.choices(scores)], ~np.isnan(scores[0])
        if answered.all():
            return float(accuracy_score(y, predicted, sample_weight=sample_weight))
        return float(np.average(answered & (predicted == column_or_1d(y)), weights=sample_weight))


def _check_positive(positive: Any, classes: Any) -> None:
    """scikit-learn's scorers compare `predict` with y itself, which has no label for "the rest"."""
    labels = list(map(str, classes))
    if not among([str(positive)], labels) and positive not in classes.tolist():
        raise InputError(f"positive={positive!r} is not among the labels of y, {listing(labels)}")
    if len(classes) > 2:
        raise InputError(
            f"y has {len(classes)} labels, so predictions of one against the rest could not be "
            f"scored against it: in place of `positive=`, fit and score with `y == {positive!r}`"
        )


def _declared(values: tuple[str, ...], seen: Any, codes: Any) -> tuple[Any, Any]:
    """In private training, which classes there are may not depend on the rows."""
    if seen.dtype == bool:
        return np.array([False, True]), seen[codes].astype(np.intp)
    where = positions(tuple(map(str, seen)), values)
    if (where < 0).any():
        raise InputError(
            "with `epsilon=`, `columns=` must list every class, as in {'label': {'values': [0, 1]}}"
        )
    if seen.dtype.kind in "iuf":
        return np.array(values, float).astype(seen.dtype), where[codes]
    named = dict(zip(where.tolist(), seen, strict=True))
    return np.array([named.get(i, each) for i, each in enumerate(values)]), where[codes]
