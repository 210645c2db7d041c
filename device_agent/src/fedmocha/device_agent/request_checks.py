"""Checks on what a coordinator asks of a device, made before anything is spent on it."""

import math
from collections.abc import Container

from fedmocha.core.errors import InputError, PeerError
from fedmocha.core.horizons import parse_horizon
from fedmocha.core.job import CLASSIFICATION_LOSSES, REGRESSION_LOSSES, SPLITS
from fedmocha.core.limits import MAX_FOLDS
from fedmocha.data.sizes import FEWEST_HELD, row_bytes, training_bytes
from fedmocha.data.table import Table
from fedmocha.preprocessing.schema import outputs
from fedmocha.preprocessing.transform import Transform
from fedmocha.preprocessing.wellformed import check_window
from fedmocha.protocol.messages import Setup
from fedmocha.protocol.outline import Schema, Welcome

# Arrays of one number for each problem and row, or weight: targets, weights, scores and states.
_ARRAYS_A_PROBLEM = 20
_DESIGN_COPIES = 3
_SHARE_OF_THE_JOB = 0.6  # Rows that a job leaves out are still held.
_TOLERANCE = 1.05  # The source has sized its rows by a slightly different sample.
_MOST_TRIALS = 1_000
MALFORMED_STAGE = "the coordinator's stage is malformed"


class TooLarge(PeerError):
    """The job needs more memory than this device allows it."""

    def __init__(self, message: str, fitting: int = 0) -> None:
        super().__init__(message)
        self.fitting = fitting
        """With so many rows it would fit; 0 if that is too few to be of use."""


def check_welcome(welcome: Welcome) -> None:
    known = welcome.target in ("auto", "classes", "numbers") and welcome.split in SPLITS
    if not (known and 0 <= welcome.test_fraction < 1):
        raise PeerError("the coordinator's welcome is malformed")
    check_window(welcome.window)
    try:
        parse_horizon(welcome.forecast or "1")
    except InputError as error:
        raise PeerError("the coordinator's welcome is malformed") from error


def check_setup(setup: Setup, schema: Schema, methods: Container[str]) -> None:
    losses = REGRESSION_LOSSES + (CLASSIFICATION_LOSSES if schema.classes else ())
    if not (
        setup.loss in losses
        and setup.method in methods
        and 0 < setup.loss_width < math.inf
        and setup.weighting in ("device", "row")
        and 2 <= setup.folds <= 2 * MAX_FOLDS
        and 0 < len(setup.held_out) == len(setup.parents) <= _MOST_TRIALS
        and -1 <= min(setup.held_out) <= max(setup.held_out) < setup.folds
        and (not setup.refit or setup.held_out == (-1, 0))
    ):
        raise PeerError(MALFORMED_STAGE)


def check_memory(setup: Setup, transform: Transform, table: Table, max_memory: float) -> None:
    """`max_memory` is what is left for the rows and the job, in bytes."""
    if max_memory == math.inf:
        return
    components, size = setup.features.components, row_bytes(table)
    problems = len(setup.held_out) * outputs(transform.schema)
    fixed = 8 * _ARRAYS_A_PROBLEM * problems * transform.size + 4 * components * transform.inputs
    a_row = training_bytes(size) + 8 * _ARRAYS_A_PROBLEM * (problems - 1)
    if components or not (table.sparse or transform.sparse):
        a_row += _DESIGN_COPIES * max((4 if components else 8) * transform.filled - size, 0)
    if (needed := fixed + len(table) * a_row) > max_memory * _TOLERANCE:
        fitting = int((_SHARE_OF_THE_JOB * max_memory - fixed) / a_row)
        raise TooLarge(
            f"the job needs about {needed / 2**20:,.1f} MiB on this device, and `max_memory=` "
            f"leaves {max_memory / 2**20:,.1f} MiB: raise it by "
            f"{math.ceil((needed - max_memory) / 2**20):,} or more",
            fitting if fitting >= FEWEST_HELD else 0,
        )
