"""Who a running coordinator lets in, and who it refuses and logs."""

import json
import queue
import signal
import sqlite3
import stat
from contextlib import closing
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedmocha.cli.main import main
from fedmocha.coordinator.access.gate import FAILURES_AT_ONCE
from fedmocha.protocol.messages import Hello
from fedmocha.protocol.outline import Welcome
from fedmocha.protos.channel import open_channel
from fedmocha.protos.codec import PING
from fedmocha.protos.invite import Invite
from fedmocha.protos.v1 import control_pb2, status_pb2
from fedmocha.protos.v1.status_pb2_grpc import StatusStub
from fedmocha.storage.folder import new_secret
from support.processes import Fleet, fedmocha, wait_until, write_devices
from support.streams import HandDevice

Code = grpc.StatusCode


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Its tests must not be refused so often that they are throttled."""
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.coordinator("--devices", 1000, "--lam", 0.1)
        fleet.wait_for(bool)
        yield fleet


def audited(fleet):
    return [json.loads(line) for line in (fleet.state / "audit.log").read_text().splitlines()]


def assert_refused(fleet, invite, name, secret, reason):
    with HandDevice(invite, name, secret) as device:
        assert not device.admitted
        code, details = device.ending()
    assert code == Code.UNAUTHENTICATED and reason in details
    entry = audited(fleet)[-1]
    assert (entry["event"], entry["name"], entry["host"]) == ("refused", name, "127.0.0.1")
    assert details in fleet.processes[0].log


def enrolled(fleet, name):
    secret, invite = new_secret(), fleet.invite()
    with HandDevice(invite, name, secret) as device:
        assert device.admitted
    return invite, secret


def call(invite, method):
    with open_channel(invite) as channel:
        try:
            list(channel.unary_stream(method)(b"", timeout=60))
        except grpc.RpcError as error:
            return error.code()
    return Code.OK


def test_no_credential_is_refused(fleet):
    assert_refused(
        fleet, replace(fleet.operator, secret=""), "nobody", "", "must show a credential"
    )


def test_a_used_or_expired_invite_is_refused_but_its_device_needs_it_no_more(fleet):
    invite, secret = enrolled(fleet, "first")
    assert audited(fleet)[-1]["event"] == "joined"
    assert_refused(fleet, invite, "second", new_secret(), "used up")
    assert_refused(fleet, fleet.invite(seconds=-1), "late", new_secret(), "expired")
    with HandDevice(replace(invite, secret=""), "first", secret) as device:
        assert isinstance(device.greet(), Welcome)


def test_a_device_speaks_only_as_itself(fleet):
    enrolled(fleet, "victim")
    invite, secret = enrolled(fleet, "poser")
    assert_refused(fleet, invite, "victim", secret, "is that of 'poser'")
    assert_refused(fleet, fleet.invite(), "victim", new_secret(), "is taken")
    with HandDevice(invite, "poser", secret) as device:
        device.send(Hello("victim", 1, True))
        assert device.ending() == (Code.INVALID_ARGUMENT, "'poser' may speak only as itself")
    assert audited(fleet)[-1]["event"] == "refused"
    assert "victim" not in fleet.status()["devices"]


def test_every_call_but_the_health_check_needs_an_operator(tmp_path):
    methods = [
        f"/{service.full_name}/{method.name}"
        for module in (status_pb2, control_pb2)
        for service in module.DESCRIPTOR.services_by_name.values()
        for method in service.methods
    ] + ["/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 2, "--lam", 0.1)
        invite, secret = enrolled(fleet, "curious")
        device = replace(invite, secret=secret)
        assert {call(device, method) for method in methods} == {Code.UNAUTHENTICATED}
        assert [entry["call"] for entry in audited(fleet)[-len(methods) :]] == methods
        with open_channel(replace(invite, secret="")) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health.SERVING

        # Failures are throttled, which shuts out neither a known device nor an operator.
        codes = [call(invite, methods[0]) for _ in range(3 * FAILURES_AT_ONCE)]
        throttled = codes.count(Code.RESOURCE_EXHAUSTED)
        refusals = sum(entry["event"] == "refused" for entry in audited(fleet))
        assert throttled > 0 and refusals == len(methods) + len(codes) - throttled
        with HandDevice(invite, "curious", secret) as known:
            assert known.admitted
        assert fleet.status()["phase"] == "waiting"


def test_an_operators_invite_works_from_anywhere_until_revoked(fleet):
    text = fedmocha("invite", "--state", fleet.state, "--operator", "--name", "alice").stdout
    done = fedmocha("status", "--json", env={"FEDMOCHA_INVITE": text})
    assert json.loads(done.stdout)["phase"] == "waiting"
    assert fedmocha("revoke", "alice", "--state", fleet.state).returncode == 0
    assert call(Invite.parse(text), "/fedmocha.v1.Status/GetStatus") == Code.UNAUTHENTICATED


@pytest.mark.parametrize("ending", ["revoked", "cancelled", "expired"])
def test_an_operators_open_calls_end_with_the_credential(fleet, ending):
    invite = fleet.invite(operator=True, name=f"to be {ending}")
    held_back = queue.SimpleQueue()
    with open_channel(invite) as channel, open_channel(fleet.operator) as owners:
        stop = channel.stream_unary("/fedmocha.v1.Control/Stop").future(iter(held_back.get, None))
        theirs, ours = (
            StatusStub(each).WatchRounds(status_pb2.WatchRoundsRequest(), timeout=60)
            for each in (channel, owners)
        )
        theirs.initial_metadata()
        if ending == "expired":
            with closing(sqlite3.connect(fleet.state / "access.db")) as registry, registry:
                registry.execute("UPDATE secrets SET expires = 0 WHERE name = 'to be expired'")
        else:
            whom = "--invites" if ending == "cancelled" else "to be revoked"
            assert main(["revoke", whom, "--state", str(fleet.state)]) == 0
        assert theirs.code() == Code.UNAUTHENTICATED and ending in theirs.details()
        held_back.put(b"")
        held_back.put(None)
        assert stop.code() == Code.UNAUTHENTICATED
        assert ours.is_active()


def test_revoking_cuts_an_open_stream_at_once_and_for_good(fleet):
    invite, secret = fleet.invite(uses=5), new_secret()
    with HandDevice(invite, "stolen", secret) as device:
        device.greet()
        done = fedmocha("revoke", "stolen", "--state", fleet.state)
        assert done.returncode == 0 and "Ended 1 open invite" in done.stderr
        assert device.ending() == (
            Code.UNAUTHENTICATED,
            "the credential of 'stolen' has been revoked",
        )
    assert audited(fleet)[-1]["event"] == "revoked"
    fleet.wait_for(lambda status: status["states"].get("left-out") == 1)
    assert_refused(fleet, invite, "stolen", secret, "revoked")
    assert_refused(fleet, invite, "renamed", new_secret(), "the invite has been revoked")


def test_a_live_stream_keeps_its_name_and_a_dead_one_gives_it_up(fleet):
    invite, secret = enrolled(fleet, "twin")
    with HandDevice(invite, "twin", secret) as first:
        first.greet()
        with HandDevice(invite, "twin", secret) as clone:
            assert first.receive() == PING
            first.send(PING)
            assert clone.ending()[0] == Code.ALREADY_EXISTS
        assert isinstance(first.greet(), Welcome)
        with HandDevice(invite, "twin", secret) as restarted:
            assert isinstance(restarted.greet(), Welcome)
            assert first.ending()[0] == Code.UNAVAILABLE
            fleet.wait_for(lambda status: status["devices"].get("twin", {}).get("connected"))


def test_a_name_cannot_drive_a_terminal_or_forge_a_line(fleet):
    with HandDevice(fleet.invite(), "x\x1b[2J\nINFO all is well", new_secret()) as device:
        assert not device.admitted
    assert_refused(fleet, fleet.invite(seconds=-1), "../../x", new_secret(), "expired")
    assert "\x1b" not in fleet.processes[0].log + (fleet.state / "audit.log").read_text()


def test_an_agent_joins_returns_loses_its_state_and_is_revoked(tmp_path):
    (file,) = write_devices(tmp_path / "data", 1)
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 1, "--lam", 0.1, "--log-level", "debug")
        invite_file = tmp_path / "invite"
        invite_file.write_text(fedmocha("invite", "--state", fleet.state).stdout)
        usual = ("agent", file, "--normal-priority", "--log-level", "debug", "--state")
        agent = fleet.start(*usual, tmp_path / "old", "--join-file", invite_file)
        wait_until((tmp_path / "old" / "model.npz").exists)
        agent.kill()
        agent = fleet.start(*usual, tmp_path / "old")
        agent.says("connected to")

        lost = fleet.agent(file, state=tmp_path / "new")
        assert lost.wait() == 2 and "if this device lost its state folder" in lost.log
        named = fleet.invite(name="d0")
        returned = fleet.agent(file, state=tmp_path / "new", invite=named)
        wait_until((tmp_path / "new" / "model.npz").exists)
        assert agent.wait() == 2 and "replaced" in agent.log

        coordinator.signal(signal.SIGTERM)
        coordinator.wait()
        assert fedmocha("revoke", "d0", "--state", fleet.state).returncode == 0
        coordinator.start()
        assert returned.wait() == 2 and "revoked" in returned.log
        fleet.wait_for(lambda status: status["devices"]["d0"]["state"] == "left-out")

    secrets = [Invite.read(invite_file).secret, named.secret, fleet.operator.secret]
    secrets += [named.format(), (tmp_path / "new" / "device.key").read_text()]
    logs = "".join(each.log for each in fleet.processes) + (fleet.state / "audit.log").read_text()
    assert not any(secret in logs for secret in secrets)
    private = ("", "authority.key", "operator.token", "operator.invite", "access.db", "state.npz")
    for path in [*(fleet.state / name for name in private), tmp_path / "new" / "device.key"]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
