"""Whether a device's live error has risen, since which row, and what that means."""

import math
from dataclasses import astuple
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.errors import InputError
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.metrics import choices
from fedmocha.data.table import Table, Text
from fedmocha.device_agent import unseen
from fedmocha.device_agent.unseen import tally
from fedmocha.models.model import Model
from fedmocha.protocol.messages import Drift, ErrorSums

_STEP, _RECENT_ROWS, _USUAL_ROWS = 25, 100, 500
_FEWEST_TO_ALARM, _FEWEST_TO_CLEAR = 10, 50
# The recent error has risen once it is this many times the usual one, by so many standard errors.
_RATIO, _ALARM_ERRORS, _DOUBT_ERRORS = 1.5, 4.0, 2.0
_MOST_ROWS_SHOWN = 0.9


class DriftDetector:
    """The usual error stands still while the alarm is on, so only recovery ends that."""

    def __init__(self, usual: ErrorSums, trained: float) -> None:
        self.usual, self.trained = usual, trained
        """The second is the mean error of the first model on rows that it was trained on."""
        self.since: ErrorSums | None = None
        """While the alarm is on, the errors since the change."""
        self._recent: Array = np.empty(0)

    @classmethod
    def expecting(cls, model: Model, trained_on: Table) -> "DriftDetector | None":
        """Until rows have come, the usual error is that of training, with a margin."""
        if len(errors := unseen.errors(model, trained_on)) < FEWEST_ROWS:
            return None
        error, naive = float(errors.mean()), unseen.naive_error(model, trained_on)
        margin = unseen.optimism(model, error, naive) * (2 if model.schema.classes else 1)
        mean = error + min(margin, max(naive - error, 0) / 2)
        square = mean if model.schema.classes else max(3 * mean**2, float(np.mean(errors**2)))
        rows = min(len(errors), _RECENT_ROWS)
        return cls(ErrorSums(rows, rows * mean, rows * square), error)

    def add(self, errors: Array) -> None:
        for start in range(0, len(errors), _STEP):
            self._add(errors[start : start + _STEP])

    def _add(self, errors: Array) -> None:
        recent = np.concatenate([self._recent, errors])
        aged, self._recent = recent[:-_RECENT_ROWS], recent[-_RECENT_ROWS:]
        if self.since is not None:
            self.since += tally(errors)
            if len(self._recent) >= _FEWEST_TO_CLEAR and not self._has_risen(_DOUBT_ERRORS / 2):
                # Errors from before the recovery are not to become the usual ones.
                self.since, self._recent = None, self._recent[-_FEWEST_TO_CLEAR:]
            return
        self.usual = _faded(self.usual + tally(aged))
        if len(self._recent) >= _FEWEST_TO_ALARM and self._has_risen(_ALARM_ERRORS):
            # The change is where the errors that follow exceed the midway level by the most.
            midway = (self.usual.mean + self._recent[-_FEWEST_TO_CLEAR:].mean()) / 2
            count = int(np.cumsum((self._recent - midway)[::-1]).argmax()) + 1
            self._recent = self._recent[-max(count, _FEWEST_TO_ALARM) :]
            self.since = tally(self._recent[-count:])

    def has_doubled(self, model: Model) -> bool:
        """The share of mistakes, or the RMSE, since the change."""
        return self.since is not None and self.since.mean > 2 ** _power(model) * self.usual.mean

    def start_again(self) -> None:
        """The rows that it has scored no longer say anything of the model."""
        self.since, self._recent = None, np.empty(0)

    def _has_risen(self, standard_errors: float) -> bool:
        usual, recent = self.usual, tally(self._recent[-_FEWEST_TO_CLEAR:])
        # Were there no change, both would have one spread.
        spread = (pooled := usual + recent).variance * pooled.rows
        noise = math.sqrt(max(spread / recent.rows, recent.variance / 2) + usual.variance)
        return recent.mean > max(_RATIO * usual.mean, usual.mean + standard_errors * noise)

    @property
    def verdict(self) -> Drift | None:
        """None while it cannot tell."""
        if self.since is not None:
            # Roughly, so that it cannot be subtracted from the sums that were sent.
            return Drift(True, float(f"{self.usual.mean:.2g}"))
        if len(self._recent) < _FEWEST_TO_CLEAR or self._has_risen(_DOUBT_ERRORS):
            return None
        return Drift(False)

    def to_json(self) -> dict[str, Any]:
        """Sums only, since a single row's error tells of that row."""
        sums = {"usual": self.usual, "since": self.since}
        plain = {name: each and astuple(each) for name, each in sums.items()}
        return plain | {"trained": self.trained}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "DriftDetector":
        detector = cls(ErrorSums(*values["usual"]), values["trained"])
        detector.since = ErrorSums(*values["since"]) if values["since"] else None
        return detector


def has_changed_meaning(drift: DriftDetector, model: Model, before: Table, after: Table) -> bool:
    """Whether the error has doubled, and a model that was trained on both does badly on either,
    though the later rows are as varied as the earlier. A spell of one activity or of one season
    is not, and a class that the model lacks is no contradiction."""
    usual, power = drift.usual.mean, _power(model)
    if drift.since is None or not drift.has_doubled(model):
        return False
    if (known := model.transform.labelled(after)) is not None:
        after = after.take(np.flatnonzero(known))
    if len(after) < _FEWEST_TO_CLEAR:
        return False
    errors, classes = [unseen.errors(model, x) for x in (before, after)], len(model.schema.classes)
    # A flexible model does much better than usual on rows that it was trained on.
    bad = min(_RATIO**power * usual, _RATIO**power * drift.trained + drift.since.mean / 10)
    if not any(len(each) and each.mean() > bad for each in errors):
        return False
    if np.ptp(after.target.codes if isinstance(after.target, Text) else after.target) == 0:
        return False
    try:
        old, new = model.scores(before), model.scores(after)
    except InputError:
        return False
    if not classes:
        return bool(max(abs(new.mean() - old.mean()), old.std() / 2) <= new.std())
    shown = np.bincount(choices(new), minlength=classes) >= FEWEST_ROWS
    return bool(shown[choices(old)].mean() >= _MOST_ROWS_SHOWN)


def agrees_with(drift: DriftDetector, model: Model, rows: Table) -> bool:
    """Whether the model does about as well as usual on these rows."""
    errors = unseen.errors(model, rows)
    return bool(len(errors) and errors.mean() <= _RATIO * drift.usual.mean)


def _power(model: Model) -> int:
    """A quantity's errors are squared."""
    return 1 if model.schema.classes else 2


def _faded(errors: ErrorSums) -> ErrorSums:
    """As if of no more than the usual number of rows, so that older ones count ever less."""
    share = min(_USUAL_ROWS / errors.rows, 1.0)
    return ErrorSums(min(errors.rows, _USUAL_ROWS), share * errors.total, share * errors.squares)
