"""When a stage has had the rounds that it needs, and which of its candidates are hopeless."""

from collections.abc import Callable, Sequence

import numpy as np

from fedmocha.coordinator.member import Roster
from fedmocha.coordinator.quorum import has_quorum
from fedmocha.coordinator.stage import Stage
from fedmocha.coordinator.strategy import Strategy
from fedmocha.core.arrays import Array, Mask

_MOST_TUNING_SWEEPS = 20
_MOST_BASELINE_SWEEPS = 150
SWEEPS_BEFORE_DROPPING = 4
_HOPELESS_RATIO = 1.3
_HOPELESS_ERRORS = 3.0
_SWEEPS_TO_SETTLE = 4
_STILL_LOSS, _STILL_RMSE, _SHARE_OF_LAG = 0.01, 0.001, 0.25
SECONDS_TO_RETURN = 15.0
_LEAST_ROWS = 0.5  # The share of them that tuning goes by.
# In three laps every device has two turns, the second with all of the others' work behind it.
_TUNING_LAPS, _LAPS_BEFORE_DROPPING, LAPS_TO_SETTLE = 3, 2, 6


class Progress:
    """Of one stage. Asked whether that is over, it also stops work on needless candidates."""

    def __init__(self) -> None:
        self.sweeps = 0.0
        """The results so far, in units of one from every device that is present."""
        self._means: list[Array] = []
        """In tuning: the candidates' mean scores after each sweep."""

    def is_over(self, strategy: Strategy, roster: Roster, heard: Mask, best: float) -> bool:
        """After a round. `best` is the score to beat, from the stages before."""
        stage, present, replied = strategy.stage, int(roster.present().sum()), int(heard.sum())
        if not awaits_a_first_result(strategy, roster):
            sweep = replied / max(present, replied)
            # Small devices answer many times while a large one answers once.
            by_rows = _share_of_rows(roster, heard) / _LEAST_ROWS if stage.tuning else 1.0
            self.sweeps += min(sweep, by_rows)
        elif stage.tuning and not strategy.stops_itself:
            return False
        most = _MOST_TUNING_SWEEPS if stage.tuning else _MOST_BASELINE_SWEEPS
        has_own_limit = stage.final or (strategy.stops_itself and stage.tuning)
        if self.sweeps >= most and not has_own_limit:
            return True
        return _has_finished(strategy, present, lambda: self._needless(strategy, best))

    def is_over_in_turns(
        self, strategy: Strategy, roster: Roster, counted_on: int, laps: int
    ) -> bool:
        stage = strategy.stage
        most = _TUNING_LAPS if stage.tuning else LAPS_TO_SETTLE
        if laps >= most and not (stage.final or strategy.stops_itself):
            return True
        if not stage.tuning:
            return _has_finished(strategy, int(roster.at_hand().sum()), list)
        if laps < _LAPS_BEFORE_DROPPING:
            return laps > 0 and _has_finished(strategy, counted_on, list)
        return _has_finished(strategy, counted_on, lambda: hopeless(strategy.scores()))

    def _needless(self, strategy: Strategy, best: float) -> list[bool]:
        """The candidates that more rounds would tell nothing about."""
        scores = strategy.scores()
        known = scores[:, ~np.isnan(scores).any(axis=0)]
        if known.size and self.sweeps >= len(self._means) + 1:
            self._means.append(known.mean(axis=1))
        if self.sweeps < SWEEPS_BEFORE_DROPPING or not self._means:
            return []
        levelled = levelled_off(self._means, best, classes=bool(strategy.schema.classes))
        return list((levelled | hopeless(scores)).tolist())


def _has_finished(strategy: Strategy, taking_part: int, needless: Callable[[], list[bool]]) -> bool:
    stage = strategy.stage
    if may_be_judged(stage, strategy.entered, taking_part):
        strategy.prune(needless() if stage.tuning and not strategy.stops_itself else ())
    elif stage.baseline and not stage.tuning:
        return False
    return strategy.finished


def awaits_a_first_result(strategy: Strategy, roster: Roster) -> bool:
    """A large device may be at work on one request for as long as the others would take to use up
    the stage's rounds. A baseline's fit needs every device, and tuning half of the rows."""
    if strategy.stage.tuning:
        return _share_of_rows(roster, strategy.entered) < _LEAST_ROWS
    return not strategy.stage.final and bool((_answering(roster) & ~strategy.entered).any())


def _answering(roster: Roster) -> Mask:
    return np.asarray(roster.present() & (roster.column("silence") < SECONDS_TO_RETURN))


def _share_of_rows(roster: Roster, these: Mask) -> float:
    """Among those of the devices that may be expected to answer."""
    if these.all():
        return 1.0
    rows = np.array([each.rows for each in roster.devices]) * _answering(roster)
    return float(rows[these].sum() / rows.sum()) if rows.any() else 1.0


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
