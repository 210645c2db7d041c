"""Running out of memory gives one line with advice, in whichever process it happens."""

import shutil
import sys

import psutil
import pytest

from fedmocha.core.errors import FedmochaError
from fedmocha.protos.client import Client
from support.outcomes import JOB, settle
from support.processes import Fleet, fedmocha, write_devices

pytestmark = pytest.mark.skipif(not shutil.which("prlimit"), reason="needs Linux's prlimit")

CAPPED = ("prlimit", f"--as={3 * 2**30}")
# With 30,000 rows, one design matrix takes more than the cap.
WIDE = ("--kernel", "rbf", "--components", 32768, "--lam", 0.1)
LINE = "fedmocha: out of memory: free some"
# No cap could single out one function, and then be lifted.
SHORT_OF_MEMORY = """
import os, sys, numpy
from fedmocha.cli.main import main

def greedy(name, real):
    def call(*arguments, **options):
        if os.path.exists(f"{os.environ['FLAGS']}/{name}"):
            bytearray(2**60)
        return real(*arguments, **options)
    return call

for name in ("savez", "arange"):
    setattr(numpy, name, greedy(name, getattr(numpy, name)))
sys.exit(main(sys.argv[4:]))
"""


@pytest.fixture(scope="module")
def tall(tmp_path_factory):
    return write_devices(tmp_path_factory.mktemp("tall"), 1, rows=30_000, features=2)[0]


@pytest.mark.parametrize("command", ["simulate", "run"])
def test_in_the_main_process_or_a_worker(tall, tmp_path, command):
    done = fedmocha(command, tall.parent, "--out", tmp_path, *WIDE, prefix=CAPPED)
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith(LINE)


def test_in_a_live_agent(tall, tmp_path):
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 1, *WIDE)
        agent = fleet.agent(tall, "--max-memory", 10**6, prefix=CAPPED)
        assert agent.wait() == 1 and agent.log.splitlines()[-1].startswith(LINE)


def test_in_a_live_coordinator(tmp_path):
    file = tmp_path / "many-classes.csv"
    file.write_text("x,label\n" + "".join(f"{i % 7},c{i % 300}\n" for i in range(3000)))
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 1, *WIDE)
        fleet.wait_for(bool)
        process = psutil.Process(coordinator.pid)
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 200 * 2**20,) * 2)
        fleet.agent(file)
        assert coordinator.wait() == 1 and coordinator.log.splitlines()[-1].startswith(LINE)


def test_a_checkpoint_or_a_query_that_finds_no_memory_does_not_end_the_service(tmp_path):
    files = write_devices(tmp_path / "data", 1)
    short = {"prefix": (sys.executable, "-c", SHORT_OF_MEMORY), "env": {"FLAGS": str(tmp_path)}}
    with Fleet(tmp_path) as fleet:
        (tmp_path / "savez").touch()
        coordinator = fleet.coordinator("--devices", 1, *JOB, **short)
        coordinator.says("out of memory: free some")
        (tmp_path / "savez").unlink()
        fleet.agent(files[0])
        settle(fleet, files)

        (tmp_path / "arange").touch()
        with Client.from_state(fleet.state) as client, pytest.raises(FedmochaError):
            client.omega()
        coordinator.says("out of memory: free some", times=2)
        assert coordinator.running
