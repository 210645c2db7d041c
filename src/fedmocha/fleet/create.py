"""Making and starting a described fleet through the Docker SDK, as Compose would."""

import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

from docker import DockerClient
from docker.errors import NotFound
from docker.models.containers import Container
from docker.types import Healthcheck, Mount

from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.fleet import plan
from fedmocha.fleet.control import WORKERS, Fleet, check_alive, last_words
from fedmocha.fleet.plan import Service
from fedmocha.fleet.transfer import put_file

log = logging.getLogger(__name__)

_NANOSECONDS = 10**9


def start_fleet(
    fleet: Fleet,
    image: str,
    services: Sequence[Service],
    files: Mapping[str, Mapping[PurePosixPath, bytes]],
    *,
    await_devices: bool,
) -> None:
    """Return once every service is healthy or done. A failure leaves nothing behind.

    `files` are copied into the services that they are listed under, before any starts.
    """
    fleet.check_absent()
    client, prefix = fleet.client, f"fedmocha.{fleet.name}"
    labels = {plan.FLEET_LABEL: fleet.name}
    try:
        client.networks.create(prefix, labels=labels, check_duplicate=True)
        for volume in {name for service in services for name in service.volumes}:
            _create_volume(client, f"{prefix}.{volume}", labels)
        containers = {each.name: _create(client, prefix, image, each) for each in services}
        for name, contents in files.items():
            for path, content in contents.items():
                put_file(containers[name], path, content)
        for after in dict.fromkeys(service.after for service in services):
            batch = [service for service in services if service.after == after]
            log.info("starting %s", batch[0].name if len(batch) == 1 else f"{len(batch)} devices")
            with ThreadPoolExecutor(WORKERS) as pool:
                list(pool.map(Container.start, (containers[each.name] for each in batch)))
            for service in batch:
                if service.profile and not await_devices:
                    continue
                while not _ready(containers[service.name], service.name):
                    # A coordinator that refuses the job would leave the devices waiting for it.
                    containers[plan.COORDINATOR].reload()
                    check_alive(containers[plan.COORDINATOR])
                    time.sleep(0.25)
    except BaseException:
        fleet.remove()
        raise


def _create_volume(client: DockerClient, name: str, labels: dict[str, str]) -> None:
    # The engine would hand back someone else's volume of that name, without complaint.
    try:
        client.volumes.get(name)
    except NotFound:
        client.volumes.create(name, labels=labels)
    else:
        raise InputError(f"a volume called {name} exists already: give the fleet another --name")


def _create(client: DockerClient, prefix: str, image: str, service: Service) -> Container:
    options = service.options
    if service.health:
        options["restart_policy"] = {"Name": "on-failure", "MaximumRetryCount": plan.RESTARTS}
        options["healthcheck"] = Healthcheck(
            test=["CMD", *service.health.command],
            interval=service.health.every * _NANOSECONDS,
            start_period=service.health.grace * _NANOSECONDS,
        )
    return client.containers.create(
        image,
        list(service.command),
        name=f"{prefix}.{service.name}",
        environment=dict(service.environment),
        mounts=[Mount(path, f"{prefix}.{name}") for name, path in service.volumes.items()],
        ports={f"{port}/tcp": ("127.0.0.1", int(port)) for port in service.ports},
        network=prefix,
        networking_config={prefix: client.api.create_endpoint_config(aliases=[service.name])},
        **options,
    )


def _ready(container: Container, service: str) -> bool:
    container.reload()
    if container.status == "exited" and container.attrs["State"]["ExitCode"] == 0:
        return True
    check_alive(container)
    if container.health == "unhealthy":
        raise FedmochaError(f"{service} did not get going: {last_words(container)}")
    return bool(container.health == "healthy")
