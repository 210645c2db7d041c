"""The mini-batch baselines: their options."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.methods.dual.method import Dual

if TYPE_CHECKING:
    from fedmocha.coordinator.strategy import Strategy
    from fedmocha.device_agent.client import Client
    from fedmocha.protocol.outline import Schema


class Minibatch(Dual):
    names = ("minibatch-sdca", "minibatch-sgd")
    simulated_only = True
    own_options: ClassVar = {"batch": names, "step_size": names}

    def check(self, job: Job) -> None:
        if job.loss == "softmax":
            raise InputError(
                "the mini-batch methods learn one class at a time: give `loss=logistic`"
            )

    def waits_for_all(self, job: Job) -> bool:
        return True

    def resolve(self, job: Job, schema: Schema) -> Job:
        job = super().resolve(job, schema)
        return replace(job, loss="logistic") if job.loss == "softmax" else job

    def strategy_type(self) -> type[Strategy]:
        from fedmocha.methods.minibatch.strategy import MinibatchStrategy

        return MinibatchStrategy

    def client_type(self) -> type[Client]:
        from fedmocha.methods.minibatch.client import MinibatchClient

        return MinibatchClient
