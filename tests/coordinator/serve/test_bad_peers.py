"""Malformed, senseless and oversized messages, thrown at each side over real sockets."""

import asyncio
from contextlib import suppress
from itertools import count

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.scheduler import pairs
from fedmocha.coordinator.timing import Timing
from fedmocha.core.errors import FedmochaError
from fedmocha.core.job import Job
from fedmocha.core.limits import MAX_MESSAGE_BYTES
from fedmocha.device_agent.link.link import Dialler
from fedmocha.device_agent.meter import ClockMeter
from fedmocha.methods.agents import ordinary_agent
from fedmocha.methods.registry import METHODS
from fedmocha.protocol.messages import (
    Downlink,
    EvaluateRequest,
    EvaluateResult,
    FitResult,
    Goodbye,
    Hello,
    Uplink,
)
from fedmocha.protocol.outline import Summary
from fedmocha.protos.channel import open_channel
from fedmocha.protos.codec import decode_downlink, encode
from fedmocha.protos.invite import Invite
from fedmocha.protos.v1.control_pb2 import LeaveOutRequest
from fedmocha.protos.v1.control_pb2_grpc import ControlStub
from fedmocha.storage.folder import new_secret
from fedmocha.tables.device import read_table
from support.messages import anything, damage, seeded, tampering
from support.processes import Fleet, write_devices
from support.streams import ADMISSION, HandDevice, hand_coordinator

Code = grpc.StatusCode
GOODBYE = Goodbye("done", 0)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_devices(tmp_path_factory.mktemp("data"), 3)


@pytest.fixture(scope="module")
def table(files):
    return read_table(files[2], label=None, ignore=())


def spoiled(data, message, kinds):
    way = data.draw(st.sampled_from(["tamper", "tamper", "damage", "replace"]))
    if way == "tamper":
        return encode(data.draw(tampering(message))(message))
    if way == "damage":
        return data.draw(damage())(encode(message))
    return encode(data.draw(anything(kinds)))


def honest_until(kind, device, table):
    """Behave as a real agent, up to its first message of that kind, which is returned unsent."""
    agent = ordinary_agent(device.name, table, 1)
    messages = [agent.hello()]
    while True:
        for message in messages:
            if isinstance(message, kind):
                return message
            device.send(message)
        messages = agent.receive(device.receive(), ClockMeter())


def test_no_device_can_disturb_the_others_training(tmp_path, files, table):
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 2, "--lam", 0.05, "--tol", 1e-5)
        agents = [fleet.agent(file) for file in files[:2]]
        undisturbed = fleet.wait_for(lambda status: status["phase"] == "finished")
        invite, numbers = fleet.invite(uses=1000), count()

        @seeded(60)
        @given(st.sampled_from([FitResult, FitResult, EvaluateResult, Summary, Hello]), st.data())
        def attack(kind, data):
            name = f"bad{next(numbers)}"
            try:
                with HandDevice(invite, name, new_secret()) as device:
                    device.send(spoiled(data, honest_until(kind, device, table), Uplink))
                    device.hang_up()
                    code, reason = device.ending()
            finally:
                # It is unknown if its Hello was what it spoiled.
                with open_channel(fleet.operator) as channel, suppress(grpc.RpcError):
                    ControlStub(channel).LeaveOut(LeaveOutRequest(name=name))
            assert code == Code.OK or (code == Code.INVALID_ARGUMENT and reason)

        attack()

        with HandDevice(invite, "garbled", new_secret()) as device:
            device.greet()
            device.send(b"\xff\xff")
            assert "malformed" in device.ending()[1]
        fleet.wait_for(lambda s: "malformed" in str(s["devices"].get("garbled")))
        with HandDevice(invite, "huge", new_secret()) as device:
            device.send(bytes(MAX_MESSAGE_BYTES + 1))
            code, reason = device.ending()
        assert code == Code.RESOURCE_EXHAUSTED and str(MAX_MESSAGE_BYTES) in reason

        after = fleet.wait_for(lambda status: status["phase"] == "finished")
        assert after["converged"] and after["round"] > undisturbed["round"]
        assert after["primal"] == pytest.approx(undisturbed["primal"], rel=1e-4)
        assert coordinator.running and not any("lost" in agent.log for agent in agents)


@pytest.fixture(scope="module")
def transcript(table):
    """What an honest coordinator sends one device, up to its first model."""
    coordinator = Coordinator(METHODS, Job(lam=0.1, max_rounds=2), 1, Timing(), 1)
    agent = ordinary_agent("d", table, 1)
    sent, waiting, now = [], [agent.hello()], 0.0
    while not (sent and isinstance(sent[-1], EvaluateRequest)):
        if waiting:
            sends = coordinator.receive("d", waiting.pop(0), now)
        else:
            sends = coordinator.tick(now := max(now, coordinator.wake_at))
        for _, message in pairs(sends):
            sent.append(decode_downlink(encode(message)))
            waiting += agent.receive(sent[-1], ClockMeter())
    return sent


def meet(table, frames):
    """An agent's whole life with a coordinator that sends these frames."""

    def train(sent, context):
        context.send_initial_metadata(ADMISSION)
        yield from (*frames, encode(GOODBYE))
        for _ in sent:
            pass

    async def inline(work):
        return work()

    agent = ordinary_agent("d", table, 1)
    with hand_coordinator(train) as address:
        link = Dialler(agent, Invite((address,)), "", inline)
        return agent, asyncio.run(link.run())


def test_an_agent_does_the_work_or_says_what_is_wrong(table, transcript):
    agent, goodbye = meet(table, map(encode, transcript))
    assert goodbye == GOODBYE and agent.model is not None

    @seeded(150)
    @given(st.data())
    def attack(data):
        frames = list(map(encode, transcript))
        at = data.draw(st.integers(0, len(frames) - 1))
        frames[at] = spoiled(data, transcript[at], Downlink)
        try:
            agent, _ = meet(table, frames)
        except FedmochaError as error:
            assert str(error)
        else:
            assert agent.model is None or np.isfinite(agent.model.weights).all()

    attack()


def test_an_agent_takes_a_large_message_and_refuses_one_past_the_limit(table):
    large = Goodbye("x" * 5 * 2**20, 0)
    assert meet(table, [encode(large)])[1] == large
    with pytest.raises(FedmochaError, match="limit of 256 MiB"):
        meet(table, [bytes(MAX_MESSAGE_BYTES + 1)])
