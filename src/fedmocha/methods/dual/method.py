"""The dual method: its options and stages."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from fedmocha.core.job import Job
from fedmocha.methods.base import Method

if TYPE_CHECKING:
    from fedmocha.coordinator.method import Trials
    from fedmocha.coordinator.report import Report
    from fedmocha.coordinator.stage import SearchState, Stage
    from fedmocha.coordinator.strategy import Strategy
    from fedmocha.device_agent.client import Client
    from fedmocha.protocol.messages import Payload
    from fedmocha.protocol.outline import Schema


class Dual(Method):
    names: tuple[str, ...] = ("splitting", "mocha", "cocoa")
    own_options: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "gamma": ("mocha", "cocoa"),
        "sigma_prime": ("mocha", "cocoa"),
        "theta": names,
    }

    def unread(self, job: Job) -> dict[str, str]:
        if job.method == "splitting" and job.regularizer != "graphical":
            return {"omega_every": "splitting refits in every round"}
        return {}

    def waits_for_all(self, job: Job) -> bool:
        return job.method == "cocoa"

    def tunes(self, job: Job) -> bool:
        return job.lam is None or job.model == "auto"

    def next_stage(self, job: Job, search: SearchState) -> tuple[Stage, Trials]:
        from fedmocha.methods.dual.search import Search

        if not self.tunes(job):
            return super().next_stage(job, search)
        run = Search(job, search)
        return run.next_stage(), run.trials()

    def candidate(self, job: Job, schema: Schema, *, tuning: bool) -> Job:
        """Tuning takes the quickest step, since all of them have the same optimum."""
        return replace(job, method="splitting") if tuning else job

    def report_type(self) -> type[Report]:
        from fedmocha.methods.dual.report import DualReport

        return DualReport

    def strategy_type(self) -> type[Strategy]:
        from fedmocha.methods.dual.strategy import DualStrategy

        return DualStrategy

    def payload_types(self) -> tuple[type[Payload], ...]:
        from fedmocha.methods.dual.messages import DualRequest, DualSettings, DualState
        from fedmocha.methods.linear.messages import LinearWeights

        return DualSettings, DualRequest, DualState, LinearWeights

    def client_type(self) -> type[Client]:
        from fedmocha.methods.dual.client import DualClient

        return DualClient
