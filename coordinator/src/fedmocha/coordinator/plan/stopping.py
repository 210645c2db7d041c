"""When a stage has had the rounds that it needs, and which of its candidates are hopeless."""

from collections.abc import Sequence

import numpy as np

from fedmocha.coordinator.quorum import has_quorum
from fedmocha.coordinator.stage import Stage
from fedmocha.core.arrays import Array, Mask

_MOST_TUNING_SWEEPS = 20
_MOST_BASELINE_SWEEPS = 150
SWEEPS_BEFORE_DROPPING = 4
_HOPELESS_RATIO = 1.3
_HOPELESS_ERRORS = 3.0
_SWEEPS_TO_SETTLE = 4
_STILL_LOSS, _STILL_RMSE, _SHARE_OF_LAG = 0.01, 0.001, 0.25
SECONDS_TO_RETURN = 15.0
# In three laps every device has two turns, the second with all of the others' work behind it.
_TUNING_LAPS, LAPS_BEFORE_DROPPING, LAPS_TO_SETTLE = 3, 2, 6


def out_of_rounds(stage: Stage, sweeps: float, laps: int) -> bool:
    """`sweeps` counts the stage's results in units of one from every connected device, and `laps`
    those that came in turns."""
    if stage.tuning:
        return sweeps >= _MOST_TUNING_SWEEPS or laps >= _TUNING_LAPS
    return not stage.final and (sweeps >= _MOST_BASELINE_SWEEPS or laps >= LAPS_TO_SETTLE)


def may_be_judged(stage: Stage, entered: Mask, present: int) -> bool:
    if stage.final:
        return bool(entered.all())
    if stage.tuning:
        return has_quorum(int(entered.sum()), present)
    # A baseline is reported device by device, so it needs the slow ones too.
    return bool(entered.sum() >= present)


def levelled_off(means: Sequence[Array], best: float, *, classes: bool) -> Mask:
    """From each sweep's mean scores: the candidates whose score has stopped moving, or moves by
    little beside how far it trails the `best` of any stage."""
    recent = np.array(means[-_SWEEPS_TO_SETTLE:])
    behind = recent.min(axis=0) - min(best, np.nanmin(recent[-1], initial=np.inf))
    still = (_STILL_LOSS if classes else _STILL_RMSE) * recent[-1]
    little = np.ptp(recent, axis=0) <= np.maximum(still, _SHARE_OF_LAG * behind)
    return np.asarray(little & (len(means) >= _SWEEPS_TO_SETTLE))


def hopeless(scores: Array) -> list[bool]:
    """Candidates that trail the leader by much, and by more than chance."""
    scores = scores[:, ~np.isnan(scores).any(axis=0)]
    if scores.shape[1] < 2:
        return [False] * len(scores)
    means = scores.mean(axis=1)
    behind = scores - scores[means.argmin()]
    error = behind.std(axis=1, ddof=1) / np.sqrt(scores.shape[1])
    far = (means > _HOPELESS_RATIO * means.min()) & (behind.mean(axis=1) > _HOPELESS_ERRORS * error)
    return list(far.tolist())
