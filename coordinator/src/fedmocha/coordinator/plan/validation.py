"""What the devices' sums over held-out folds come to: a score to tune by, and errors to report.

The sums are those of `protocol/validation.py`, as folds × devices × sums. NaN is unknown.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.job import REGRESSION_LOSSES
from fedmocha.protocol.messages import Setup
from fedmocha.protocol.validation import ERROR, LOSS, NAIVE_ERROR, RARE_FOUND, RARE_ROWS, ROWS


def tuning_scores(loss_shares: Array, setup: Setup) -> Array:
    """From each fold's part of a device's mean loss. A regression is scored by its RMSE."""
    means = loss_shares * setup.folds
    return np.asarray(np.sqrt(2 * means) if setup.loss in REGRESSION_LOSSES else means)


def block_scores(sums: Array, setup: Setup) -> Array:
    """Blocks × devices. Folds that are not blocks of time count as one."""
    shares = sums[..., LOSS]
    return tuning_scores(shares if setup.forward else shares.mean(axis=0, keepdims=True), setup)


@dataclass(frozen=True)
class Validated:
    """How one candidate did. Errors are means over devices, like the test error."""

    error: float
    naive_error: float
    rows: int
    devices: int
    rare_rows: int = 0
    rare_found: int = 0
    blocks: tuple[float, ...] = ()
    """The error in each block of time, the oldest first."""

    @classmethod
    def of(cls, sums: Array, *, classes: bool, forward: bool) -> Self | None:
        known = ~np.isnan(sums).any(axis=(0, 2))
        sums = sums[:, known & (sums[..., ROWS].sum(axis=0) > 0)]
        if not sums.size:
            return None

        def mean(of_devices: Array, which: int) -> float:
            of_devices = of_devices[of_devices[:, ROWS] > 0]
            errors = of_devices[:, which] / of_devices[:, ROWS]
            return float(np.mean(errors if classes else np.sqrt(errors)))

        totals = sums.sum(axis=0)
        rows, rare_rows, found = (round(totals[:, i].sum()) for i in (ROWS, RARE_ROWS, RARE_FOUND))
        blocks = tuple(mean(each, ERROR) for each in sums[::-1] if forward and each[:, ROWS].any())
        errors = mean(totals, ERROR), mean(totals, NAIVE_ERROR)
        return cls(*errors, rows, len(totals), rare_rows, found, blocks)

    @classmethod
    def from_json(cls, values: Mapping[str, Any] | None) -> Self | None:
        return cls(**{**values, "blocks": tuple(values["blocks"])}) if values else None
