"""Checks on what a coordinator asks of a device, made before anything is spent on it."""

import math

from fedmocha.core.errors import PeerError
from fedmocha.core.job import CLASSIFICATION_LOSSES, REGRESSION_LOSSES, SPLITS
from fedmocha.core.limits import MAX_FOLDS
from fedmocha.core.messages import PROTOCOL_VERSION, Stage, Welcome
from fedmocha.core.schema import outputs
from fedmocha.core.table import Table
from fedmocha.core.transform import Transform

# Arrays of one number for each problem and row, or weight: targets, weights, scores and states.
_ARRAYS_A_PROBLEM = 9
_MOST_TRIALS = 1_000


def check_welcome(welcome: Welcome) -> None:
    if welcome.protocol != PROTOCOL_VERSION:
        raise PeerError(
            f"the coordinator speaks version {welcome.protocol} of the protocol and this agent "
            f"version {PROTOCOL_VERSION}: install the same fedmocha on both"
        )
    known = welcome.target in ("auto", "classes", "numbers") and welcome.split in SPLITS
    if not (known and 0 <= welcome.test_fraction < 1):
        raise PeerError("the coordinator's welcome is malformed")


def check_stage(stage: Stage, transform: Transform, table: Table, max_memory: float) -> None:
    losses = REGRESSION_LOSSES + (CLASSIFICATION_LOSSES if transform.schema.classes else ())
    if not (
        stage.loss in losses
        and 0 < stage.loss_width < math.inf
        and stage.weighting in ("device", "row")
        and 2 <= stage.folds <= MAX_FOLDS
        and 0 < len(stage.held_out) == len(stage.parents) <= _MOST_TRIALS
        and -1 <= min(stage.held_out) <= max(stage.held_out) < stage.folds
        and (not stage.refit or stage.held_out == (-1, 0))
        and 0 < stage.gamma <= 1
        and 0 < stage.theta < 1
        and (stage.max_passes is None or stage.max_passes > 0)
    ):
        raise PeerError("the coordinator's stage is malformed")
    components, rows = stage.features.components, len(table)
    problems = len(stage.held_out) * outputs(transform.schema)
    needed = 8 * _ARRAYS_A_PROBLEM * problems * (rows + transform.size)
    if components:
        needed += 4 * components * (rows + transform.inputs)
    elif not table.sparse:
        needed += table.numbers.itemsize * rows * transform.size
    if needed > max_memory:
        raise PeerError(
            f"the job needs about {needed / 2**20:,.0f} MiB on this device, and --max-memory "
            f"allows {max_memory / 2**20:,.0f} MiB"
        )
