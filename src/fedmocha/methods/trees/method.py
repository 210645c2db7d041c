"""Boosted trees: their options, stages and report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedmocha.core.job import Job
from fedmocha.methods.base import Method

if TYPE_CHECKING:
    from fedmocha.coordinator.strategy import Strategy
    from fedmocha.device_agent.client import Client


class Trees(Method):
    names = ("trees",)

    def implied_by(self, job: Job) -> bool:
        return job.model == "trees"

    def strategy_type(self) -> type[Strategy]:
        from fedmocha.methods.trees.strategy import TreesStrategy

        return TreesStrategy

    def client_type(self) -> type[Client]:
        from fedmocha.methods.trees.client import TreesClient

        return TreesClient
