"""What a worker is given to carry."""

from dataclasses import dataclass
from typing import NamedTuple

from fedmocha.core.job import Job
from fedmocha.data.table import Table
from fedmocha.protos.invite import Invite


@dataclass(frozen=True)
class Faults:
    """How a device misbehaves, for show."""

    delay: float = 0.0
    """Seconds that each of its results is held up."""
    drop: float = 0.0
    """The chance that a result is lost."""


Share = dict[str, tuple[Table, Faults]]


class Assignment(NamedTuple):
    invite: Invite
    share: Share
    job: Job
    longest_pass: float
    """Seconds of solving in which every device of the share is to have had its turn."""
