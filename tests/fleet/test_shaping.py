"""A device's link, shaped on each kind of network that Docker makes."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.namespaces import two_hosts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not Path("/dev/net/tun").exists(), reason="needs /dev/net/tun"),
]

# Behind the gateway, so that reaching them takes the default routes.
FAR = {4: "198.51.100.1", 6: "2001:db8:1::1"}
LISTEN = """
import socket, sys
with socket.create_server(("::", 7500), family=socket.AF_INET6, dualstack_ipv6=True):
    print(flush=True)
    sys.stdin.read()
"""
SHAPE_AND_DIAL = """
import socket, sys, threading
from fedmocha.fleet.link import Shaping, shape

if relay := shape(Shaping(32, 32, 20, mtu=int(sys.argv[1]))):
    threading.Thread(target=relay.run, daemon=True).start()
for host in sys.argv[2:]:
    socket.create_connection((host, 7500), 30).close()
print(open("/sys/class/net/inner/mtu").read())
"""


@pytest.mark.parametrize(
    ("network", "asked", "reached", "mtu"),
    [
        ([4], 576, [4], 576),
        ([4, 6], 576, [4], 576),
        ([4, 6], 1500, [4, 6], 1500),
        ([6], 576, [6], 1280),
    ],
)
def test_the_shaped_link_keeps_its_routes(network, asked, reached, mtu):
    with two_hosts() as (gateway, device):
        for number, host in enumerate((gateway, device), 1):
            if 6 in network:
                host.run("ip", "address", "add", f"2001:db8::{number}/64", "dev", "eth0", "nodad")
        if 4 not in network:
            device.run("ip", "-4", "address", "flush", "dev", "eth0")
        for version in network:
            gateway.run("ip", "address", "add", FAR[version], "dev", "lo")
            via = gateway.ip if version == 4 else "2001:db8::1"
            device.run("ip", "route", "add", "default", "via", via)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*gateway.prefix, sys.executable, "-c", LISTEN], **pipes) as far:
            far.stdout.readline()
            hosts = [FAR[version] for version in reached]
            done = device.run(sys.executable, "-c", SHAPE_AND_DIAL, str(asked), *hosts)
    assert int(done.stdout) == mtu
