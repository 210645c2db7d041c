"""Checks on what a coordinator asks of a device, made before anything is spent on it."""

import math
from collections.abc import Container

from fedmocha.core.errors import PeerError
from fedmocha.core.job import CLASSIFICATION_LOSSES, REGRESSION_LOSSES, SPLITS
from fedmocha.core.limits import MAX_FOLDS
from fedmocha.data.table import Table
from fedmocha.preprocessing.schema import outputs
from fedmocha.preprocessing.transform import Transform
from fedmocha.preprocessing.wellformed import check_window
from fedmocha.protocol.messages import Setup
from fedmocha.protocol.outline import Schema, Welcome

# Arrays of one number for each problem and row, or weight: targets, weights, scores and states.
_ARRAYS_A_PROBLEM = 9
_MOST_TRIALS = 1_000
MALFORMED_STAGE = "the coordinator's stage is malformed"


class TooLarge(PeerError):
    """The job needs more memory than this device allows it."""


def check_welcome(welcome: Welcome) -> None:
    known = welcome.target in ("auto", "classes", "numbers") and welcome.split in SPLITS
    if not (known and 0 <= welcome.test_fraction < 1):
        raise PeerError("the coordinator's welcome is malformed")
    check_window(welcome.window)


def check_setup(setup: Setup, schema: Schema, methods: Container[str]) -> None:
    losses = REGRESSION_LOSSES + (CLASSIFICATION_LOSSES if schema.classes else ())
    if not (
        setup.loss in losses
        and setup.method in methods
        and 0 < setup.loss_width < math.inf
        and setup.weighting in ("device", "row")
        and 2 <= setup.folds <= MAX_FOLDS
        and 0 < len(setup.held_out) == len(setup.parents) <= _MOST_TRIALS
        and -1 <= min(setup.held_out) <= max(setup.held_out) < setup.folds
        and (not setup.refit or setup.held_out == (-1, 0))
    ):
        raise PeerError(MALFORMED_STAGE)


def check_memory(setup: Setup, transform: Transform, table: Table, max_memory: float) -> None:
    if max_memory == math.inf:
        return
    components, rows = setup.features.components, len(table)
    problems = len(setup.held_out) * outputs(transform.schema)
    needed = 8 * _ARRAYS_A_PROBLEM * problems * (rows + transform.size)
    if components:
        needed += 4 * components * (rows + transform.inputs)
    elif not (table.sparse or transform.sparse):
        needed += table.numbers.itemsize * rows * transform.size
    if needed > max_memory:
        raise TooLarge(
            f"the job needs about {needed / 2**20:,.0f} MiB on this device, and `max_memory=` "
            f"allows {max_memory / 2**20:,.0f} MiB"
        )
