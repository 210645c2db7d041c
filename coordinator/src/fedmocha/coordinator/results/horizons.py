"""The devices' test errors by how far ahead they forecast, over the whole fleet."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.metrics import Scores
from fedmocha.preprocessing.forecasts.errors import (
    FIGURES,
    HELD,
    JUDGED,
    OF_LAST_SEASON,
    OF_LAST_VALUE,
    RMSE,
    ROWS,
    band_ends,
)

_ERRORS = {"error": RMSE, "last_value_error": OF_LAST_VALUE, "last_season_error": OF_LAST_SEASON}


def share_held(tests: Sequence[Scores]) -> float | None:
    """Of the values that had an interval."""
    judged, held = (
        sum(sum(each.horizons[figure :: len(FIGURES)]) for each in tests)
        for figure in (JUDGED, HELD)
    )
    return min(held / judged, 1.0) if judged else None


def by_horizon(tests: Sequence[Scores], steps: int) -> list[dict[str, Any]]:
    """For each band that any device has scored. Errors are means over those devices."""
    ends = band_ends(steps).tolist()
    sound = [each.horizons for each in tests if len(each.horizons) == len(ends) * len(FIGURES)]
    table: Array = np.reshape(sound, (len(sound), len(ends), len(FIGURES)))
    bands = []
    for band, (before, last) in enumerate(zip([0, *ends], ends, strict=False)):
        if len(own := table[table[:, band, ROWS] > 0, band]):
            means, sums = own.mean(axis=0).tolist(), own.sum(axis=0).tolist()
            bands.append(
                {"first": before + 1, "last": last, "rows": round(sums[ROWS])}
                | {name: means[figure] for name, figure in _ERRORS.items()}
                | {"held": min(sums[HELD] / sums[JUDGED], 1.0) if sums[JUDGED] else None}
            )
    return bands
