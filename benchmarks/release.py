"""A whole command, by this checkout or by a release, which is taken from git."""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks.data import ROOT, MissingData
from benchmarks.processes import Processes, peak_megabytes

_COMMITS = {"0.1.0": "c23e32e", "0.2.0": "aedb530"}
_SOURCES = ("src", "protos/src", "coordinator/src", "device_agent/src")
_MOST_MEGABYTES = 8_000


class Spent(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    result: dict | None
    """None if it was stopped for its time or memory."""


@cache
def _released(commit):
    folder = ROOT / ".venv-peers" / commit
    if not folder.exists():
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
        if archive.returncode:
            raise MissingData(f"needs the commit {commit}")
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    if not (compiler := folder / "compiler").exists():  # The releases' kernels need it.
        install = ("pip", "install", "--quiet", "--no-deps", "--target", compiler)
        subprocess.run([sys.executable, "-m", *install, "numba", "llvmlite"], check=True)
    paths = os.pathsep.join(str(folder / each) for each in (*_SOURCES, "compiler"))
    env = os.environ | {"PYTHONPATH": paths}
    with tempfile.TemporaryDirectory() as out:  # Compiles its kernels.
        words = ["simulate", "demo", "--lam=1", "--out", out]
        subprocess.run([sys.executable, "-m", "fedmocha.cli", *words], env=env, capture_output=True)
    return env


def printed_by(script, *words, release):
    """The output of a Python script, with the release in place of this checkout."""
    python = [sys.executable, "-P", "-c", script, *map(str, words)]
    return subprocess.check_output(python, env=_released(_COMMITS[release]), text=True)


def command(*words, release=None, most_seconds=900):
    env = _released(_COMMITS[release]) if release else None
    with Processes() as processes:
        start, cpu_before, peak = time.perf_counter(), sum(os.times()[2:4]), 0.0
        out = ("--out", processes.folder)
        process = processes.start(sys.executable, "-m", "fedmocha.cli", *words, *out, env=env)
        while process.poll() is None:
            peak = max(peak, peak_megabytes(process))
            if peak > _MOST_MEGABYTES or time.perf_counter() > start + most_seconds:
                processes.kill(process)
            time.sleep(0.02)
        seconds, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - cpu_before
        processes.wait_for(lambda: process.returncode <= 0)
        path = Path(processes.folder, "result.json")
        return Spent(
            seconds, cpu, peak, None if process.returncode else json.loads(path.read_text())
        )
