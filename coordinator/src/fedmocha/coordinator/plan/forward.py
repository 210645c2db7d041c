"""Where rows have a clock, tuning validates forwards: each block of time is scored by a model of
the rows before it, as the delivered model will be used."""

from fedmocha.core.job import Job
from fedmocha.protocol.outline import Schema


def newest_blocks(job: Job, schema: Schema) -> tuple[int, ...]:
    """Those to validate on, or none. A stream's clock does not count, since each of its classes is
    recorded at other times.

    One block may be unlike any other, so they are several however many rows they have. Older ones
    would be scored by models of too little history to speak for the delivered one.
    """
    clocked = schema.times or any(each.reason == "clock" for each in schema.left_out)
    if not clocked or schema.window or job.split != "ordered":
        return ()
    return tuple(range(job.folds // 2 + 1))
