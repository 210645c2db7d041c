"""The machine for a device whose rows and job are in the hands of one user."""

from typing import Any

from fedmocha.core.job import Job
from fedmocha.core.privacy import Budget
from fedmocha.data.table import Table
from fedmocha.device_agent.machine import Agent, Machine


def local_agent(name: str, table: Table, job: Job, nonce: int, **options: Any) -> Machine:
    """A private one has the job's budget, and a ledger that lasts as long as the run."""
    if not job.epsilon:
        return Agent(name, table, nonce, **options)
    from fedmocha.device_agent.private.machine import PrivateAgent

    budget = Budget(job.epsilon, job.delta)
    return PrivateAgent(name, table, budget, window=job.window or "", positive=job.positive)
