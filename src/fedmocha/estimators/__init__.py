"""Multi-task models with scikit-learn's interface, trained by the fleet's own logic in-process."""

from fedmocha.estimators.classifier import MultiTaskClassifier
from fedmocha.estimators.regressor import MultiTaskRegressor

__all__ = ["MultiTaskClassifier", "MultiTaskRegressor"]
