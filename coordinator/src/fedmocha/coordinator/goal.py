"""What one stage of a job is to achieve."""

from dataclasses import dataclass

from fedmocha.core.job import Job
from fedmocha.core.messages import Features


@dataclass(frozen=True)
class Goal:
    """Candidates that share a design matrix, each trained once for every fold in `held_out`."""

    candidates: tuple[Job, ...]
    """With nothing left to choose."""
    held_out: tuple[int, ...] = (-1,)
    parents: tuple[int, ...] = (-1,)
    """For each trial, the trial of the stage before to start from."""
    baseline: bool = False
    """It serves the comparison, not the job's own model."""

    @property
    def tuning(self) -> bool:
        return self.held_out != (-1,)

    @property
    def final(self) -> bool:
        return not (self.tuning or self.baseline)

    @property
    def activity(self) -> str:
        if self.baseline:
            return f"{'tuning' if self.tuning else 'fitting'} {self.candidates[0].regularizer}"
        return "tuning" if self.tuning else "training"

    @property
    def features(self) -> Features:
        return features_of(self.candidates[0])


def features_of(job: Job) -> Features:
    assert job.scale is not None
    if job.kernel == "linear":
        return Features(job.scale)
    assert job.width is not None
    return Features(job.scale, job.components, job.width, job.seed)
