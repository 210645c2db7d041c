"""The operator's three questions, answered in words for the terminal, the page and the report."""

from fedmocha.coordinator.results.run import Run
from fedmocha.coordinator.watch.survey import TROUBLED, Survey
from fedmocha.coordinator.watch.trend import Trend
from fedmocha.core.figures import count, duration, scientific
from fedmocha.protos.v1.status_pb2 import Finding

_SILENT_ROUNDS = 3
_SERIOUS_SHARE = 1 / 3
_LEVELS = {"better": "good", "tie": "neutral", "worse": "warning"}


def _finding(level: str, headline: str, detail: str) -> Finding:
    return Finding(level=level, headline=headline, detail=detail)


def _roughly(seconds: float) -> str:
    return duration(max(round(seconds), 1)).replace(".0 ", " ")


def progress(run: Run, survey: Survey, trend: Trend) -> Finding:
    """Is training going well?"""
    if run.phase == "waiting":
        joined = len(run.devices) - survey.states["joining"] - survey.states["left-out"]
        detail = f"{joined:,} of {run.expected:,} have joined. Training starts with the last."
        return _finding("neutral", "Waiting for devices", detail)
    goal = scientific(run.job.tol)
    gap = "" if run.gap is None else f"The gap is {scientific(run.gap)}, and the goal {goal}."
    if run.phase == "finished":
        rounds = count(run.round, "round")
        if run.converged and run.gap is not None:
            detail = f"The objective is proven to be within {100 * run.gap:.2g}% of its optimum."
            return _finding("good", f"Converged in {rounds}", detail)
        return _finding("warning", f"Stopped short after {rounds}", gap or "No gap was proven.")
    if not run.live:
        return _finding("warning", f"Unfinished after {count(run.round, 'round')}", gap)
    latest = list(run.history.recent)[-_SILENT_ROUNDS:]
    if len(latest) == _SILENT_ROUNDS and not any(each.replied for each in latest):
        return _finding("bad", "No device is replying", "Training goes on as soon as one does.")
    if run.activity == "tuning":
        return _finding("neutral", "Tuning", "Cross-validating settings on the devices' own rows.")
    if run.activity != "training":
        detail = "The baselines come first, and then the job's own fit."
        return _finding("neutral", f"{run.activity.capitalize()} models to compare with", detail)
    if run.gap is None:
        return _finding("neutral", "Training", "No gap is proven yet.")
    absent = survey.states["offline"] + survey.states["missing"]
    if absent and (run.gap <= run.job.tol or trend.stalled_rounds):
        detail = "The proof needs every device. `fedmocha leave-out` goes on without one."
        return _finding("warning", f"Held up by {count(absent, 'absent device')}", detail)
    if trend.stalled_rounds:
        return _finding("warning", f"Stalled for {count(trend.stalled_rounds, 'round')}", gap)
    if trend.seconds_left is None:
        return _finding("neutral", "Training", gap)
    return _finding("good", f"Converging, about {_roughly(trend.seconds_left)} left", gap)


def health(run: Run, survey: Survey) -> Finding:
    """Which devices hold it back, and why?"""
    states, total = survey.states, len(survey.ranked)
    if not total:
        return _finding("neutral", "No devices yet", "`fedmocha invite` lets one join.")
    worst = survey.describe(survey.ranked[0])
    blame = f"{worst.name}: {worst.last_error or worst.reason}."
    troubled = sum(states[state] for state in TROUBLED)
    if run.converged and troubled == states["late"] > 0 and not survey.faults:
        detail = f"{troubled:,} replied late, which still counted. {blame}"
        return _finding("good", "None was left behind", detail)
    if troubled:
        kinds = ", ".join(f"{states[state]:,} {state}" for state in TROUBLED if states[state])
        serious = run.phase != "finished" and troubled > _SERIOUS_SHARE * total
        headline = f"{kinds}, of {count(total, 'device')}"
        return _finding("bad" if serious else "warning", headline, blame)
    if survey.faults:
        return _finding("warning", f"{count(survey.faults, 'device')} had an error", blame)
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
    if survey.lost_share:
        notes.append(f"{max(survey.lost_share, 0.01):.0%} of recent replies were late or lost")
    detail = "; ".join(notes) + "." if notes else "None is late or missing."
    return _finding("good", f"{on_time} on time", detail)


def benefit(run: Run, survey: Survey) -> Finding:
    """Was federating worth it?"""
    if not run.job.compare:
        options = "--compare" if run.job.test_fraction else "--compare --test-fraction 0.25"
        detail = f"`{options}` scores training alone, and one shared model, on the same rows."
        return _finding("neutral", "Not measured", detail)
    if run.phase != "finished":
        return _finding("neutral", "Not known yet", "The comparison is made when training ends.")
    if (found := survey.comparison) is None:
        detail = "Training ended before the baselines were scored."
        return _finding("neutral", "Not measured", detail)
    detail = found.detail(len(run.devices), run.cut_short)
    return _finding(_LEVELS[found.deciding.outcome], found.headline, detail)
