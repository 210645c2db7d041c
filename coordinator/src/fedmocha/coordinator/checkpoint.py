"""What a checkpoint says of its job, and checkpoints of earlier formats.

Requests in flight are not kept. Devices that have moved on since resynchronise, which makes any
earlier checkpoint a correct place to resume from.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from fedmocha.coordinator.stage import Choice
from fedmocha.core.job import Job
from fedmocha.core.snapshot import Snapshot, nest, unnest

# These leave the problem and its solution so far as they are.
_LIMITS = ("tol", "max_rounds", "deadline", "fixed_columns")
_TABLES = ("graph", "groups", "tasks")


def _differing(before: Job, job: Job) -> list[str]:
    return [f.name for f in fields(Job) if getattr(before, f.name) != getattr(job, f.name)]


def job_changes(saved: Snapshot, job: Job) -> list[str]:
    before = Job.from_json(saved.values["job"])
    return [_change(n, getattr(before, n), getattr(job, n)) for n in _differing(before, job)]


def same_problem(saved: Snapshot, job: Job) -> bool:
    return all(name in _LIMITS for name in _differing(Job.from_json(saved.values["job"]), job))


def terms_of(job: Job, left_out: Iterable[str]) -> int:
    """A number for what the operator has ordered, which is never 0."""
    problem = {name: value for name, value in job.to_json().items() if name not in _LIMITS}
    given = {name: value for name, value in problem.items() if value != getattr(Job, name, None)}
    words = json.dumps([given, sorted(left_out)], sort_keys=True)
    return int.from_bytes(hashlib.blake2b(words.encode(), digest_size=6).digest()) + 1


def part(saved: Snapshot, name: str) -> Snapshot | None:
    if name not in saved.values:
        return None
    return Snapshot(saved.values[name], unnest(name, saved.arrays))


def with_parts(saved: Snapshot, **parts: Snapshot | None) -> Snapshot:
    values, arrays = dict(saved.values), dict(saved.arrays)
    for name, each in parts.items():
        if each:
            values[name], arrays = each.values, arrays | nest(name, each.arrays)
    return Snapshot(values, arrays)


def fallback_of(saved: Snapshot) -> Snapshot | None:
    """Format 2 has it within the champion, whose model has the schema and the scaling."""
    champion = part(saved, "incumbent")
    if champion is None or not champion.values.get("plan"):
        return part(saved, "fallback")
    model = champion.values["model"]
    values = champion.values | {"schema": model["schema"], "units": model.get("units", {})}
    return Snapshot(values, nest("schema", unnest("model", champion.arrays)))


def _change(name: str, *values: object) -> str:
    if name in _TABLES:
        return f"{name}: another table"
    shown = ("unset" if value is None else str(value) for value in values)
    return f"{name.replace('_', '-')}: {' -> '.join(shown)}"


def migrated(values: dict[str, Any]) -> dict[str, Any]:
    if values["job"].get("epsilon"):  # Format 2 does not say which devices have been introduced.
        devices = [
            each | {"introduced": any(map(each.get, ("introduced", "settled", "surveyed")))}
            for each in values["devices"]
        ]
        return values | {"devices": devices}
    return _from_format_1(values) if "course" in values else values


def _from_format_1(values: dict[str, Any]) -> dict[str, Any]:
    """It had other defaults and no refit. Its search was replayed, and so is done again."""
    course, training = values["course"], values["training"]
    loss = values["job"]["loss"] or ("hinge" if values["schema"]["classes"] else "squared")
    plan = {"size": course["size"], "defaults": {"loss": loss, "split": "random"}}
    devices = [each | {"misbehaved": each["punctual"]} for each in values["devices"]]
    if "chosen" in course:
        plan |= {name: course[name] for name in ("place", "trials")}
        plan |= {"run": values["run"], "scored": [], "cut_short": []}
        plan["stage"] = {"candidates": [Choice(**course["chosen"])], "parents": course["parents"]}
        baselines = course["baselines"].items()
        plan["baselines"] = {n: [job[field] for field in course["chosen"]] for n, job in baselines}
    else:
        plan["run"], training = values["run"] + 1, {"seconds": training["seconds"]}
        devices = [each | {"baselines": {}} for each in devices]
    return values | {"plan": plan, "training": training, "devices": devices, "notes": []}
