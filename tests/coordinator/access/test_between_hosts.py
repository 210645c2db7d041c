"""The commands of the security page, between two network namespaces."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.namespaces import two_hosts
from support.outcomes import JOB, assert_refused
from support.processes import Fleet, fedmocha, write_devices

pytestmark = pytest.mark.slow
MANUAL = Path(__file__).parents[3] / "docs" / "security.md"


@pytest.mark.parametrize("advertise", [(), ("--advertise", "fleet.example.test:7447")])
def test_three_commands_join_two_hosts(tmp_path, advertise):
    with two_hosts() as (server, device), Fleet(tmp_path) as fleet:
        # A second network, which the device cannot reach.
        server.run("ip", "address", "add", "198.51.100.1/24", "dev", "lo")
        (tmp_path / "hosts").write_text(f"{server.ip} fleet.example.test\n")
        there = device.with_file(tmp_path / "hosts", "/etc/hosts")
        words = ("--state", fleet.state, "--listen", "0.0.0.0:7447", "--devices", 2, *advertise)
        coordinator = fleet.start("coordinator", *words, prefix=server.prefix)
        invite = fedmocha("invite", "--state", fleet.state, "--uses", 2).stdout.strip()
        for file in write_devices(tmp_path / "data", 2):
            words = (file, "--join", invite, "--state", tmp_path / file.stem)
            fleet.start("agent", *words, prefix=there)
        coordinator.says(f"connected from {device.ip}", times=2)
        for agent in fleet.processes[1:]:
            agent.says("model.npz")
        operator = fedmocha("invite", "--state", fleet.state, "--operator").stdout.strip()
        status = json.loads(fedmocha("status", "--json", "--join", operator, prefix=there).stdout)
        assert [each["connected"] for each in status["devices"]] == [True, True]


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl on the PATH")
def test_grpcurl_reads_status_as_the_manual_shows(tmp_path):
    (command,) = re.findall(r"```sh\n(grpcurl.*?)```", MANUAL.read_text(), re.S)
    with two_hosts() as (server, other), Fleet(tmp_path) as fleet:
        words = ("--state", tmp_path / "fleet", "--listen", "0.0.0.0:7447", "--devices", 30)
        fleet.start("coordinator", *words, prefix=server.prefix).says("listening on")

        def grpcurl(host, line):
            words = [*host.prefix, "sh", "-c", line]
            return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=60)

        afar = command.replace("localhost", server.ip)
        renamed = afar.replace("-cacert", "-authority fedmocha -cacert")
        for host, line in ((server, command), (other, afar), (other, renamed)):
            done = grpcurl(host, line)
            assert done.returncode == 0, done.stderr
            assert json.loads(done.stdout)["phase"] == "waiting"
        assert "Unauthenticated" in grpcurl(other, afar.replace("Bearer", "Bearer x")).stderr


# Stands where mdns4 does on a Raspberry Pi: a module that only the C library asks.
NAME_SERVICE = r"""
#include <arpa/inet.h>
#include <netdb.h>
#include <nss.h>
#include <string.h>

enum nss_status _nss_nearby_gethostbyname2_r(const char *name, int family, struct hostent *host,
                                             char *buffer, size_t size, int *error, int *why) {
  static struct in_addr ip;
  static char *addresses[] = {(char *)&ip, 0}, *aliases[] = {0};
  if (family != AF_INET || strcmp(name, "raspberrypi.local")) {
    *why = HOST_NOT_FOUND;
    return NSS_STATUS_NOTFOUND;
  }
  inet_aton(IP, &ip);
  *host = (struct hostent){"raspberrypi.local", aliases, AF_INET, sizeof ip, addresses};
  return NSS_STATUS_SUCCESS;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_name_that_only_the_systems_name_service_knows(tmp_path):
    (file,) = write_devices(tmp_path / "data", 1)
    with two_hosts() as (server, device), Fleet(tmp_path) as fleet:
        build = [
            "cc",
            "-shared",
            "-fPIC",
            f'-DIP="{server.ip}"',
            "-xc",
            "-",
            "-olibnss_nearby.so.2",
        ]
        subprocess.run(build, input=NAME_SERVICE, text=True, cwd=tmp_path, check=True)
        (tmp_path / "nsswitch.conf").write_text("passwd: files\nhosts: files nearby\n")
        here, there = (
            {
                "prefix": host.with_file(tmp_path / "nsswitch.conf", "/etc/nsswitch.conf"),
                "env": {"LD_LIBRARY_PATH": str(tmp_path)},
            }
            for host in (server, device)
        )
        words = ("--listen", "raspberrypi.local:7447", "--devices", 1, *JOB, "--exit-when-done")
        fleet.coordinator(*words, **here)
        operator = ("status", "--join", fleet.invite(operator=True).format())
        assert fedmocha(*operator, **there).returncode == 0
        misspelt = fedmocha(*operator, "--coordinator", "rasberrypi.local:7447", **there)
        assert_refused(misspelt, 1, "the name is unknown")
        assert fleet.agent(file, "--give-up-after", 30, **there).wait() == 0


@pytest.mark.parametrize("listen", ["192.0.2.1", "[2001:db8::1]"])
def test_a_name_with_both_kinds_of_address_of_which_one_answers(tmp_path, listen):
    with two_hosts() as (server, device), Fleet(tmp_path) as fleet:
        for number, host in enumerate((server, device), 1):
            host.run("ip", "address", "add", f"2001:db8::{number}/64", "dev", "eth0", "nodad")
        (tmp_path / "hosts").write_text(f"{server.ip} fleet.test\n2001:db8::1 fleet.test\n")
        words = ("--listen", f"{listen}:7447", "--advertise", "fleet.test:7447", "--devices", 1)
        fleet.coordinator(*words, prefix=server.prefix)
        status = ("status", "--join", fleet.invite(operator=True).format())
        there = device.with_file(tmp_path / "hosts", "/etc/hosts")
        assert fedmocha(*status, prefix=there).returncode == 0
        assert fedmocha(*status, "--coordinator", f"{listen}:7447", prefix=there).returncode == 0
