"""Devices and operators whose environment names an HTTP proxy."""

import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from fedmocha.core.errors import FedmochaError
from fedmocha.protos.address import Address
from fedmocha.protos.client import Client
from fedmocha.protos.proxy import proxy_for
from support.namespaces import two_hosts
from support.outcomes import JOB
from support.processes import Fleet, write_devices
from support.wires import Proxy

# Not loopback by its looks, so it gets a proxy, yet the system dials it as 127.0.0.1.
NEARBY = "127.1"
# Nothing listens here, so only a proxy that knows the name gets anywhere.
AFAR = Address(NEARBY, 1)


@pytest.fixture(autouse=True)
def no_proxy_of_the_machines(monkeypatch):
    for name in ("grpc", "https", "http", "no", "no_grpc"):
        monkeypatch.delenv(f"{name}_proxy", raising=False)
        monkeypatch.delenv(f"{name}_proxy".upper(), raising=False)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("proxies")) as fleet:
        fleet.coordinator("--devices", 9, *JOB)
        yield fleet


def phase(fleet, address):
    with Client(replace(fleet.operator, addresses=(address,))) as client:
        return client.status().phase


def test_an_agent_joins_through_a_proxy_with_a_login_and_returns_through_it(fleet):
    with Proxy(fleet, str(AFAR), login="me:p@ss") as proxy:
        env = {"HTTPS_PROXY": f"me:p%40ss@{proxy.address}"}
        agent = fleet.agent(write_devices(fleet.folder, 1)[0], "--coordinator", AFAR, env=env)
        agent.says("connected to")
        proxy.cut()
        agent.says("connected to", times=2)


@pytest.mark.parametrize("exempt", ["", f"example.test, {NEARBY}"])
def test_a_coordinator_that_the_proxy_cannot_reach_is_dialled_directly(fleet, monkeypatch, exempt):
    address = fleet.operator.addresses[0]._replace(host=NEARBY)
    with Proxy(fleet, known=None) as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy.address}")
        monkeypatch.setenv("no_proxy", exempt)
        assert phase(fleet, address) == "waiting"
    assert set(proxy.asked) == (set() if exempt else {str(address)})


def test_a_proxy_that_never_answers_is_passed_by(fleet, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{mute.getsockname()[1]}")
        assert phase(fleet, fleet.operator.addresses[0]._replace(host=NEARBY)) == "waiting"


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("http://me:hunter2@{}", r"proxy 127.0.0.1:\d+ \(\$http_proxy\): the proxy wants a login"),
        ("http://me:right@{}", "the proxy cannot reach it"),
        ("http://me:hunter2@127.0.0.1:1", "nothing listens at the proxy's address"),
        ("socks5://me:hunter2@{}", r"proxy in \$http_proxy is not used.*nothing listens there"),
        ("http://me:hunter2@[", r"proxy in \$http_proxy is not used"),
    ],
)
def test_an_error_names_the_proxy_and_not_its_password(fleet, monkeypatch, url, complaint):
    with Proxy(fleet, known=None, login="me:right") as proxy:
        monkeypatch.setenv("http_proxy", url.format(proxy.address))
        with pytest.raises(FedmochaError, match=complaint) as failure:
            phase(fleet, AFAR)
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    ("exempt", "spared", "not_spared"),
    [
        ("*", "a.test", None),
        ("", "localhost", "a.test"),
        (".a.test", "b.a.test", "ba.test"),
        ("x,*.A.test", "a.test", "test"),
        ("a.test:7447,b.test:443", "a.test", "b.test"),
        ("192.0.2.1", "192.0.2.1", "192.0.2.10"),
        ("192.0.2.0/25 2001:db8::/32", "2001:db8::1", "192.0.2.200"),
    ],
)
def test_no_proxy_is_read_as_other_programs_read_it(monkeypatch, exempt, spared, not_spared):
    monkeypatch.setenv("http_proxy", "http://proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", exempt)
    assert proxy_for(Address(spared, 7447)) is None
    assert not not_spared or proxy_for(Address(not_spared, 7447)).address == ("proxy.test", 3128)


# It forwards as any proxy does, but within a namespace that has only the coordinator.
PROXY = """
import asyncio

async def carry(source, sink):
    while data := await source.read(65536):
        sink.write(data)

async def join(near_in, near_out):
    host, _, port = (await near_in.readuntil(b"\\r\\n\\r\\n")).split()[1].decode().rpartition(":")
    far_in, far_out = await asyncio.open_connection(host, port)
    near_out.write(b"HTTP/1.1 200 OK\\r\\n\\r\\n")
    await asyncio.gather(carry(near_in, far_out), carry(far_in, near_out))

async def main():
    await (await asyncio.start_server(join, "0.0.0.0", 3128)).serve_forever()

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["through", "beside", "exempt"])
def test_an_invite_of_several_addresses(tmp_path, request, way):
    (file,) = write_devices(tmp_path / "data", 1)
    with two_hosts() as (server, device), Fleet(tmp_path) as fleet:
        inner = "198.51.100.1"
        server.run("ip", "address", "add", f"{inner}/32", "dev", "lo")
        env = {"http_proxy": f"http://{server.ip}:3128"}
        if way == "through":
            proxy = subprocess.Popen([*server.prefix, sys.executable, "-c", PROXY])
            request.addfinalizer(lambda: (proxy.kill(), proxy.wait()))
        if way == "exempt":
            env["no_proxy"] = "192.0.2.0/24"
        listen = f"{inner if way == 'through' else server.ip}:7447"
        words = ("--listen", listen, "--devices", 1, *JOB, "--exit-when-done")
        fleet.coordinator(*words, prefix=server.prefix)
        addresses = tuple(Address(host, 7447) for host in ("203.0.113.1", server.ip, inner))
        invite = replace(fleet.invite(), addresses=addresses)
        agent = fleet.agent(
            file, "--give-up-after", 30, invite=invite, env=env, prefix=device.prefix
        )
        assert agent.wait() == 0


def test_a_client_finds_its_way_anew_once_the_old_one_fails(fleet, monkeypatch):
    with Client(replace(fleet.operator, addresses=(AFAR,))) as client:
        with pytest.raises(FedmochaError, match="nothing listens there"):
            client.status()
        with Proxy(fleet, str(AFAR)) as proxy:
            monkeypatch.setenv("https_proxy", proxy.address)
            assert client.status().phase == "waiting"
