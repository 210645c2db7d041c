"""Two hosts on one machine, joined by a cable and by nothing else. Needs root and iproute2."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pytest


class Host(NamedTuple):
    namespace: str
    ip: str
    """Its end of the cable is called eth0."""

    @property
    def prefix(self):
        """Put before a command to run it there."""
        return ("ip", "netns", "exec", self.namespace)

    def with_file(self, file, place):
        """As `prefix`, with `file` at `place`. The mount is the command's own."""
        return (*self.prefix, "sh", "-c", f'mount --bind {file} {place} && exec "$@"', "sh")

    def run(self, *words):
        return subprocess.run([*self.prefix, *words], check=True, capture_output=True, text=True)


@contextmanager
def two_hosts():
    if not shutil.which("ip") or os.geteuid() != 0:
        pytest.skip("needs root and iproute2 to make network namespaces")
    tag = secrets.token_hex(4)
    hosts = [Host(f"fedmocha-{tag}-{number}", f"192.0.2.{number}") for number in (1, 2)]
    with ExitStack() as stack:
        for host in hosts:
            made = subprocess.run(["ip", "netns", "add", host.namespace], capture_output=True)
            if made.returncode:
                pytest.skip(f"cannot make a network namespace: {made.stderr.decode()}")
            stack.callback(subprocess.run, ["ip", "netns", "delete", host.namespace], check=True)
        cable = f"ip link add eth0 type veth peer name eth0 netns {hosts[1].namespace}"
        hosts[0].run(*cable.split())
        for host in hosts:
            host.run("ip", "address", "add", f"{host.ip}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                host.run("ip", "link", "set", link, "up")
        yield hosts
