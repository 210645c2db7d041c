"""One regression a device."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import assert_all_finite, column_or_1d

from fedmocha.core.arrays import Array
from fedmocha.core.errors import InputError
from fedmocha.core.job import REGRESSION_LOSSES
from fedmocha.estimators.base import MultiTaskEstimator


class MultiTaskRegressor(RegressorMixin, MultiTaskEstimator):  # type: ignore[misc]
    """A regression for each device, all learned together.

    The keywords and the fitted attributes are those of `MultiTaskClassifier`.
    """

    _losses = REGRESSION_LOSSES

    def fit(self, X: Any, y: Any, devices: Any = None) -> Self:
        if self.positive is not None:
            raise InputError("positive is for MultiTaskClassifier")
        table, devices = self._rows(X, devices, reset=True)
        y = column_or_1d(y, dtype=np.float64, warn=True)
        assert_all_finite(y, input_name="y")
        self._train(table, y, devices, loss=self.loss or "squared")
        return self

    def predict(self, X: Any, devices: Any = None) -> Array:
        return np.asarray(self._scores(X, devices)[0])

    def score(self, X: Any, y: Any, sample_weight: Any = None, devices: Any = None) -> float:
        """R² over all the rows. One without a prediction counts as if it had the mean of `y`."""
        predicted = self.predict(X, devices)
        if (empty := np.isnan(predicted)).any():
            predicted[empty] = np.average(column_or_1d(y), weights=sample_weight)
        return float(r2_score(y, predicted, sample_weight=sample_weight))
