"""Boosted trees: their options and stages."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import TYPE_CHECKING

from fedmocha.core.errors import InputError
from fedmocha.core.job import Job, Penalty
from fedmocha.methods.base import Method

if TYPE_CHECKING:
    from fedmocha.coordinator.method import Trials
    from fedmocha.coordinator.report import Report
    from fedmocha.coordinator.stage import SearchState, Stage
    from fedmocha.coordinator.strategy import Strategy
    from fedmocha.device_agent.client import Client
    from fedmocha.protocol.messages import Payload
    from fedmocha.protocol.outline import Schema


def suits_trees(job: Job) -> bool:
    plain = (job.kernel, job.method) == ("linear", Job.method)
    tied = job.graph or job.groups or job.tasks
    return plain and not tied and job.loss in (None, "logistic", "softmax", "squared")


class Trees(Method):
    names = ("trees",)
    selectable = False

    def implied_by(self, job: Job) -> bool:
        return job.model == "trees"

    def check(self, job: Job) -> None:
        if not suits_trees(job):
            raise InputError(
                "trees take the logistic, softmax or squared loss, and none of "
                "`kernel=`, `method=`, `graph=`, `groups=` and `tasks=`"
            )

    def unread(self, job: Job) -> dict[str, str]:
        unused = (*(each.name for each in fields(Penalty)), "tol", "theta", "max_passes")
        return dict.fromkeys(unused, "trees have no penalty and no gap")

    def tunes(self, job: Job) -> bool:
        return True

    def next_stage(self, job: Job, search: SearchState) -> tuple[Stage, Trials]:
        """Held-out rows say how many trees help, and the final stage starts from those."""
        from fedmocha.coordinator.plan.forward import newest_blocks
        from fedmocha.coordinator.stage import Stage

        tuning = not (search.previous or search.hurried or search.baseline == "local")
        candidates = (self.candidate(job, search.schema, tuning=tuning),)
        if search.baseline == "local":
            return Stage(candidates, method=TreesAlone.names[0]), []
        if not tuning:
            return Stage(candidates, parents=(0,)), []
        held_out = newest_blocks(job) if search.forward else (0,)
        return Stage(candidates, held_out, forward=search.forward), []

    def candidate(self, job: Job, schema: Schema, *, tuning: bool) -> Job:
        loss = "softmax" if len(schema.classes) > 2 else job.loss
        return replace(job, loss=loss, scale=job.scale or "standard")

    def report_type(self) -> type[Report]:
        from fedmocha.methods.trees.report import TreesReport

        return TreesReport

    def strategy_type(self) -> type[Strategy]:
        from fedmocha.methods.trees.strategy import TreesStrategy

        return TreesStrategy

    def payload_types(self) -> tuple[type[Payload], ...]:
        from fedmocha.methods.trees.messages import Alone, Boosting, Forest, TreeSettings

        return TreeSettings, Boosting, Forest, Alone

    def client_type(self) -> type[Client]:
        from fedmocha.methods.trees.client import TreesClient

        return TreesClient


class TreesAlone(Trees):
    """The baseline in which each device grows a forest by itself."""

    names = ("trees-alone",)

    def implied_by(self, job: Job) -> bool:
        return False

    def strategy_type(self) -> type[Strategy]:
        from fedmocha.methods.trees.alone_strategy import AloneStrategy

        return AloneStrategy

    def client_type(self) -> type[Client]:
        from fedmocha.methods.trees.alone_client import AloneClient

        return AloneClient
