"""The worked example of a method, added to a copy of the source, and the fault simulation for it.

`python -m support.fedavg FIRST LAST`, in the tests folder, runs a range of seeds by hand.
"""

import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from fedmocha.core.job import Job
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.methods.registry import METHODS
from fedmocha.protocol.messages import FitResult
from fedmocha.protos.codec import decode_downlink
from support.chaos import FaultPlan, design

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "tests/methods/fedavg"
SOURCES = ("src", "protos/src", "coordinator/src", "device_agent/src")


def insert(path, after, line):
    text, found = re.subn(after, lambda match: match[0] + line, path.read_text("utf-8"), count=1)
    assert found, f"{path} has no {after}"
    path.write_text(text, "utf-8")


def add_fedavg(copy):
    """Copy the source, and take the steps of "Adding a method" in docs/development.md."""
    for source in SOURCES:
        shutil.copytree(ROOT / source, copy / source)
    shutil.copy(ROOT / "protos/generate.py", copy / "protos")

    shutil.copytree(EXAMPLE / "example", copy / "src/fedmocha/methods/fedavg")

    registry = copy / "src/fedmocha/methods/registry.py"
    insert(registry, r"import Dual\n", "from fedmocha.methods.fedavg.method import FedAvg\n")
    insert(registry, r"_REGISTERED = \(\n", "    FedAvg(),\n")

    protos = copy / "protos/src/fedmocha/protos/v1"
    insert(protos / "payloads.proto", r"\Z", (EXAMPLE / "payloads.proto").read_text("utf-8"))
    for envelope, field in (
        ("FitRequest", "FedAvgRequest fed_avg_request = 99;"),
        ("FitResult", "FedAvgResult fed_avg_result = 99;"),
    ):
        insert(protos / "device.proto", rf"(?s)message {envelope} {{.*?oneof payload {{\n", field)
    subprocess.run([sys.executable, copy / "protos/generate.py"], check=True)


def python_in(copy, *words):
    """Run Python on the copy, and return what it prints."""
    path = os.pathsep.join(map(str, [*(copy / each for each in SOURCES), ROOT / "tests"]))
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def fixed_point(tables, job, steps=5):
    """Where FedAvg ends under the squared loss, in closed form.

    A device's steps take w to best + (I − rate·H)^steps · (w − best), with its own H and best.
    """
    system, right = 0, 0
    for table in tables:
        x = design(table)
        identity = np.eye(x.shape[1])
        hessian = x.T @ x / len(x) + 2 * job.lam * identity
        best = np.linalg.solve(hessian, x.T @ table.target / len(x))
        one_step = identity - job.step_size / x.shape[1] * hessian
        progress = identity - np.linalg.matrix_power(one_step, steps)
        system, right = system + progress, right + progress @ best
    return np.linalg.solve(system, right)


class FedAvgFaultPlan(FaultPlan):
    def draw_job(self):
        return Job(method="fedavg", loss="squared", scale="none", lam=0.1, step_size=0.4, tol=1e-5)

    def arrive_down(self, host, stream, data):
        if host.stream is None or stream not in (None, host.stream):
            return
        for answer in host.agent.receive(decode_downlink(data), FlopMeter(host.speed)):
            lies = self.now < self.fault_seconds and self.luck.random() < self.lies
            if lies and isinstance(answer, FitResult):
                weights = answer.payload.weights
                answer.payload.weights = self.luck.choice([weights * np.nan, weights[1:], -weights])
            self.send(host, "up", answer, self.now)

    def check_safety(self):
        if self.luck.random() < 0.05 and (model := self.coordinator.model()):
            assert np.isfinite(model.weights).all()
            assert all(
                self.coordinator.devices[name].status != "left-out" for name in model.devices
            )

    def check_outcome(self):
        coordinator = self.coordinator
        assert coordinator.phase == "finished" and coordinator.converged, "it did not converge"
        model = self.check_delivered(tolerance=0)
        versions = (coordinator.devices[name].data_version for name in self.hosts)
        wanted = fixed_point(list(map(self.tables.get, versions)), self.job)
        for name in self.hosts:
            np.testing.assert_allclose(model.weights_of(name)[0], wanted, atol=1e-3)


def run_seeds(first, last):
    logging.disable()
    for seed in range(first, last + 1):
        try:
            FedAvgFaultPlan(seed).run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    print(f"{last + 1 - first} seeds passed")


if __name__ == "__main__":
    if "fedavg" in METHODS:
        run_seeds(int(sys.argv[1]), int(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            add_fedavg(Path(folder))
            print(python_in(Path(folder), "-m", "support.fedavg", *sys.argv[1:]), end="")
