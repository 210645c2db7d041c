"""Why a run chose what it did, or ended as it did: for the terminal and the page alike."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fedmocha.coordinator.plan.forward import has_clock
from fedmocha.core.job import REGRESSION_LOSSES, Job
from fedmocha.core.words import listing
from fedmocha.protocol.outline import Schema


def tuning_measure(job: Job, schema: Schema | None) -> str:
    if job.loss in REGRESSION_LOSSES:
        # Where each device learns in a scale of its own, it is scored in that too.
        measure = "rescaled RMSE" if schema and schema.target_sizes else "RMSE"
        return f"typical block's {measure}" if schema and has_clock(job, schema) else measure
    measure = "smoothed error" if "hinge" in (job.loss or "") else "log loss"
    return f"balanced {measure}" if job.class_weight == "balanced" else measure


def why_this_kind(trials: Sequence[Mapping[str, Any]], measure: str) -> str:
    """Empty, unless validation chose among kinds of model."""
    best: dict[str, float] = {}
    chosen = "linear"
    for trial in trials:
        kind = "rank-scaled" if trial.get("scale") == "rank" else trial.get("model", "linear")
        best[kind] = min(best.get(kind, math.inf), trial["error"])
        chosen = kind if trial.get("chosen") else chosen
    if len(best) < 2:
        return ""
    scores = ", ".join(
        f"{kind} {score:,.0f}" if score >= 1e4 else f"{kind} {score:.4g}"
        for kind, score in best.items()
    )
    text = f"Model: {chosen}, by the {measure} on held-out rows: {scores}."
    if best[chosen] > min(best.values()):
        text += " The others' gain is small, or within the noise."
    return text


def why_short(
    job: Job, rounds: int, missing: Sequence[str], *, has_model: bool, asleep: bool
) -> str:
    """Of a run that has not converged and goes no further: the cause, and what to do next."""
    if job.max_rounds and rounds >= job.max_rounds:
        text = f"It has had the rounds that `max_rounds={job.max_rounds}` allows: give it more."
    elif asleep:
        text = "Its devices train in turns, and need more wakes, or longer ones, to finish."
    elif missing:
        text = f"It was waiting for {listing(missing, 6)}: run it again with all devices present."
    else:
        text = "It was stopped before its end: run it again."
    return text if has_model else f"{text} No model was written."
