"""The operator's questions, answered in words for the terminal, the page and the report."""

from fedmocha.coordinator.results.comparison import RIVALS
from fedmocha.coordinator.results.quality import quality
from fedmocha.coordinator.results.reasons import why_short
from fedmocha.coordinator.results.run import Run
from fedmocha.coordinator.turns import Laps
from fedmocha.coordinator.watch.survey import TROUBLED, Survey
from fedmocha.coordinator.watch.trend import Trend
from fedmocha.core.figures import count, duration, error_text, scientific
from fedmocha.core.words import listing
from fedmocha.protos.v1.status_pb2 import Finding

_SERIOUS_SHARE = 1 / 3
_NAMED = 6
_CHANCE_AUC = 0.6
_FLATTERY = 0.15
_SUSPECT_ERROR = 0.15  # With fewer mistakes, a device's labels and columns cannot be far wrong.
_LEVELS = {"better": "good", "tie": "neutral", "worse": "warning"}


def _finding(level: str, headline: str, detail: str) -> Finding:
    return Finding(level=level, headline=headline, detail=detail)


def _roughly(seconds: float) -> str:
    return duration(max(round(seconds), 1)).replace(".0 ", " ")


def model(run: Run, survey: Survey) -> Finding | None:
    """Is the model any good?"""
    verdict = None if survey.ended_without_model else quality(run, survey.tests)
    return _finding(*verdict) if verdict else None


def progress(run: Run, survey: Survey, trend: Trend) -> Finding:
    """Is training going well?"""
    if run.phase == "waiting":
        joined = len(run.devices) - survey.states["joining"] - survey.states["left-out"]
        if joined >= run.expected and run.fleet_notes:
            return _finding("warning", "Waiting for other rows", run.fleet_notes[0])
        detail = f"{joined:,} of {run.expected:,} have joined. Training starts with the last."
        return _finding("neutral", "Waiting for devices", detail)
    goal = scientific(run.job.tol)
    gap = "" if run.gap is None else f"The gap is {scientific(run.gap)}, and the goal {goal}."
    if run.is_over:
        return _ending(run, survey, gap)
    if _nobody_replies(run, survey):
        return _finding("bad", "No device is replying", "Training goes on as soon as one does.")
    if survey.absent and run.is_held_up():
        return _held_up(survey, proves=run.activity == "training" and not run.report.while_training)
    if survey.states["asleep"] and (laps := run.laps()):
        return _in_turns(run, survey, laps, gap)
    if run.activity == "tuning":
        return _finding("neutral", "Tuning", "Cross-validating settings on the devices' own rows.")
    if run.activity != "training":
        detail = "The baselines come first, and then the job's own fit."
        verb, _, name = run.activity.partition(" ")
        headline = f"{verb.capitalize()} a baseline: {RIVALS.get(name, name)}"
        return _finding("neutral", headline, detail)
    if run.report.while_training:
        return _finding("neutral", "Training", run.report.while_training)
    if survey.absent:
        return _held_up(survey, proves=True)
    if run.gap is None:
        return _finding("neutral", "Training", "No gap is proven yet.")
    if trend.stalled_rounds:
        return _finding("warning", f"Stalled for {count(trend.stalled_rounds, 'round')}", gap)
    if trend.seconds_left is None:
        return _finding("neutral", "Training", gap)
    return _finding("good", f"Converging, about {_roughly(trend.seconds_left)} left", gap)


def _nobody_replies(run: Run, survey: Survey) -> bool:
    if survey.states["asleep"] or not survey.members:
        return False
    unanswered = bool(run.history.recent) and not run.history.recent[-1].replied
    return not survey.connected or (
        unanswered and not survey.states["ok"] + survey.states["partial"]
    )


def _in_turns(run: Run, survey: Survey, laps: Laps, gap: str) -> Finding:
    heard = f"{laps.heard:,} of {count(survey.members, 'device')} have been heard from"
    detail = f"Each device does its part when it wakes. {heard} in this lap."
    if survey.absent:
        detail += f" To finish, it needs {listing(survey.absent, _NAMED)} back or set aside."
    is_own_fit = run.activity == "training"
    verb = "Training" if is_own_fit else "Tuning" if run.activity == "tuning" else "Comparing"
    return _finding("neutral", f"{verb} in turns", f"{detail} {gap * is_own_fit}".strip())


def _ending(run: Run, survey: Survey, gap: str) -> Finding:
    rounds = count(run.round, "round")
    if not run.converged:
        has_model = not survey.ended_without_model
        asleep = bool(survey.states["asleep"])
        reason = why_short(run.job, run.round, survey.absent, has_model=has_model, asleep=asleep)
        verb = "Stopped short" if run.phase == "finished" else "Unfinished"
        return _finding("warning", f"{verb} after {rounds}", f"{gap} {reason}".strip())
    if run.gap is not None:
        detail = f"The objective is proven to be within {100 * run.gap:.2g}% of its optimum."
        return _finding("good", f"Converged in {rounds}", detail)
    if "tuning" in run.cut_short:
        detail = "`max_rounds=` cut tuning short, so more rounds may well give a better model."
        return _finding("warning", f"Finished early, after {rounds}", detail)
    level, verb, detail = run.report.when_converged
    return _finding(level, f"{verb} in {rounds}", detail)


def _held_up(survey: Survey, *, proves: bool) -> Finding:
    need = "The proof needs every device." if proves else "The others can get no further."
    detail = (
        f"{need} Bring back {listing(survey.absent, _NAMED)}, or go on without one by "
        "`fedmocha leave-out NAME`."
    )
    return _finding("warning", f"Held up by {count(len(survey.absent), 'absent device')}", detail)


