"""A model for a device that took no part: the fleet's, moved as far as its own rows warrant."""

import math
from dataclasses import replace

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.losses import make_loss
from fedmocha.core.metrics import choices
from fedmocha.data.table import Table
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.softmax import SoftmaxSolver
from fedmocha.device_agent.solver import Solver
from fedmocha.device_agent.weighting import class_weights, row_weights
from fedmocha.models.model import Model
from fedmocha.preprocessing.cleaning import with_targets
from fedmocha.preprocessing.unseen_classes import share_of_evidence

_THETA = 1e-6
_LONGEST = 60.0  # Seconds.


def refine(model: Model, table: Table, name: str, meter: Meter) -> Model:
    """Minimise the rows' loss plus ‖w − the fleet's mean‖² / (2 · adaptation)."""
    weights = np.array(model.weights_of(None), np.float64)
    if len(table):
        _move(weights, model, with_targets(table, model.target_kind), meter)
    return replace(model, devices=(name,), weights=weights[None], relationships=None, scaling={})


def _move(weights: Array, model: Model, table: Table, meter: Meter) -> None:
    loss = make_loss(model.loss, model.loss_width)
    count = 1 if loss.joint else len(weights)
    chosen = np.flatnonzero(model.adaptation[:count] > 0).tolist()
    known = model.transform.labelled(table)
    rows = None if known is None or not known.any() else np.flatnonzero(known)
    targets = model.transform.targets(table, rows)
    evidence = share_of_evidence(
        model.schema, np.bincount(choices(targets), None, len(model.schema.classes))
    )
    if not (chosen and evidence):
        return
    by_class = class_weights(targets, model.schema, model.balanced)
    each = evidence * row_weights(by_class, model.weighting)
    solver = (SoftmaxSolver if loss.joint else Solver)(model.transform.rows(table, rows))
    solver.pose(loss, targets.reshape(count, -1), np.tile(each, len(targets)).reshape(count, -1))
    meter.limit(_LONGEST)
    tau, by_problem = model.adaptation[chosen], weights.reshape(count, -1)
    progress = solver.improve(
        np.zeros(targets.shape).reshape(count, -1),
        tuple(chosen),
        by_problem[chosen],
        tau,
        theta=_THETA,
        gap_tolerance=np.zeros(len(tau)),
        max_passes=math.inf,
        meter=meter,
        seed=0,
    )
    by_problem[chosen] += tau[:, None] * progress.v
