"""Where rows have a clock, tuning validates forwards: each block of time is scored by a model of
the rows before it, as the delivered model will be used. The later half is `folds` blocks."""

from fedmocha.core.job import Job
from fedmocha.protocol.outline import Schema


def has_clock(job: Job, schema: Schema) -> bool:
    """A stream's does not count, since each of its classes is recorded at other times."""
    clocked = (
        schema.outlook or schema.times or any(each.reason == "clock" for each in schema.left_out)
    )
    return bool(clocked) and not schema.window and job.split == "ordered"


def newest_blocks(job: Job) -> tuple[int, ...]:
    """Those that settings are chosen by. One may be unlike any other, so they are several however
    many rows they have. Older ones are scored by models of too little history."""
    return tuple(range(job.folds // 2 + 1))


def scored_blocks(job: Job) -> tuple[int, ...]:
    """One kind of model may suit one season, so kinds are compared over more of them."""
    return tuple(range(job.folds)) if job.model == "auto" else newest_blocks(job)
