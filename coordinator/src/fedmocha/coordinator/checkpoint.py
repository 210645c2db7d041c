"""What a checkpoint says of its job, and checkpoints of earlier formats.

Requests in flight are not kept. Devices that have moved on since resynchronise, which makes any
earlier checkpoint a correct place to resume from.
"""

from dataclasses import fields
from typing import Any

from fedmocha.coordinator.stage import Choice
from fedmocha.core.job import Job
from fedmocha.core.snapshot import Snapshot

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