def health(run: Run, survey: Survey) -> Finding:
    """Which devices hold it back, and why?"""
    states, total = survey.states, len(survey.ranked)
    if not total:
        return _finding("neutral", "No devices yet", "`fedmocha invite` lets one join.")
    if missed := run.report.missed():
        detail = run.report.missed_advice(listing(missed, _NAMED))
        return _finding(
            "warning", f"{count(len(missed), 'device')} {run.report.how_missed}", detail
        )
    worst = survey.describe(survey.ranked[0])
    worst_case = f"{worst.name}: {worst.last_error or worst.reason}."
    troubled = sum(states[state] for state in TROUBLED)
    away = states["offline"] + states["overdue"]
    if run.converged and troubled == states["late"] > 0 and not survey.faults:
        detail = f"{troubled:,} replied late, which still counted. {worst_case}"
        return _finding("good", "None was left behind", detail)
    if run.converged and troubled == states["late"] + away > 0 and not survey.faults:
        detail = (
            f"The result covers every device. Not connected now: {listing(survey.absent, _NAMED)}."
        )
        return _finding("neutral", "None was left behind", detail)
    if troubled:
        kinds = ", ".join(f"{states[state]:,} {state}" for state in TROUBLED if states[state])
        serious = run.phase != "finished" and troubled > _SERIOUS_SHARE * total
        headline = f"{kinds}, of {count(total, 'device')}"
        return _finding("bad" if serious else "warning", headline, worst_case)
    if survey.faults:
        return _finding("warning", f"{count(survey.faults, 'device')} had an error", worst_case)
    if states["asleep"]:
        headline = f"{states['asleep']:,} asleep, of {count(total, 'device')}"
        return _finding("good", headline, "None is overdue.")
    if not states["ok"] + states["partial"]:
        return _finding(
            "neutral", f"{count(states['ready'], 'device')} ready", "None has trained yet."
        )
    notes = [
        f"{states[state]:,} {note}"
        for state, note in (
            ("partial", "out of time before the work was done, which still counts"),
            ("ready", "yet to take part"),
            ("joining", "joining"),
            ("held-back", "held back for having too few rows"),
            ("left-out", "left out"),
        )
        if states[state]
    ]
    on_time = count(states["ok"] + states["partial"], "device")
    if survey.lost_share and not run.converged:
        notes.append(f"{max(survey.lost_share, 0.01):.0%} of recent replies were late or lost")
    detail = "; ".join(notes) + "." if notes else "None is late or missing."
    return _finding("good", f"{on_time} on time", detail)


def caution(run: Run, survey: Survey) -> Finding | None:
    """Does the fleet's error hide something?"""
    scores = survey.test or survey.train
    if scores and scores.HasField("auc"):
        error, balanced = f"{scores.error:.2%}", f"{scores.balanced_error:.2%}"
        figures = (
            f"The {'' if survey.test else 'training '}error is {error}, the balanced error "
            f"{balanced} and AUC {scores.auc:.4f}."
        )
        if scores.auc < _CHANCE_AUC:
            return _finding("bad", "Hardly better than chance", f"{figures} Chance has AUC 0.5.")
        if scores.balanced_error > max(2 * scores.error, scores.error + _FLATTERY):
            detail = f"{figures} `class_weight=balanced` makes every class count equally."
            return _finding("warning", "Rare classes are often missed", detail)
    # A regression's error may be large only because its target is.
    ranked = survey.ranked if survey.outliers and run.classes else ()
    outliers = (each for each in ranked if each.name in survey.outliers)
    if names := [each.name for each in outliers if (survey.error(each) or 0) > _SUSPECT_ERROR]:
        detail = f"Check the labels and columns of {listing(names, _NAMED)}."
        headline = f"The error is far above the others' on {count(len(names), 'device')}"
        return _finding("warning", headline, detail)
    return None


def drift(run: Run, survey: Survey) -> Finding | None:
    """Do the models hold on new rows?"""
    names = [each.name for each in survey.ranked if each.name in survey.drifted]
    risen = f"The error has risen on {listing(names, _NAMED)}."
    if survey.live_error is None:
        headline = f"Drift on {count(len(names), 'device')}"
        return _finding("warning", headline, risen) if names else None
    measure = "RMSE" if run.error_measure == "RMSE" else "error"
    figure = f"{measure} {error_text(survey.live_error, run.error_measure)}"
    detail = (
        f"Each of {count(len(survey.live), 'device')} scores new rows before it trains on them."
    )
    if survey.undecided and not survey.drifted:
        detail = f"More rows must come on {count(survey.undecided, 'device')}. {detail}"
        return _finding("neutral", f"Live {figure}, and too early to tell of drift", detail)
    if not survey.drifted:
        return _finding("good", f"Live {figure}, and no drift", detail)
    detail = f"{risen} {detail}"
    return _finding("warning", f"Live {figure}, and drift on {count(len(names), 'device')}", detail)


def benefit(run: Run, survey: Survey) -> Finding:
    """Was federating worth it?"""
    if run.report.why_no_comparison:
        return _finding("neutral", "Not measured", run.report.why_no_comparison)
    if not run.job.compare:
        detail = "`compare=` scores training alone, and two shared models, on the same test rows."
        return _finding("neutral", "Not measured", detail)
    if run.phase != "finished" and not (run.laps() and survey.comparison):
        return _finding("neutral", "Not known yet", "The comparison is made when training ends.")
    if (found := survey.comparison) is None:
        detail = "Training ended before the baselines were scored."
        return _finding("neutral", "Not measured", detail)
    detail = found.detail(len(run.devices), run.cut_short)
    return _finding(_LEVELS[found.deciding.outcome], found.headline, detail)
