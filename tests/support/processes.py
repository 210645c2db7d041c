"""Real coordinator and agent processes, for tests.

with Fleet(tmp_path) as fleet:
    files = write_devices(tmp_path / "data", 3)
    fleet.coordinator("--devices", 3, "--lam", 0.1)
    agents = [fleet.agent(file) for file in files]
    fleet.wait_for(lambda status: status["phase"] == "finished")
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import psutil

from fedmocha.coordinator.access.invites import make_invite
from fedmocha.protos.channel import open_channel
from fedmocha.protos.invite import OPERATOR_FILE, Invite
from fedmocha.protos.plain import plain
from fedmocha.protos.v1 import status_pb2, status_pb2_grpc

PATIENCE = 120
COMMAND = (sys.executable, "-m", "fedmocha.cli")


def wait_until(condition, what="the condition", seconds=PATIENCE):
    """Poll until `condition()` is truthy, and return that value."""
    give_up_at = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return value


def _environment(extra):
    inherited = {key: value for key, value in os.environ.items() if "FEDMOCHA" not in key}
    return inherited | (extra or {})


def fedmocha(*words, env=None, prefix=()):
    """Run one command to its end. No command may ever show a traceback."""
    done = subprocess.run(
        [*prefix, *COMMAND, *map(str, words)],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env=_environment(env),
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def write_devices(folder, count, rows=40, features=4, seed=0):
    """One CSV file of related two-class rows for each device, called d0, d1 and so on."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(seed)
    common = random.normal(size=features)
    header = ",".join([*(f"f{j}" for j in range(features)), "label"])
    files = [folder / f"d{t}.csv" for t in range(count)]
    for file in files:
        x = random.normal(size=(rows, features))
        score = x @ (common + 0.4 * random.normal(size=features)) + 0.5 * random.normal(size=rows)
        np.savetxt(file, np.c_[x, score > 0], "%.6g", ",", header=header, comments="")
    return files


class Process:
    """A command in the background. Its output, of both kinds, is in `log`."""

    def __init__(self, words, log_file, env=None, prefix=(), command=None):
        self._command = [*prefix, *(command or COMMAND), *map(str, words)]
        self._environment = _environment(env)
        self._log_file = log_file
        self.start()

    def start(self):
        """Also starts the same command again, once it has ended."""
        with self._log_file.open("a") as log:
            self._popen = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=self._environment
            )
        self.pid = self._popen.pid

    @property
    def log(self):
        return self._log_file.read_text()

    @property
    def running(self):
        return self._popen.poll() is None

    def says(self, text, times=1):
        def said():
            ended = not self.running
            found = self.log.count(text) >= times
            assert found or not ended, f"ended without saying {text!r}:\n{self.log}"
            return found

        wait_until(said, f"{text!r} in {self._log_file}")

    def signal(self, number):
        self._popen.send_signal(number)

    def wait(self):
        return self._popen.wait(PATIENCE)

    def kill(self):
        self._popen.kill()
        self._popen.wait()


class Fleet:
    """A state folder and the processes around it, all of which end with the `with` block."""

    def __init__(self, folder, *, insecure=False):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.state = self.folder / "coordinator"
        self.insecure = insecure
        self.processes = []
        self._invite = None

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for process in self.processes:
            if process.running:
                with suppress(psutil.Error):
                    for child in psutil.Process(process.pid).children(recursive=True):
                        child.kill()
            process.kill()
            if failure:
                print(f"--- process {process.pid}\n{process.log[-3000:]}")
        for process in self.processes:
            assert failure or "Traceback" not in process.log, process.log

    def start(self, *words, **options):
        log_file = self.folder / f"{len(self.processes)}-{words[0]}.log"
        self.processes.append(Process(words, log_file, **options))
        return self.processes[-1]

    def coordinator(self, *words, **options):
        """On a free port of loopback, which it keeps across restarts. Later words win."""
        usual = ["--state", self.state, "--listen", "127.0.0.1:0", "--page", "off"]
        usual += ["--insecure"] * self.insecure
        process = self.start("coordinator", *usual, *words, **options)
        process.says("listening on")
        return process

    @property
    def operator(self):
        return Invite.read(self.state / OPERATOR_FILE)

    @property
    def address(self):
        return str(self.operator.addresses[0])

    def invite(self, seconds=3600, **options):
        return make_invite(self.state, seconds, **options)

    def agent(self, file, *words, invite=None, state=None, **options):
        """Its state folder is `fleet.folder / file.stem`, unless another is given."""
        if self.insecure:
            join = ["--insecure", "--coordinator", self.address]
        else:
            if invite is None:
                invite = self._invite = self._invite or self.invite(uses=100_000)
            join = ["--join", invite.format()]
        state = state or self.folder / file.stem
        usual = ["--state", state, "--normal-priority", *join]
        return self.start("agent", file, *usual, *words, **options)

    def status(self):
        """As `status --json` has it, with the devices by name; None while nothing answers."""
        with suppress(grpc.RpcError), open_channel(self.operator) as channel:
            request = status_pb2.GetStatusRequest(limit=10_000)
            status = plain(status_pb2_grpc.StatusStub(channel).GetStatus(request, timeout=30))
            return status | {"devices": {device["name"]: device for device in status["devices"]}}
        return None

    def wait_for(self, condition, seconds=PATIENCE):
        """Returns the first status that meets the condition."""

        def met():
            status = self.status()
            return status if status and condition(status) else None

        return wait_until(met, "a status", seconds)
