"""Which of a stage's problems need more rounds, and what a tuning stage has found."""

from collections.abc import Sequence

import numpy as np

from fedmocha.coordinator.device import Device
from fedmocha.coordinator.fit import Fit
from fedmocha.coordinator.goal import Goal
from fedmocha.core.arrays import Array

# Scores on held-out rows settle long before the objective does.
_TUNING_TOL = 0.02
_BASELINE_TOL = 0.005
_MOST_TUNING_SWEEPS = 20
_MOST_BASELINE_SWEEPS = 150
_SWEEPS_BEFORE_DROPPING = 4
_HOPELESS_RATIO = 1.3
_HOPELESS_ERRORS = 3.0
_QUORUM = 2 / 3
_SECONDS_TO_RETURN = 15.0


def tolerance(goal: Goal) -> float:
    tol = goal.candidates[0].tol
    return tol if goal.final else max(tol, _TUNING_TOL if goal.tuning else _BASELINE_TOL)


def too_few_present(goal: Goal, devices: Sequence[Device]) -> bool:
    """After an outage, the first devices to be back must not make the choices for everybody."""
    due = sum(device.briefed or device.silence < _SECONDS_TO_RETURN for device in devices)
    return not goal.final and sum(device.briefed for device in devices) < _QUORUM * due


def still_active(fit: Fit, devices: Sequence[Device], tol: float, sweeps: float) -> tuple[int, ...]:
    """`sweeps` counts the stage's replies in units of one from every connected device."""
    goal = fit.goal
    if goal.final:
        ready = bool(fit.entered.all())
    elif sweeps >= (_MOST_TUNING_SWEEPS if goal.tuning else _MOST_BASELINE_SWEEPS):
        return ()
    else:
        # A baseline is reported device by device, so it needs the slow ones too.
        quorum = _QUORUM if goal.tuning else 1
        ready = fit.entered.sum() >= quorum * sum(device.briefed for device in devices)
    if not ready:
        return fit.active
    # A problem that had finished has not, if its bounds have been voided since.
    judged = fit.active if goal.tuning else range(len(fit.problems))
    unfinished = [number for number in judged if not fit.problems[number].within(tol)]
    if not goal.tuning:
        return () if fit.within(tol) else tuple(unfinished)
    # A trial's classes are scored together, so they stop together.
    trials = {number // fit.outputs for number in unfinished}
    if sweeps >= _SWEEPS_BEFORE_DROPPING:
        hopeless = _hopeless(_candidate_scores(fit))
        trials = {trial for trial in trials if not hopeless[trial // len(goal.held_out)]}
    return tuple(number for number in fit.active if number // fit.outputs in trials)


def tuning_outcome(fit: Fit, devices: Sequence[Device], numbers: int) -> Array:
    """Candidates × device numbers."""
    outcome = np.full((len(fit.goal.candidates), numbers), np.nan)
    scores = _candidate_scores(fit)
    outcome[:, [device.number for device in devices]] = scores[
        :, [fit.row[d.name] for d in devices]
    ]
    return outcome


def _candidate_scores(fit: Fit) -> Array:
    """Candidates × rows of the fit. A trial's score is its fold's part of the device's mean."""
    folds = len(fit.goal.held_out)
    scores: Array = fit.validation.reshape(len(fit.names), -1, folds).sum(axis=2).T
    scores *= fit.stage.folds / folds
    # The reported error of a regression is each device's RMSE.
    return np.sqrt(2 * scores) if fit.stage.loss in ("squared", "huber") else scores


def _hopeless(scores: Array) -> list[bool]:
    """Candidates that trail the leader by much, and by more than chance."""
    scores = scores[:, ~np.isnan(scores).any(axis=0)]
    if scores.shape[1] < 2:
        return [False] * len(scores)
    means = scores.mean(axis=1)
    behind = scores - scores[means.argmin()]
    error = behind.std(axis=1, ddof=1) / np.sqrt(scores.shape[1])
    far = (means > _HOPELESS_RATIO * means.min()) & (behind.mean(axis=1) > _HOPELESS_ERRORS * error)
    return list(far.tolist())
