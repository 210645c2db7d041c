"""Flower, in an environment of its own and on 127.0.0.1 only."""

import os

from benchmarks.environments import python_with
from benchmarks.processes import free_port, module
from fedmocha.coordinator.access.authority import OwnAuthority

_REQUIREMENT = "flwr==1.42.0"
_SETTINGS = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_LOG_LEVEL": "ERROR",
}


def secure(processes):
    """From now on, Flower's processes here use TLS, with the same kind of keys as a coordinator."""
    key, certificate = OwnAuthority.kept_in(processes.folder, []).renewal()
    (processes.folder / "server.key").write_bytes(key)
    (processes.folder / "server.pem").write_bytes(certificate)


def start(processes, name, *arguments):
    env = os.environ | _SETTINGS | {"FLWR_HOME": str(processes.folder / "flower")}
    if (processes.folder / "server.pem").exists():
        env["CERTIFICATES"] = str(processes.folder)
    python = python_with("flower", _REQUIREMENT)
    return processes.start(*module(f"peer.{name}", python), *arguments, env=env)


def server(processes, devices, rounds, threads):
    """Returns the process and its port, once it listens."""
    port = free_port()
    process = start(processes, "flower_server", port, devices, rounds, threads)
    if not process.stdout.readline():
        raise RuntimeError("Flower's server did not start")
    return process, port
