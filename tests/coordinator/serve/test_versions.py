"""An agent and a coordinator of different protocol versions wait for each other's upgrade."""

import asyncio

import numpy as np
import pytest
from grpc import StatusCode

from fedmocha.data.table import Table
from fedmocha.device_agent.link.link import Dialler
from fedmocha.methods.agents import ordinary_agent
from fedmocha.protocol.messages import PROTOCOL_VERSION, Goodbye
from fedmocha.protos.channel import ADMITTED_HEADER
from fedmocha.protos.codec import encode
from fedmocha.protos.invite import Invite
from fedmocha.storage.folder import new_secret
from support.processes import Fleet
from support.streams import ADMISSION, HandDevice, hand_coordinator


def test_an_agent_of_another_version_is_asked_to_try_again_and_is_logged_once(tmp_path):
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 2)
        invite, secret = fleet.invite(), new_secret()
        for protocol, said in ((None, "2 or earlier"), (None, "2 or earlier"), (99, "99")):
            with HandDevice(invite, "old", secret, protocol) as device:
                assert not device.admitted
                code, reason = device.ending()
            # No release takes this status for a final one.
            assert code == StatusCode.FAILED_PRECONDITION
            assert f"version {said} " in reason and f"version {PROTOCOL_VERSION}:" in reason
        with HandDevice(invite, "old", secret) as upgraded:
            assert upgraded.admitted
        assert coordinator.log.count("upgrade fedmocha") == 1


@pytest.mark.parametrize("coordinator", ["older", "newer"])
def test_an_agent_waits_for_a_coordinator_of_its_own_version(coordinator, caplog):
    calls = []

    def train(sent, context):
        calls.append(context)
        if len(calls) > 2:
            context.send_initial_metadata(ADMISSION)
            yield encode(Goodbye("done", 0))
        elif coordinator == "older":
            context.send_initial_metadata([(ADMITTED_HEADER, "1")])
            yield encode(Goodbye("upgrade fedmocha", 2))
        else:
            context.abort(StatusCode.FAILED_PRECONDITION, "upgrade fedmocha")
        for _ in sent:
            pass

    async def inline(work):
        return work()

    agent = ordinary_agent("d", Table(np.eye(3), None, np.arange(3.0)), 1)
    with hand_coordinator(train) as address:
        goodbye = asyncio.run(Dialler(agent, Invite((address,)), "", inline).run())
    assert goodbye == Goodbye("done", 0) and caplog.text.count("upgrade fedmocha") == 1
