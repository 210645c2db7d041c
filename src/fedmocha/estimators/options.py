"""The job's options as an estimator's keywords."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields, make_dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fedmocha.core.errors import InputError
from fedmocha.core.graph import graph_from_matrix
from fedmocha.core.job import Graph, Job
from fedmocha.methods.registry import checked, unread_options
from fedmocha.tables.relations import read_assignment, read_graph

# scikit-learn reads an estimator's parameters from the signature of its __init__.
Keywords: Any = make_dataclass(
    "Keywords",
    [(each.name, Any, each.default) for each in fields(Job)]
    + [("device_column", Any, None), ("columns", Any, None), ("as_is", Any, False)],
    kw_only=True,
    repr=False,
    eq=False,
)


def job_of(estimator: Any, devices: Sequence[str], **fixed: Any) -> Job:
    values = {each.name: getattr(estimator, each.name) for each in fields(Job)} | fixed
    values = {k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()}
    values["graph"] = _graph(values["graph"], devices)
    values["groups"], values["tasks"] = map(_assignment, (values["groups"], values["tasks"]))
    values["class_weight"] = values["class_weight"] or "none"
    if values["forecast"] is not None:
        raise InputError(
            "an estimator scores rows, and has no `forecast=`: train with `fedmocha simulate`, and "
            "forecast with `load_model`"
        )
    job = checked(Job(**values))
    given = [each.name for each in fields(Job) if values[each.name] != each.default]
    for reason in unread_options(job, given):
        warnings.warn(reason, stacklevel=4)
    return job


def _graph(given: Any, devices: Sequence[str]) -> Graph | None:
    if given is None or isinstance(given, Graph):
        return given
    if isinstance(given, str | PathLike):
        return read_graph(Path(given))
    matrix = given.toarray() if hasattr(given, "toarray") else np.asarray(given, np.float64)
    return graph_from_matrix(matrix, list(map(str, getattr(given, "columns", devices))))


def _assignment(given: Any) -> Mapping[str, str] | None:
    if isinstance(given, str | PathLike):
        return read_assignment(Path(given))
    return None if given is None else {str(k): str(v) for k, v in dict(given).items()}
