"""A run's data and its trials in words."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedmocha.coordinator.results.comparison import cut_short_text
from fedmocha.coordinator.results.reasons import why_this_kind
from fedmocha.coordinator.results.run import Run
from fedmocha.coordinator.watch.survey import Survey
from fedmocha.core.figures import count, scientific
from fedmocha.core.words import listing


def trial_label(trial: Mapping[str, Any]) -> str:
    """Trials that differ only in λ have one label."""
    parts = []
    for name, value in trial.items():
        if name in ("lam", "error", "chosen") or value is None:
            continue
        if name == "ridge" and trial.get("lam"):
            parts.append(f"ridge {value / trial['lam']:.2g} × lam")
        elif isinstance(value, bool):
            parts.append(name if value else f"no {name}")
        elif name in ("model", "regularizer"):
            parts.append(value)
        else:
            shown = scientific(float(f"{value:.2g}")) if isinstance(value, float) else value
            parts.append(f"{name.replace('_', ' ')} {shown}")
    return ", ".join(parts)


def about(run: Run, survey: Survey) -> Iterator[str]:
    if run.phase == "waiting":
        return
    aim = "predicts a quantity"
    if run.steps_ahead:
        aim = f"forecasts its next {count(run.steps_ahead, 'step')}"
    if run.classes:
        aim = f"tells {len(run.classes):,} classes apart: {listing(run.classes, 30)}"
    rows = f"{run.report.learned_from(survey.rows)} on {count(survey.members, 'device')}"
    if survey.ended_without_model:
        yield f"Each device was to get a model that {aim}, from {rows}."
    else:
        yield f"Each device gets a model that {aim}."
        yield f"It is learned from {rows}."
    kind = why_this_kind(run.trials, run.tuning_measure) if run.activity != "tuning" else ""
    yield from filter(None, (kind, run.report.what_is_learned()))
    if survey.test:
        last = "the last of each class" if run.classes else "the last of each device"
        which = "drawn at random" if run.job.split != "ordered" else last
        yield f"The test figures are on {survey.test.rows:,} of those rows, {which}."
        yield (
            "They score a model fitted without those rows; the delivered one is fitted on all rows."
            if run.refitted
            else "The delivered model never saw those rows."
        )
    elif survey.train and not run.job.test_fraction:
        whose = "Each device's errors" if run.validated else "Errors"
        yield f"{whose} are on training rows, which flatter: `test_fraction=0.25` holds some out."
    if run.cut_short and survey.comparison is None:
        yield cut_short_text(run.cut_short)
    if run.simulated:
        yield "The fleet was simulated, and so is every time here."
    if run.origin:
        yield run.origin
