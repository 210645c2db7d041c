"""What the devices' sums over held-out folds come to: a score to tune by, and errors to report.

The sums are those of `protocol/validation.py`, as folds × devices × sums. NaN is unknown.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.job import REGRESSION_LOSSES
from fedmocha.protocol.messages import Setup
from fedmocha.protocol.validation import ERROR, LOSS, NAIVE_ERROR, RARE_FOUND, RARE_ROWS, ROWS

_ENOUGH_DEVICES = 5  # For their spread to tell the noise.
_FLEETS_ROWS = 10


def tuning_scores(loss_shares: Array, setup: Setup) -> Array:
    """From each fold's part of a device's mean loss. A regression is scored by its RMSE."""
    means = loss_shares * setup.folds
    return np.asarray(np.sqrt(2 * means) if setup.loss in REGRESSION_LOSSES else means)


def block_scores(sums: Array, setup: Setup) -> Array:
    """Blocks × devices. Folds that are not blocks of time count as one."""
    shares = sums[..., LOSS]
    return tuning_scores(shares if setup.forward else shares.mean(axis=0, keepdims=True), setup)


def error_sums(sums: Array, scores: Array, *, forecasts: bool) -> Array:
    """Two rows: each device's held-out rows, and their squared errors. 0 where it has none. A
    forecast's are in its own scale, as its `block_scores` are."""
    rows, squares = sums[..., [ROWS, ERROR]].sum(axis=0).T
    squares = rows * (scores**2).mean(axis=0) if forecasts else squares
    return np.asarray(np.nan_to_num([rows * ~np.isnan(squares), squares]))


def spreads_of(sums: Array, gains: Array) -> tuple[Array, float] | None:
    """Each device's RMSE, drawn towards the fleet's where its rows are few, and that. `sums` are as
    `error_sums` gives them, and a device's `gains` bring its target to the fleet's size."""
    rows, squares = sums
    if not (known := rows > 0).any():
        return None
    fleets = np.mean((squares * gains**2)[known] / rows[known])
    own = (squares + _FLEETS_ROWS * fleets / gains**2) / (rows + _FLEETS_ROWS)
    return np.sqrt(own), float(np.sqrt(fleets))


@dataclass(frozen=True)
class Validated:
    """How one candidate did. Errors are means over devices, like the test error."""

    error: float
    naive_error: float
    noise: float
    """Two standard errors of their difference."""
    rows: int
    devices: int
    rare_rows: int
    rare_found: int
    blocks: tuple[float, ...] = ()
    """The error in each block of time, the oldest first."""

    @classmethod
    def of(cls, sums: Array, *, classes: bool, forward: bool) -> Self | None:
        known = ~np.isnan(sums).any(axis=(0, 2))
        sums = sums[:, known & (sums[..., ROWS].sum(axis=0) > 0)]
        if not sums.size:
            return None

        def errors(of_devices: Array, which: int) -> Array:
            of_devices = of_devices[of_devices[:, ROWS] > 0]
            means = of_devices[:, which] / of_devices[:, ROWS]
            return np.asarray(means if classes else np.sqrt(means))

        totals = sums.sum(axis=0)
        counts = totals[:, [ROWS, RARE_ROWS, RARE_FOUND]].T
        found = cls.of_devices(errors(totals, ERROR), errors(totals, NAIVE_ERROR), counts, classes)
        blocks = (each for each in sums[::-1] if forward and each[:, ROWS].any())
        return replace(found, blocks=tuple(float(errors(each, ERROR).mean()) for each in blocks))

    @classmethod
    def of_devices(cls, errors: Array, naive: Array, counts: Array, classes: bool) -> Self:
        """`counts` are each device's rows, its rare rows and those found."""
        devices, gains = len(errors), naive - errors
        # As if the two never erred on the same row, or erred normally and independently.
        variances = errors + naive if classes else (errors**2 + naive**2) / 2
        noise = np.sqrt((variances / counts[0]).sum()) / devices
        if devices >= _ENOUGH_DEVICES:
            noise = min(noise, gains.std(ddof=1) / np.sqrt(devices))
        rows, rare_rows, found = map(round, counts.sum(axis=1))
        means = float(errors.mean()), float(naive.mean())
        return cls(*means, 2 * float(noise), rows, devices, rare_rows, found)

    @classmethod
    def from_json(cls, values: Mapping[str, Any] | None) -> Self | None:
        return cls(**{**values, "blocks": tuple(values["blocks"])}) if values else None
