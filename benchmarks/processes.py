"""The processes of one measurement, which all end with it."""

import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.data import ROOT
from fedmocha.coordinator.access.invites import make_invite
from fedmocha.protos.invite import OPERATOR_FILE

FEDMOCHA = Path(sys.executable).with_name("fedmocha")
_PATIENCE = 300


def module(name, python=sys.executable):
    return python, "-m", f"benchmarks.{name}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


def peak_megabytes(process):
    """0 once it has ended. The peak that `wait4` reports would include its parent's."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0.0


class Processes(ExitStack):
    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._logs = {}

    def start(self, *words, env=None):
        log = self.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        process = subprocess.Popen(list(map(str, words)), cwd=ROOT, env=env, text=True, **pipes)
        self.enter_context(process)
        self.callback(process.kill)
        self._logs[process] = log
        return process

    def kill(self, process):
        del self._logs[process]
        process.kill()
        process.wait()

    def wait_for(self, condition, seconds=_PATIENCE, every=0.02):
        """Returns the condition's first true value. Fails as soon as any of the processes does."""
        give_up_at = time.monotonic() + seconds
        while not (value := condition()):
            for process, log in self._logs.items():
                if process.poll():
                    log.seek(0)
                    raise RuntimeError(f"{process.args[:4]} failed:\n{log.read()[-2000:]}")
            if time.monotonic() > give_up_at:
                raise TimeoutError(f"still waiting after {seconds} s")
            time.sleep(every)
        return value

    @property
    def state(self):
        return self.folder / "coordinator"

    def coordinator(self, devices, *options, port=0):
        """With TLS, checkpoints and the page, as by default."""
        where = ("--state", self.state, "--listen", f"127.0.0.1:{port}")
        process = self.start(FEDMOCHA, "coordinator", *where, "--devices", devices, *options)
        self.wait_for((self.state / OPERATOR_FILE).exists)
        return process

    def invite(self, uses, address=None):
        return make_invite(self.state, 3600, uses=uses, address=address).format()

    def agent(self, file, invite):
        """Returns the process, and the file that its model will be written to."""
        state = self.folder / f"agent-{file.stem}"
        process = self.start(FEDMOCHA, "agent", file, "--join", invite, "--state", state)
        return process, state / "model.npz"
