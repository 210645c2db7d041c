"""Inside a worker: many agents on one event loop, each with its own stream and credential."""

import asyncio
import logging
import random
import secrets
from collections.abc import Callable
from contextlib import nullcontext

import grpc

from fedmocha.cli.local.shares import Assignment
from fedmocha.core.errors import FedmochaError
from fedmocha.device_agent.link.conversation import Chore
from fedmocha.device_agent.link.link import Dialler, check_parting
from fedmocha.methods.agents import local_agent
from fedmocha.protocol.messages import FitResult, Uplink
from fedmocha.protos.channel import open_device_channel
from fedmocha.storage.folder import new_secret


def carry(fetch: Callable[[], Assignment]) -> None:
    """Raises the first error of any device."""
    logging.disable()
    asyncio.run(_run_all(fetch()))


async def _run_all(assignment: Assignment) -> None:
    # One connection carries all of the streams, so no limit on open files is ever near.
    async with open_device_channel(assignment.invite) as channel:
        await asyncio.gather(*(_run(channel, assignment, name) for name in assignment.share))


async def _run(channel: grpc.aio.Channel, assignment: Assignment, name: str) -> None:
    invite, share, job, lap = assignment
    table, faults = share[name]
    luck = random.Random(name)

    async def compute(work: Chore) -> list[Uplink]:
        # On the loop itself: the worker has one core to share out, and a thread would only cost.
        messages = work()
        if (faults.drop or faults.delay) and any(type(each) is FitResult for each in messages):
            await asyncio.sleep(faults.delay)
            if luck.random() < faults.drop:
                return []
        return messages

    try:
        agent = local_agent(name, table, job, secrets.randbits(31))
        link = Dialler(agent, invite, new_secret(), compute, longest_solve=lap / len(share))
        check_parting(await link.run(lambda _: nullcontext(channel)))
    except FedmochaError as error:
        raise type(error)(f"device {name}: {error}") from error
