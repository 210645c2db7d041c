"""Agents that know every method."""

from collections.abc import Callable
from typing import Any

from fedmocha.core.job import Job
from fedmocha.data.table import Table
from fedmocha.device_agent.machine import Agent
from fedmocha.device_agent.ordinary import OrdinaryHolder
from fedmocha.methods.private.budget import Budget
from fedmocha.methods.registry import METHODS
from fedmocha.protocol.messages import Uplink

PAYLOAD_TYPES = [kind for method in METHODS.values() for kind in method.payload_types()]
"""The codec reads only payloads whose classes have been imported."""


def ordinary_agent(
    name: str,
    table: Table | None,
    nonce: int,
    *,
    observe: Callable[[Uplink], object] | None = None,
    **options: Any,
) -> Agent:
    """For a device without a privacy budget. The options are those of its holder."""
    return Agent(OrdinaryHolder(METHODS, name, table, **options), nonce, observe)


def local_agent(name: str, table: Table, job: Job, nonce: int, **options: Any) -> Agent:
    """For a device whose rows and job are in the hands of one user. A private one has the job's
    budget, and a ledger that lasts as long as the run."""
    if not job.epsilon:
        return ordinary_agent(name, table, nonce, **options)
    from fedmocha.methods.private.holder import PrivateHolder

    budget, window = Budget(job.epsilon, job.delta), job.window or ""
    return Agent(PrivateHolder(name, table, budget, window=window, positive=job.positive), nonce)
