"""Many agents in one process, each with its own connection and credential.

Arguments: idle|learn|visit INVITE DEVICES HAND HANDS
"""

import asyncio
import logging
import resource
import secrets
import sys

import numpy as np

from benchmarks.data import made_up
from benchmarks.peer.counting import WEIGHTS, counted
from fedmocha.core.threads import wake_without_preempting
from fedmocha.device_agent.link.link import Dialler
from fedmocha.device_agent.solver import Progress
from fedmocha.methods.agents import ordinary_agent
from fedmocha.protos.invite import Invite
from fedmocha.storage.folder import new_secret
from fedmocha.tables.fleet import from_arrays

MOST_CONNECTED = 500


class _IdleSolver:
    """Does nothing, and reports a gap that never closes. All the rest of a round is real."""

    def __init__(self, replies):
        self._replies = replies
        self._zero, self._one = np.zeros(1), np.ones(1)
        self._progress = Progress(np.zeros((1, WEIGHTS)), self._one, self._zero, True, self._zero)

    def pose(self, loss, targets, weights):
        self._scores = np.zeros_like(targets)

    def improve(self, *subproblem, **limits):
        self._replies.append(None)
        return self._progress

    def scores(self, models):
        return self._scores

    def losses(self, problems, scores):
        return self._one

    def duals(self, problems, alpha):
        return self._zero


def _idle(devices):
    replies, x = counted(), np.random.default_rng(0).normal(size=(2 * devices, WEIGHTS - 1))
    tables = from_arrays(x, np.tile([-1, 1], devices), np.arange(devices).repeat(2))
    return tables, lambda rows: _IdleSolver(replies)


def _learning(devices):
    return from_arrays(*made_up(devices)), None


async def _at_once(work):
    return work()


async def _run(agents, invite):
    await asyncio.gather(
        *(Dialler(agent, invite, new_secret(), _at_once).run() for agent in agents)
    )


async def _visit(agent, invite, secret):
    over = asyncio.Event()

    async def compute(work):
        messages = work()
        if agent.visit is None:
            over.set()
        return messages

    agent.hello()  # So that the Visit waits for the next stream.
    agent.begin_visit()
    link = asyncio.create_task(Dialler(agent, invite, secret, compute).run())
    await over.wait()
    link.cancel()
    await asyncio.wait([link])


async def _take_turns(agents, invite, most_connected):
    """Each wakes once in each period, as with `--once`. A line is printed as each period ends."""
    secrets_of, places = [new_secret() for _ in agents], asyncio.Semaphore(most_connected)

    async def wake(agent, secret):
        async with places:
            await _visit(agent, invite, secret)

    while not all("converged" in agent.last_visit.situation for agent in agents):
        await asyncio.gather(*map(wake, agents, secrets_of))
        print(flush=True)


def main(mode, invite, devices, hand, hands):
    logging.disable()
    wake_without_preempting()  # As `fedmocha agent` does.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    tables, make_solver = (_idle if mode == "idle" else _learning)(int(devices))
    share = list(tables.items())[int(hand) :: int(hands)]
    agents = [
        ordinary_agent(*each, secrets.randbits(31), make_solver=make_solver) for each in share
    ]
    if mode == "visit":
        asyncio.run(_take_turns(agents, Invite.parse(invite), MOST_CONNECTED // int(hands)))
    else:
        asyncio.run(_run(agents, Invite.parse(invite)))


if __name__ == "__main__":
    main(*sys.argv[1:])
