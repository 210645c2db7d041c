"""The content of `result.json`."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from fedmocha.coordinator.member import Member, MemberStatus
from fedmocha.coordinator.online_metrics import plain_points
from fedmocha.coordinator.results.comparison import OWN, Comparison, compare
from fedmocha.coordinator.results.horizons import by_horizon, share_held
from fedmocha.coordinator.results.quality import held_out, quality
from fedmocha.coordinator.results.run import Run
from fedmocha.coordinator.stage import choice_of
from fedmocha.coordinator.training import Training
from fedmocha.core.metrics import Scores
from fedmocha.core.words import is_number, listing
from fedmocha.protocol.outline import Schema

FORMAT_VERSION = 2
_INTERNAL = {
    "held_back",
    "misbehaved",
    "data_version",
    "surveyed",
    "settled",
    "introduced",
    "changed_meaning",
    "compared_version",
    "ceiling",
    "need",
    "stretch",
    "units",
    "visits",
    "absences",
    "longest_absence",
    "left_at",
}


def loss_reason(run: Run) -> str:
    loss, classes = run.job.loss, run.classes
    target = f"has {len(classes)} classes: {listing(classes, 50)}" if classes else "is a quantity"
    if run.report.loss_reason:
        return f"The loss is {loss}, {run.report.loss_reason}, and the target {target}."
    if run.loss_given:
        return f"The loss is {loss}, as asked, and the target {target}."
    reason = f"The loss is {loss}, because the target {target}."
    if len(classes) > 2 and all(map(is_number, classes)):
        return f"{reason} If these are amounts and not codes, give `loss=squared`."
    return reason


def result(run: Run, training: Training | None, schema: Schema | None) -> dict[str, Any]:
    devices, final = list(run.devices.values()), run.activity == "training"
    scored = [device for device in devices if training and training.has_scored(device)]
    refitted = training is not None and training.plan.stage.refit
    comparison, missed = compare(run.job, scored), set(run.report.missed())
    tests = [device.scores.test for device in scored if device.scores.test]
    figures, verdict = held_out(run, tests), quality(run, tests)
    return {
        "version": FORMAT_VERSION,
        "converged": run.converged,
        "has_model": run.converged or run.model() is not None,
        "phase": run.phase,
        "activity": run.activity,
        "rounds": run.round,
        **{name: getattr(run, name) if final else None for name in ("primal", "dual", "gap")},
        "seconds": training.seconds if training else 0.0,
        "bytes_up": run.bytes_up,
        "bytes_down": run.bytes_down,
        "sigma_prime": run.sigma_prime,
        "deadline": None if run.deadline == math.inf else run.deadline,
        "job": run.job.to_json(),
        "loss_reason": loss_reason(run) if schema else "",
        "classes": list(run.classes),
        **_means("test", tests),
        **_means("train", [d.scores.train for d in scored if d.scores.train]),
        "validation_error": run.validated and run.validated.error,
        "naive_error": figures and figures.naive_error,
        "validation": run.validated and asdict(run.validated) | {"blocks": [*run.validated.blocks]},
        **_of_forecasts(schema, tests),
        "rare_class": run.rare_class,
        "quality": verdict and verdict._asdict(),
        "refitted": refitted,
        "figures": _figures(refitted),
        "left_out": {each.name: each.reason for each in schema.left_out} if schema else {},
        "notes": run.notes(),
        "empty_cells": sum(device.empty_cells for device in devices),
        "missing": [each.name for each in devices if _missing(run, each) or each.name in missed],
        "tuning": {"trials": run.trials},
        "tuning_measure": run.tuning_measure,
        **(run.report.facts if final else {}),
        "agreements": run.agreements,
        "live": plain_points(run.live_curve),
        "cut_short": list(run.cut_short),
        "comparison": comparison and training and _comparison(training, comparison),
        "verdict": comparison and _verdict(run, comparison),
        "devices": [_describe(device, run) for device in devices],
    }


def _of_forecasts(schema: Schema | None, tests: Sequence[Scores]) -> dict[str, Any]:
    if schema is None or schema.outlook is None:
        return {}
    terms = {"steps": schema.outlook.steps, "step": schema.outlook.step, "held": share_held(tests)}
    return {"forecast": terms | {"horizons": by_horizon(tests, schema.outlook.steps)}}


def _missing(run: Run, device: Member) -> bool:
    """It was meant to take part, and the result does not speak for it or is waiting for it."""
    if device.status is not MemberStatus.ENROLLED or run.converged:
        return device.status is MemberStatus.FORGOTTEN
    if device.timing.asleep:
        return False
    return not device.connected or device.timing.last_round is None or not device.timing.punctual


def _describe(device: Member, run: Run) -> dict[str, Any]:
    values = {name: value for name, value in device.to_json().items() if name not in _INTERNAL}
    return values | dict.fromkeys(run.report.withheld) | {"connected": device.connected}


def _means(prefix: str, scores: Sequence[Scores]) -> dict[str, float | None]:
    """Each measure's mean over the devices that it applies to."""
    means = {}
    for measure in ("error", "balanced_error", "auc", "log_loss"):
        known = [value for each in scores if (value := getattr(each, measure)) is not None]
        means[f"{prefix}_{measure}"] = fmean(known) if known else None
    return means


def _figures(refit: bool) -> dict[str, str]:
    """Which model each figure is of."""
    delivered = "the delivered model"
    return {
        "primal": delivered,
        "train": f"{delivered}, on the rows that it was fitted on",
        "test": f"{'a model fitted without' if refit else delivered + ', which never saw'} the "
        "held-out rows, on those rows",
    }


def _comparison(training: Training, comparison: Comparison) -> dict[str, Any]:
    """The baselines and the job's own models, on the devices that scored all of them."""
    common = comparison.devices
    scores = {
        name: [d.scores.baselines[name] for d in common] for name in common[0].scores.baselines
    }
    scores[OWN] = comparison.own
    jobs = training.plan.baselines | {OWN: choice_of(training.plan.job)}
    return {
        name: _means("test", each) | {"lam": jobs[name].lam, "scale": jobs[name].scale}
        for name, each in scores.items()
    }


def _verdict(run: Run, comparison: Comparison) -> dict[str, Any]:
    return {
        "outcome": comparison.deciding.outcome,
        "headline": comparison.headline,
        "detail": comparison.detail(len(run.devices), run.cut_short),
        "measure": comparison.measure,
        "devices": len(comparison.devices),
        "rows": comparison.rows,
        "old": comparison.is_old,
        "matches": list(map(asdict, comparison.matches)),
    }
