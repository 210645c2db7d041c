"""How soon the commands answer, the peak memory of a device with HAR rows, and its install."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks import flower, har
from benchmarks.data import HAR_SITTING, ROOT, fleet
from benchmarks.processes import FEDMOCHA, Processes, peak_megabytes
from benchmarks.slow_links import GRIDS, start_flower_device
from benchmarks.table import header, row
from fedmocha.tables.writers import write_fleet

_REPEATS = 5
_PHONE = "1"


def command_seconds(*words):
    def once():
        start = time.perf_counter()
        subprocess.run([FEDMOCHA, *words], stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start

    return median(once() for _ in range(_REPEATS))


def agent(*options):
    """From a CSV file and an invite: the seconds until it writes a model, and its peak memory."""
    with Processes() as processes:
        processes.coordinator(1, "--positive", HAR_SITTING, *options)
        paths = write_fleet(processes.folder / "rows", {_PHONE: fleet("har")[_PHONE]})
        invite, start = processes.invite(1), time.time()
        process, model = processes.agent(paths[_PHONE], invite)
        processes.wait_for(model.exists)
        return model.stat().st_mtime - start, peak_megabytes(process)


def flower_megabytes(fits=10):
    with Processes() as processes:
        _, port = flower.server(processes, 1, 10**9, 1)
        phone, recipe = har.split(0)[_PHONE], GRIDS["SGD"][0]
        process, _ = start_flower_device(processes, port, _PHONE, phone, recipe, fits)
        process.stdout.readline()
        return peak_megabytes(process)


def install_megabytes():
    """Bytecode included, which pip writes as it installs."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "pip", "install", "-qt", folder, ROOT], check=True)
        return sum(each.stat().st_size for each in Path(folder).rglob("*") if each.is_file()) / 1e6


def report():
    header("What", "Seconds")
    row("`fedmocha --help`", command_seconds("--help"))
    with Processes() as processes:
        processes.coordinator(1)
        row("`fedmocha status`", command_seconds("status", "--state", processes.state))
    one_round = (agent("--lam=5e-4", "--max-rounds=1")[0] for _ in range(_REPEATS))
    row("An agent's start to its first reply and model", median(one_round))
    header("Device", "Peak memory, MB")
    row("`fedmocha agent`, λ given", agent("--lam=5e-4")[1])
    row("`fedmocha agent`, cross-validating", agent()[1])
    row("`fedmocha agent`, trees", agent("--model=trees")[1])
    row("Flower's bare client, SGD in NumPy", flower_megabytes())
    header("Install", "On the disk, MB")
    row("`pip install .`, without pip itself", install_megabytes())
