"""What the views are drawn from, whether the run is live or lies in a folder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from fedmocha.coordinator.device import Device
from fedmocha.coordinator.history import History
from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.results import notes
from fedmocha.core.job import CLASSIFICATION_LOSSES, Job
from fedmocha.core.model import Model


@dataclass(frozen=True)
class Run:
    job: Job
    phase: str
    activity: str
    converged: bool
    round: int
    gap: float | None
    primal: float | None
    dual: float | None
    sigma_prime: float | None
    deadline: float | None
    bytes_up: int
    bytes_down: int
    expected: int
    devices: Mapping[str, Device]
    history: History
    trials: Callable[[], Sequence[Mapping[str, Any]]]
    model: Callable[[], Model | None]
    live: bool
    """In a saved run, who was connected at the last moment says nothing about the training."""
    classes: Sequence[str] = ()
    notes: Callable[[], Sequence[str]] = tuple
    cut_short: Sequence[str] = ()

    @classmethod
    def of(cls, coordinator: Coordinator) -> Self:
        """Copies nothing, so it costs the same for any fleet."""
        primal, dual, gap = coordinator.bounds()
        return cls(
            job=coordinator.job,
            phase=coordinator.phase,
            activity=coordinator.activity,
            converged=coordinator.converged,
            round=coordinator.round,
            gap=gap,
            primal=primal,
            dual=dual,
            sigma_prime=coordinator.sigma_prime,
            deadline=coordinator.deadline,
            bytes_up=coordinator.traffic.up,
            bytes_down=coordinator.traffic.down,
            expected=coordinator.expected,
            devices=coordinator.devices,
            history=coordinator.history,
            trials=lambda: coordinator.trials,
            model=coordinator.model,
            live=True,
            classes=coordinator.schema.classes if coordinator.schema else (),
            notes=lambda: notes(coordinator),
            cut_short=coordinator.cut_short,
        )

    @property
    def seconds(self) -> float:
        return self.history.recent[-1].seconds if self.history.recent else 0.0

    @property
    def error_measure(self) -> str:
        if self.job.loss is None:
            return ""
        return "share wrong" if self.job.loss in CLASSIFICATION_LOSSES else "RMSE"
