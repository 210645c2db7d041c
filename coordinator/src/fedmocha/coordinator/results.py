"""What a coordinator has to show for its work: `result.json`'s content, and the model."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import TYPE_CHECKING, Any

from fedmocha.coordinator.comparison import Comparison, compare
from fedmocha.coordinator.device import Device
from fedmocha.core.messages import Scores
from fedmocha.core.model import Model
from fedmocha.core.relationships import average
from fedmocha.core.words import is_number, listing

if TYPE_CHECKING:
    from fedmocha.coordinator.machine import Coordinator

FORMAT_VERSION = 2
_INTERNAL = ("held_back", "data_version", "surveyed", "ceiling", "need", "stretch", "units")
_MOST_NAMES = 10


def loss_reason(coordinator: "Coordinator") -> str:
    schema, loss = coordinator.schema, coordinator.job.loss
    if schema is None:
        return ""
    classes = schema.classes
    target = f"has {len(classes)} classes: {listing(classes, 50)}" if classes else "is a quantity"
    if coordinator.given.loss:
        return f"The loss is {loss}, as asked, and the target {target}."
    reason = f"The loss is {loss}, because the target {target}."
    if len(classes) > 2 and all(map(is_number, classes)):
        return f"{reason} If these are amounts and not codes, give --loss squared."
    return reason


def notes(coordinator: "Coordinator") -> list[str]:
    """What was left out or put right, in the fleet and then on devices."""
    named: dict[str, list[str]] = defaultdict(list)
    for device in coordinator.devices.values():
        for note in device.notes:
            named[note].append(device.name)
    lines = [f"On {listing(names, _MOST_NAMES)}: {note}." for note, names in named.items()]
    if len(lines) > 2 * _MOST_NAMES:
        lines[_MOST_NAMES:] = [f"{len(lines) - _MOST_NAMES:,} more such notes are under `devices`."]
    return coordinator.roster.notes + lines


def result(coordinator: "Coordinator") -> dict[str, Any]:
    training, devices = coordinator.training, list(coordinator.devices.values())
    final = training is not None and training.fit.goal.final
    primal, dual, gap = coordinator.bounds() if final else (None, None, None)
    scored = [device for device in devices if training and training.has_scored(device)]
    refitted = training is not None and training.fit.goal.refit
    comparison, schema = compare(coordinator.job, scored), coordinator.schema
    return {
        "version": FORMAT_VERSION,
        "converged": coordinator.converged,
        "phase": coordinator.phase,
        "activity": coordinator.activity,
        "rounds": coordinator.round,
        "primal": primal,
        "dual": dual,
        "gap": gap,
        "seconds": coordinator.seconds,
        "bytes_up": coordinator.traffic.up,
        "bytes_down": coordinator.traffic.down,
        "sigma_prime": coordinator.sigma_prime,
        "deadline": coordinator.deadline if math.isfinite(coordinator.deadline) else None,
        "job": coordinator.job.to_json(),
        "loss_reason": loss_reason(coordinator),
        "classes": list(coordinator.schema.classes) if coordinator.schema else [],
        **_means("test", [d.test for d in scored if d.test]),
        **_means("train", [d.train for d in scored if d.train]),
        "refitted": refitted,
        "figures": _figures(refitted),
        "left_out": {each.name: each.reason for each in schema.left_out} if schema else {},
        "notes": notes(coordinator),
        "empty_cells": sum(device.empty_cells for device in devices),
        "missing": [device.name for device in devices if _missing(coordinator, device)],
        "tuning": {"trials": coordinator.trials},
        "cut_short": list(coordinator.cut_short),
        "comparison": comparison and _comparison(coordinator, comparison.devices),
        "verdict": comparison and _verdict(coordinator, comparison),
        "devices": [_describe(device) for device in devices],
    }


def _missing(coordinator: "Coordinator", device: Device) -> bool:
    """It was meant to take part, and the result does not speak for it or is waiting for it."""
    if device.standing != "enrolled" or coordinator.converged:
        return device.standing == "forgotten"
    return not device.connected or device.last_round is None or not device.punctual


def _describe(device: Device) -> dict[str, Any]:
    values = {name: value for name, value in device.to_json().items() if name not in _INTERNAL}
    return values | {"connected": device.connected}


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


def _comparison(coordinator: "Coordinator", common: Sequence[Device]) -> dict[str, Any]:
    """The baselines and the job's own models, on the devices that scored all of them."""
    assert coordinator.training is not None
    scores = {name: [d.baselines[name] for d in common] for name in common[0].baselines}
    scores["multi-task"] = [device.test for device in common if device.test]
    jobs = coordinator.training.course.baselines | {"multi-task": coordinator.job}
    return {
        name: _means("test", each) | {"lam": jobs[name].lam, "scale": jobs[name].scale}
        for name, each in scores.items()
    }


def _verdict(coordinator: "Coordinator", comparison: Comparison) -> dict[str, Any]:
    return {
        "outcome": comparison.deciding.outcome,
        "headline": comparison.headline,
        "detail": comparison.detail(len(coordinator.devices), coordinator.cut_short),
        "measure": comparison.measure,
        "devices": len(comparison.devices),
        "rows": comparison.rows,
        "matches": list(map(asdict, comparison.matches)),
    }


def model(coordinator: "Coordinator") -> Model | None:
    training, schema = coordinator.training, coordinator.schema
    if training is None or schema is None:
        return None
    fit = training.fit
    if not (fit.goal.final and fit.entered.any()):
        return None
    couplings = [(problem.step.coupling, problem.model()) for problem in fit.trial(0)]
    stage = fit.stage
    return Model(
        devices=tuple(
            name for name, entered in zip(fit.names, fit.entered, strict=True) if entered
        ),
        weights=fit.model()[fit.entered],
        schema=schema,
        features=stage.features,
        loss=stage.loss,
        loss_width=stage.loss_width,
        weighting=stage.weighting,
        balanced=stage.balanced,
        freedom=fit.freedom(),
        units={name: d.units for name, d in coordinator.devices.items() if d.units},
        relationships=average([c.regularizer.relationships(c.average(w)) for c, w in couplings]),
    )
