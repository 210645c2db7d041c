"""Inside a worker: many agents on one event loop, each with its own stream and credential."""

import asyncio
import logging
import random
import secrets
from collections.abc import Callable
from contextlib import nullcontext

import grpc
from fedmocha.device_agent.machine import Agent

from fedmocha.cli.local.workers import Habits, Share
from fedmocha.core.errors import FedmochaError
from fedmocha.core.messages import Reply, Uplink
from fedmocha.core.table import Table
from fedmocha.device_agent.link.conversation import Work
from fedmocha.device_agent.link.link import Link, check_parting
from fedmocha.device_agent.solver import warm_up
from fedmocha.protos.channel import open_device_channel
from fedmocha.protos.invite import Invite
from fedmocha.storage.folder import new_secret


def carry(fetch: Callable[[], tuple[Invite, Share]]) -> FedmochaError | None:
    """Returns the first error of any device."""
    logging.disable()
    try:
        warm_up()
        asyncio.run(_run_all(*fetch()))
    except FedmochaError as error:
        return error
    return None


async def _run_all(invite: Invite, share: Share) -> None:
    # One connection carries all of the streams, so no limit on open files is ever near.
    async with open_device_channel(invite) as channel:
        await asyncio.gather(*(_run(channel, invite, name, *rest) for name, rest in share.items()))


async def _run(
    channel: grpc.aio.Channel, invite: Invite, name: str, table: Table, habits: Habits
) -> None:
    luck = random.Random(name)

    async def compute(work: Work) -> list[Uplink]:
        # On the loop itself: the worker has one core to share out, and a thread would only cost.
        messages = work()
        if (habits.drop or habits.delay) and any(type(each) is Reply for each in messages):
            if luck.random() < habits.drop:
                raise ConnectionError
            await asyncio.sleep(habits.delay)
        return messages

    try:
        link = Link(Agent(name, table, secrets.randbits(31)), invite, new_secret(), compute)
        check_parting(await link.run(lambda _: nullcontext(channel)))
    except FedmochaError as error:
        raise type(error)(f"device {name}: {error}") from error
