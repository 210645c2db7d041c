"""How a job differs from the one that a checkpoint was made for."""

from dataclasses import fields

from fedmocha.core.job import Job
from fedmocha.core.snapshot import Snapshot

# These say when to stop, and leave the problem and its solution so far as they are.
_LIMITS = ("tol", "max_rounds", "deadline")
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
