"""What the classifier and the regressor share: their inputs, the fit, and scoring by device."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from fedmocha.core.arrays import Array
from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.figures import count
from fedmocha.data.table import Declaration, Table, Text
from fedmocha.estimators.options import Keywords, job_of
from fedmocha.models.forest import TreeModel
from fedmocha.models.model import Model
from fedmocha.models.row_checks import wild_note
from fedmocha.preprocessing.kinds.text import with_free_text_declared
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.tables.arrays import column_of, table_of
from fedmocha.tables.declarations import private_columns
from fedmocha.tables.fleet import rows_by_device, split_table

WANTS_DEVICES = {"devices": True}
_NUMBERS = {
    "accept_sparse": "csr",
    "dtype": [np.float64, np.float32],
    "ensure_all_finite": "allow-nan",
}


class MultiTaskEstimator(Keywords, BaseEstimator):  # type: ignore[misc]
    # With metadata routing on, `devices` reaches these methods without being asked for.
    __metadata_request__fit = WANTS_DEVICES
    __metadata_request__predict = WANTS_DEVICES
    __metadata_request__score = WANTS_DEVICES

    _losses: ClassVar[tuple[str, ...]]
    model_: Model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    @property
    def omega_(self) -> Array | None:
        """Ω, which is devices × devices, and so is formed only when asked for."""
        check_is_fitted(self)
        relationships = self.model_.relationships
        return None if relationships is None else relationships.dense()

    def _train(self, table: Table, target: Any, devices: Any, **fixed: Any) -> None:
        if self.loss not in (None, *self._losses):
            raise InputError(f"loss must be one of {', '.join(self._losses)}, not {self.loss!r}")
        # Python's types have said already whether the target is classes.
        kind = Declaration("category" if isinstance(target, Text) else None)
        if self.epsilon and isinstance(target, Text):
            kind = replace(kind, values=tuple(target.levels))
        elif self.epsilon:
            kind = table.declared_target
        target = table_of(table.numbers, target, "", table.names, table.text).target
        table = replace(table, target=target, declared_target=kind)
        devices = np.zeros(len(table), int) if devices is None else np.ravel(devices)
        groups = rows_by_device(column_of(devices, "devices", len(table), "", names=True))
        if self.window is not None:
            fixed["window"] = str(self.window)
        job = job_of(self, list(groups), **fixed)
        tables = split_table(table, groups)
        tables = tables if self.epsilon else with_free_text_declared(tables)
        coordinator = simulate(tables, job, World.instant())
        self.result_, self._names = coordinator.result(), table.names
        if (model := coordinator.model()) is None:
            raise FedmochaError("training ended before there was a model: raise max_rounds")
        if not coordinator.converged:
            goal = f"proving a duality gap of {job.tol:g}: raise max_rounds, tol or lam"
            goal = "finishing the trees: raise max_rounds" if isinstance(model, TreeModel) else goal
            warnings.warn(
                f"stopped after {coordinator.round} rounds without {goal}",
                ConvergenceWarning,
                stacklevel=3,
            )
        order = [model.positions[name] for name in groups]
        self.model_ = replace(model, devices=tuple(groups), weights=model.weights[order])
        self.devices_ = devices[[rows[0] for rows in groups.values()]]
        self.features_ = np.array(model.feature_names, object)
        if model.has_coef:
            self.coef_, self.intercept_ = self.model_.coef, self.model_.intercept
        else:
            for name in ("coef_", "intercept_"):
                self.__dict__.pop(name, None)
        self.lam_, self.n_iter_ = self.result_["job"]["lam"], coordinator.round

    def _scores(self, X: Any, devices: Any) -> Array:
        check_is_fitted(self)
        table, devices = self._rows(X, devices, reset=False)
        if table.names is None or self._names is None:
            # Where either side has no names, scikit-learn goes by the columns' order.
            table = replace(table, names=self._names)
        model = self.model_.as_is if self.as_is else self.model_
        if devices is not None:
            owners = column_of(devices, "devices", len(table), "", names=True)
            groups = rows_by_device(owners)
            wild = model.check_rows_by_device(table, groups)
            scores = model.scores_by_device(table, groups)
        else:
            if len(self.devices_) > 1:
                warnings.warn(
                    "no devices were given, so every row gets the fleet's mean model; in a search "
                    "or a pipeline, set device_column or enable metadata routing",
                    stacklevel=3,
                )
            wild, scores = model.check_rows(table), model.scores(table)
        if wild:
            warnings.warn(wild_note(wild), stacklevel=3)
        if empty := int(np.isnan(scores[0]).sum()):
            warnings.warn(
                f"no prediction for {count(empty, 'row')}, in stretches too short for a window of "
                f"{self.model_.schema.window}",
                stacklevel=3,
            )
        return scores

    def _rows(self, X: Any, devices: Any, *, reset: bool) -> tuple[Table, Any]:
        """X's features as a table, and whose each row is."""
        columns = private_columns(self.columns) if self.epsilon else self.columns
        schema = None if reset or self._names is None else self.model_.schema
        schema = schema if hasattr(X, "columns") else None
        column = self.device_column
        read = partial(table_of, y=None, columns=columns, schema=schema)
        if column is None and not hasattr(X, "columns"):
            return read(validate_data(self, X, reset=reset, **_NUMBERS)), devices
        validate_data(self, X, reset=reset, skip_check_array=True)
        if column is None:
            return read(X), devices
        if devices is not None:
            raise InputError("give either devices or device_column, not both")
        if hasattr(X, "columns"):
            if column not in (names := list(X.columns)):
                raise InputError(f"X has no column {column!r} for device_column")
            return read(X[[name for name in names if name != column]]), X[column]
        X = check_array(X, dtype=None, ensure_all_finite=False)
        if not isinstance(column, int) or not -X.shape[1] <= column < X.shape[1]:
            raise InputError(f"in an array, device_column must be a position, not {column!r}")
        return read(check_array(np.delete(X, column, 1), **_NUMBERS)), X[:, column]
