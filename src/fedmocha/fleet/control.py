"""A fleet that exists on an engine, found by its labels alone."""

import json
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from docker import DockerClient
from docker.models.containers import Container

from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.fleet import layout, link, plan
from fedmocha.fleet.transfer import get_file

WORKERS = 4
"""Requests to the engine at once."""

_COMPOSE_LABEL = "com.docker.compose.project"


@dataclass(frozen=True)
class ContainerStatus:
    """One line of `fleet ps`."""

    service: str
    device: str | None
    profile: str | None
    """Its name, and any limit that is not in force, as in `phone (no memory limit)`."""
    state: str
    health: str | None
    shaping: str | None


@dataclass(frozen=True)
class Fleet:
    client: DockerClient
    name: str

    @property
    def _filters(self) -> dict[str, str]:
        return {"label": f"{plan.FLEET_LABEL}={self.name}"}

    def _containers(self) -> list[Container]:
        return list(self.client.containers.list(True, filters=self._filters, ignore_removed=True))

    def containers(self) -> list[Container]:
        """The coordinator first, and the devices by profile and number."""
        if found := self._containers():
            return sorted(found, key=_place)
        others = self.client.containers.list(True, filters={"label": plan.FLEET_LABEL})
        names = ", ".join(sorted({each.labels[plan.FLEET_LABEL] for each in others}))
        advice = f"--name may be {names}" if names else "`fedmocha fleet up DATA` starts one"
        raise InputError(f"there is no fleet called {self.name}: {advice}")

    def find(self, name: str) -> Container:
        """The container with this device name or, failing that, this service name."""
        containers = self.containers()
        for label in (plan.DEVICE_LABEL, plan.SERVICE_LABEL):
            for container in containers:
                if container.labels.get(label) == name:
                    return container
        raise InputError(f"the fleet has no device {name!r}: `fedmocha fleet ps` lists them")

    def coordinator(self) -> Container:
        first = self.containers()[0]
        if first.labels[plan.SERVICE_LABEL] != plan.COORDINATOR:
            raise FedmochaError("the coordinator's container is gone: run `fedmocha fleet down`")
        return first

    def members(self) -> list[ContainerStatus]:
        with ThreadPoolExecutor(WORKERS) as pool:
            return list(pool.map(_member, (c for c in self.containers() if not _runs_once(c))))

    def missing_limits(self) -> list[str]:
        """The kinds of limit that some device's profile has, and its container does not."""
        return sorted({kind for each in self.containers() for kind in _missing_limits(each)})

    def page_link(self) -> str:
        links = re.findall(r"Live page: (\S+)", self.coordinator().logs(stderr=False).decode())
        if not links:
            raise FedmochaError("the coordinator serves no page: see `fedmocha fleet logs`")
        return str(links[-1])

    def wait(self, seconds: float) -> dict[str, Any] | None:
        """The result once training has finished, or None if the time runs out first."""
        coordinator, end = self.coordinator(), time.monotonic() + seconds
        while True:
            result = json.loads(get_file(coordinator, layout.RESULT) or "{}")
            if result.get("phase") == "finished":
                return dict(result)
            if time.monotonic() >= end:
                return None
            coordinator.reload()
            if coordinator.status == "exited":
                raise FedmochaError(f"the coordinator has ended: {last_words(coordinator)}")
            time.sleep(1)

    def check_absent(self) -> None:
        if self.name == plan.COMPOSE_FLEET:
            raise InputError(f"the name {self.name} is kept for `docker compose up`")
        if self._containers() or any(self._belongings()):
            raise InputError(
                f"a fleet called {self.name} exists: remove it with `fedmocha fleet down`, "
                "or give another --name"
            )

    def _belongings(self) -> list[Any]:
        kinds = (self.client.volumes, self.client.networks)
        return [each for kind in kinds for each in kind.list(filters=self._filters)]

    def remove(self) -> int:
        """Remove its containers, volumes and network, and say how many there were."""
        containers = self._containers()
        if any(_COMPOSE_LABEL in each.labels for each in containers):
            raise InputError("Docker Compose made this fleet: remove it with `docker compose down`")
        with ThreadPoolExecutor(WORKERS) as pool:
            list(pool.map(lambda container: container.remove(force=True), containers))
        belongings = self._belongings()
        for each in belongings:
            each.remove()
        return len(containers) + len(belongings)


def _runs_once(container: Container) -> bool:
    return bool(container.labels[plan.SERVICE_LABEL] == plan.SETUP)


def _place(container: Container) -> tuple[bool, str, int, str]:
    service = container.labels[plan.SERVICE_LABEL]
    profile = container.labels.get(plan.PROFILE_LABEL, "")
    return service != plan.COORDINATOR, profile, len(service), service


def _missing_limits(container: Container) -> list[str]:
    """Docker accepts a limit that the host cannot enforce, and leaves it out of the container."""
    if plan.PROFILE_LABEL not in container.labels:
        return []
    kept = container.attrs["HostConfig"]
    missing = ["CPU"] if kept["CpuQuota"] <= 0 else []
    if kept["Memory"] <= 0:
        return [*missing, "memory"]
    return [*missing, "swap"] if kept["MemorySwap"] < 0 else missing


def _profile_in_force(container: Container) -> str | None:
    name: str | None = container.labels.get(plan.PROFILE_LABEL)
    missing = " or ".join(_missing_limits(container))
    return f"{name} (no {missing} limit)" if missing else name


def _member(container: Container) -> ContainerStatus:
    labels, state, running = container.labels, container.status, container.status == "running"
    shaping = get_file(container, layout.SHAPING)
    if running and shaping not in (None, b"off") and link.is_cut(execute(container, link.SHOW)):
        state = "partitioned"
    return ContainerStatus(
        labels[plan.SERVICE_LABEL],
        labels.get(plan.DEVICE_LABEL),
        _profile_in_force(container),
        state,
        container.health if running else None,
        shaping.decode() if shaping else None,
    )


def set_cut(container: Container, cut: bool) -> None:
    if get_file(container, layout.SHAPING) in (None, b"off"):
        raise InputError(f"{container.labels[plan.SERVICE_LABEL]} has no shaped link to act on")
    execute(container, link.CUT if cut else link.MEND)


def execute(container: Container, command: Sequence[str]) -> str:
    """The command's standard output."""
    service = container.labels[plan.SERVICE_LABEL]
    if container.status != "running":
        raise FedmochaError(f"{service} is not running, but {container.status}")
    status, (output, errors) = container.exec_run(list(command), demux=True)
    if status != 0:
        raise FedmochaError(f"in {service}: {_last_line(errors or output or b'')}")
    return str((output or b"").decode())


def check_alive(container: Container) -> None:
    """Raise with the container's own complaint if it has ever ended."""
    if container.status in ("exited", "restarting") or container.attrs["RestartCount"]:
        why = "out of memory" if container.attrs["State"]["OOMKilled"] else last_words(container)
        name = container.labels.get(plan.DEVICE_LABEL, container.labels[plan.SERVICE_LABEL])
        raise FedmochaError(f"{name} ended: {why}")


def last_words(container: Container) -> str:
    """Its last complaint or, with none, whatever it said last."""
    lines = container.logs(tail=50).splitlines()
    complaints = [line for line in lines if line.startswith(b"fedmocha: ")]
    return _last_line(b"\n".join(complaints or lines))


def _last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("fedmocha: ")
