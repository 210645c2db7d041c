"""Only an order ends a device that has had a model. A new one fails at once, and says why."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from grpc import StatusCode

from fedmocha.api import Device, FedmochaError, InputError
from fedmocha.api.added import AddedRows
from fedmocha.device_agent.link import daemon, setbacks
from fedmocha.device_agent.machine import Agent
from fedmocha.protocol.messages import Goodbye, PullData
from fedmocha.protos.codec import encode
from support.processes import Fleet, wait_until, write_devices
from support.streams import ADMISSION, hand_coordinator

MODEL = Path(__file__).parents[2] / "fixtures/release-0.2.0/models/softmax/model.npz"
DONE = Goodbye("training is over", 0)


def refusing(code, reason):
    def answer(context):
        context.abort(code, reason)
        yield

    return answer


def sending(frame):
    def answer(context):
        context.send_initial_metadata(ADMISSION)
        yield frame if isinstance(frame, bytes) else encode(frame)

    return answer


FAULTS = {
    "does not fit": sending(Goodbye("d does not fit the fleet", 2)),
    "is private": sending(Goodbye("the job is private", 1)),
    "credential is unknown": refusing(StatusCode.UNAUTHENTICATED, "its credential is unknown"),
    "invite has been": refusing(StatusCode.UNAUTHENTICATED, "the invite has been revoked: ask"),
    "connected already": refusing(StatusCode.ALREADY_EXISTS, "'d' is connected already"),
    "false update": refusing(StatusCode.INVALID_ARGUMENT, "a false update"),
    "past the limit": refusing(StatusCode.RESOURCE_EXHAUSTED, "message larger than max"),
    "message": sending(b"\xff\xff\xff"),
}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(setbacks, "FIRST_PAUSE", 0.01)


def in_turn(*answers):
    """The last answer is repeated."""
    answers = list(answers)

    def train(sent, context):
        yield from (answers.pop(0) if answers[1:] else answers[0])(context)
        for _ in sent:
            pass

    return hand_coordinator(train)


def device(folder, address, *, model=True, **options):
    if model:
        shutil.copy(MODEL, folder)
    return Device(folder, name="d", insecure=True, coordinator=str(address), **options)


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_ends_a_new_device_and_is_waited_out_by_one_with_a_model(tmp_path, caplog, cause):
    with in_turn(*[FAULTS[cause]] * 5, sending(DONE)) as address:
        with device(tmp_path, address, model=False) as new:
            with pytest.raises(FedmochaError, match=cause):
                new.wait(20)
            with pytest.raises(FedmochaError, match=cause):
                new.add(np.eye(5), range(5))
        with device(tmp_path, address) as settled:
            assert settled.wait(20) == DONE.reason and settled.model is not None
            assert settled._added.read() is None
    (line,) = [each.message for each in caplog.records if each.levelname == "ERROR"]
    assert cause in line and "trying again" in line


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (Agent, "receive", KeyError("a bug")),
        (Agent, "receive", MemoryError()),
        (AddedRows, "poll", FedmochaError("cannot use rows.db")),
        (daemon, "save_state", FedmochaError("No space left on device")),
    ],
)
def test_a_failure_of_its_own_is_waited_out(tmp_path, monkeypatch, caplog, owner, name, error):
    failures, real, mended = [error] * 2, getattr(owner, name), threading.Event()

    def failing(*arguments):
        if failures:
            raise failures.pop()
        mended.set()
        return real(*arguments)

    def answer(context):
        yield from sending(PullData())(context)
        if mended.wait(0.1):
            yield encode(DONE)
        context.abort(StatusCode.UNAVAILABLE, "again")

    monkeypatch.setattr(owner, name, failing)
    with in_turn(answer) as address, device(tmp_path, address) as settled:
        assert settled.wait(20) == DONE.reason
    assert caplog.text.count("keeping the model") == 1


@pytest.mark.parametrize("how", ["revoked", "replaced"])
def test_a_revocation_ends_it(tmp_path, how):
    order = refusing(StatusCode.UNAUTHENTICATED, f"the credential of 'd' has been {how}")
    with (
        in_turn(order) as address,
        device(tmp_path, address) as settled,
        pytest.raises(InputError, match=how),
    ):
        settled.wait(20)


def test_being_admitted_and_sent_away_does_not_put_off_giving_up(tmp_path):
    with (
        in_turn(FAULTS["does not fit"]) as address,
        device(tmp_path, address, give_up_after=0.5) as settled,
        pytest.raises(FedmochaError, match=r"gave up after 0\.5 s"),
    ):
        settled.wait(20)


def test_a_long_pause_holds_up_neither_a_waiting_program_nor_a_stop(tmp_path, monkeypatch):
    monkeypatch.setattr(setbacks, "FIRST_PAUSE", 3600.0)
    with in_turn(FAULTS["does not fit"]) as address, device(tmp_path, address) as settled:
        settled.add(np.eye(20), np.arange(20) % 2)
        wait_until(lambda: settled._daemon._setback)
        settled.add(np.eye(20), np.arange(20) % 2)
        with pytest.raises(InputError, match="does not fit"):
            settled.wait_for_model()
        settled.stop()
        assert settled.wait(20) == "stopped"


def test_the_pauses_grow_to_a_minute(monkeypatch):
    monkeypatch.undo()
    run = setbacks.Setbacks()
    pauses = [run.pause_after(InputError("no")) for _ in range(9)]
    assert 0.5 <= pauses[0] <= 1 and all(30 <= pause <= 60 for pause in pauses[6:])


@pytest.mark.slow
def test_a_real_agent_outlives_a_lost_registry_and_a_private_job(tmp_path):
    (file,) = write_devices(tmp_path / "data", 1)
    with Fleet(tmp_path) as fleet:
        usual = fleet.coordinator("--devices", 1, "--lam", 0.1)
        agent = fleet.agent(file)
        agent.says("wrote")
        usual.kill()
        address, model = fleet.address, (tmp_path / "d0/model.npz").read_bytes()
        shutil.copytree(fleet.state, tmp_path / "backup")
        for lost, words, cause in (
            ("state.npz", ("--epsilon", 1), "--epsilon"),
            ("access.db", (), "the invite is unknown"),
            ("*", (), "not the coordinator that made the invite"),
        ):
            for path in fleet.state.glob(lost):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            changed = fleet.coordinator("--devices", 1, "--listen", address, *words)
            agent.says(cause)
            changed.kill()
        assert (tmp_path / "d0/model.npz").read_bytes() == model
        shutil.rmtree(fleet.state)
        (tmp_path / "backup").rename(fleet.state)
        usual.start()
        agent.says("connected to", times=agent.log.count("connected to") + 1)
        assert agent.running
