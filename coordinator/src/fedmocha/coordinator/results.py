"""What a coordinator has to show for its work: `result.json`'s content, and the model."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from fedmocha.coordinator.device import Device
from fedmocha.core.messages import Scores
from fedmocha.core.model import Model
from fedmocha.core.relationships import average

if TYPE_CHECKING:
    from fedmocha.coordinator.machine import Coordinator

FORMAT_VERSION = 1
_INTERNAL = ("held_back", "data_version", "surveyed", "ceiling", "need", "stretch")


def loss_reason(coordinator: "Coordinator") -> str:
    schema, loss = coordinator.schema, coordinator.job.loss
    if schema is None:
        return ""
    target = f"has {len(schema.classes)} classes" if schema.classes else "is a quantity"
    if coordinator.given.loss:
        return f"The loss is {loss}, as asked, and the target {target}."
    return f"The loss is {loss}, because the target {target}."


def result(coordinator: "Coordinator") -> dict[str, Any]:
    training, devices = coordinator.training, list(coordinator.devices.values())
    final = training is not None and training.fit.goal.final
    primal, dual, gap = coordinator.bounds() if final else (None, None, None)
    scored = [device for device in devices if training and training.has_scored(device)]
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
        "empty_cells": sum(device.empty_cells for device in devices),
        "missing": [device.name for device in devices if _missing(coordinator, device)],
        "tuning": {"trials": coordinator.trials},
        "comparison": _comparison(coordinator, scored),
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
    for measure in ("error", "balanced_error", "auc"):
        known = [value for each in scores if (value := getattr(each, measure)) is not None]
        means[f"{prefix}_{measure}"] = fmean(known) if known else None
    return means


def _comparison(coordinator: "Coordinator", scored: Sequence[Device]) -> dict[str, Any] | None:
    """The baselines and the job's own models, on the devices that scored all of them."""
    jobs = coordinator.training.course.baselines if coordinator.training else {}
    common = [d for d in scored if d.test and all(name in d.baselines for name in jobs)]
    if not (jobs and common):
        return None
    scores = {name: [device.baselines[name] for device in common] for name in jobs}
    scores["multi-task"] = [device.test for device in common if device.test]
    jobs = jobs | {"multi-task": coordinator.job}
    return {
        name: _means("test", each) | {"lam": jobs[name].lam, "scale": jobs[name].scale}
        for name, each in scores.items()
    }


def model(coordinator: "Coordinator") -> Model | None:
    training, schema = coordinator.training, coordinator.schema
    if training is None or schema is None:
        return None
    fit = training.fit
    if not (fit.goal.final and fit.entered.any()):
        return None
    couplings = [(problem.step.coupling, problem.model()) for problem in fit.problems]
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
        relationships=average([c.regularizer.relationships(c.average(w)) for c, w in couplings]),
    )
