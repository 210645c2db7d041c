"""What status, the page, the result and the terminal say of a run's method."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from fedmocha.core.figures import count
from fedmocha.core.job import Job

Facts = Mapping[str, Any]


class Verdict(NamedTuple):
    """As a `Finding` of status.proto."""

    level: str
    headline: str
    detail: str


class Report:
    """The defaults suit a method that proves no gap and has nothing of its own to show."""

    panels: tuple[str, ...] = ("gap", "errors", "relationships", "columns", "classes", "theta")
    """The parts of the page that apply, as `FleetStatus.panels` has them."""
    how_missed = "missed every round"
    """Of the devices that `missed` lists."""
    while_training = "Rounds go on until the models settle."
    """If empty, progress is told by the duality gap."""
    when_converged = (
        "good",
        "Converged",
        "More rounds would not improve it. This kind of model has no gap to prove.",
    )
    """A level, a verb and a detail, for a run that has no gap."""
    loss_reason = ""
    """Why the method picks the loss itself, if it does."""
    withheld: tuple[str, ...] = ()
    """A device's figures that are not to be shown."""
    why_no_comparison = ""
    why_no_test_rows = ""
    """Both empty, unless scores may not leave the devices."""

    def __init__(self, job: Job, read_facts: Callable[[], Facts] = dict) -> None:
        self.job, self._read_facts = job, read_facts

    @cached_property
    def facts(self) -> Facts:
        """`Strategy.facts()` of a live run, or the whole `result.json` of a saved one."""
        return self._read_facts()

    def job_text(self) -> str:
        return self._after_loss(f"{self.job.method} method")

    def _after_loss(self, *parts: str) -> str:
        loss = [f"{self.job.loss} loss"] if self.job.loss else []
        return ", ".join([*loss, *parts])

    def learned_from(self, rows: int) -> str:
        return count(rows, "row")

    def quality(self, classes: Sequence[str]) -> Verdict | None:
        """Whether the models are any good, for a method that holds out no rows."""
        return None

    def what_is_learned(self) -> str:
        """A sentence on the model's shape, if there is more to say than the job does."""
        return ""

    def validation_curve(self) -> Sequence[tuple[int, float]]:
        """How many trees, and the tuning's measure on held-out rows with so many."""
        return ()

    def missed(self) -> Sequence[str]:
        """The devices that a finished run has had nothing from."""
        return ()

    def missed_advice(self, names: str) -> str:
        return f"Training had nothing from {names}."

    def fleet_status(self, *, idle: bool) -> dict[str, Any]:
        """Further fields of `FleetStatus`, in status.proto. An `idle` fleet has finished, and is
        still there to take an order."""
        return {}

    def device_status(self, name: str) -> Facts:
        """Further fields of `DeviceStatus`."""
        return {}

    def outcome(self, result: Facts, cost: str) -> str:
        """The first line of the terminal's summary, without its full stop."""
        return f"{'Finished' if result['converged'] else 'Stopped short'} after {cost}"

    def settings(self, result: Facts) -> str:
        """The summary's line on what was trained, if any."""
        return ""
