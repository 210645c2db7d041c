"""The one description of a fleet. `compose` writes it as YAML and `create` runs it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from fedmocha.fleet import layout
from fedmocha.fleet.profiles import Profile

IMAGE = "fedmocha:local"
BASE_IMAGE = "python:3.12-slim"
DOCKERFILE = "deploy/Dockerfile"
PAGE_PORT = 7448
COORDINATOR = "coordinator"
SETUP = "setup"
COMPOSE_FLEET = "compose"

FLEET_LABEL = "fedmocha.fleet"
SERVICE_LABEL = "fedmocha.service"
DEVICE_LABEL = "fedmocha.device"
PROFILE_LABEL = "fedmocha.profile"

# Bounded, so that a refused agent gives up. A crash is rare enough to stay under it.
RESTARTS = 10
# Docker's usual 100 ms would let a short solve run at full speed.
CPU_PERIOD_US = 20_000

_PORT = 7447


@dataclass(frozen=True)
class Health:
    command: tuple[str, ...]
    every: int
    """Seconds between checks."""
    grace: int = 180
    """Seconds in which to start, on a crowded host."""


@dataclass(frozen=True)
class Service:
    name: str
    command: tuple[str, ...]
    volumes: Mapping[str, str]
    """Each volume's name, and where it is mounted."""
    labels: Mapping[str, str]
    health: Health | None = None
    """None for a service that runs once."""
    after: str | None = None
    """A service that must first be healthy or, if it runs once, done."""
    ports: tuple[str, ...] = ()
    """Published on the host's 127.0.0.1 under the same number."""
    environment: Mapping[str, str] = field(default_factory=dict)
    profile: Profile | None = None

    @property
    def options(self) -> dict[str, Any]:
        """Its labels, privileges and limits, by the names that Compose and the SDK share."""
        options = {
            "labels": dict(self.labels),
            "security_opt": ["no-new-privileges"],
            "cap_drop": ["ALL"],
        }
        if self.profile is None:
            return options
        return options | {
            # An agent's container starts as root to shape its link, and keeps none of these.
            "cap_add": ["NET_ADMIN", "SETUID", "SETGID"],
            "user": "root",
            "devices": ["/dev/net/tun"],
            "cpu_period": CPU_PERIOD_US,
            "cpu_quota": round(self.profile.cpu * CPU_PERIOD_US),
            "mem_limit": f"{self.profile.memory_mb}m",
            "memswap_limit": f"{self.profile.memory_mb}m",
        }


def service_names(profiles: Sequence[Profile]) -> list[str]:
    """`phone-1`, `phone-2` and so on. A device's own name may be unfit for a container."""
    seen: Counter[str] = Counter()
    names = []
    for profile in profiles:
        seen[profile.name] += 1
        names.append(f"{profile.name}-{seen[profile.name]}")
    return names


def describe(
    fleet: str,
    devices: Mapping[str, Profile],
    job: Sequence[str],
    *,
    page_port: str,
    shaping: str,
    built_in_rows: bool,
) -> list[Service]:
    """The services in starting order. `job` is the coordinator's further arguments."""

    def labels(service: str) -> dict[str, str]:
        return {FLEET_LABEL: fleet, SERVICE_LABEL: service}

    names = service_names(list(devices.values()))
    agents = [
        Service(
            service,
            _agent_command(device, profile),
            {service: str(layout.DEVICE)},
            {**labels(service), DEVICE_LABEL: device, PROFILE_LABEL: profile.name},
            # Starting Python for each check would take much of a wearable's quota.
            Health(("sh", "-c", f"ss -Htn state established dport = :{_PORT} | grep -q ."), 10),
            after=SETUP,
            # Docker hands the user's proxy to every container, and it cannot reach this network.
            environment={"FEDMOCHA_SHAPING": shaping, "no_grpc_proxy": COORDINATOR},
            profile=profile,
        )
        for service, (device, profile) in zip(names, devices.items(), strict=True)
    ]
    coordinator = Service(
        COORDINATOR,
        (
            *("fedmocha", "coordinator", f"--devices={len(devices)}"),
            *(f"--listen=0.0.0.0:{_PORT}", f"--advertise={COORDINATOR}:{_PORT}"),
            *(f"--page=0.0.0.0:{page_port}", *job),
        ),
        {COORDINATOR: str(layout.STATE)},
        labels(COORDINATOR),
        Health(("fedmocha", "status", "--json", "--limit=0"), 5),
        ports=(page_port,),
    )
    setup = Service(
        SETUP,
        (
            *("python", "-m", "fedmocha.fleet.provision"),
            *(["--demo"] if built_in_rows else []),
            *(f"{each.name}={each.labels[DEVICE_LABEL]}" for each in agents),
        ),
        {**coordinator.volumes, **{each.name: str(layout.DEVICES / each.name) for each in agents}},
        labels(SETUP),
        after=COORDINATOR,
    )
    return [coordinator, setup, *agents]


def _agent_command(device: str, profile: Profile) -> tuple[str, ...]:
    link = ",".join(f"{key}={value}" for key, value in asdict(profile.link).items())
    return (
        *("python", "-m", "fedmocha.fleet.launch", f"--link={link}"),
        *("fedmocha", "agent", str(layout.DEVICE / layout.ROWS), f"--name={device}"),
        f"--join-file={layout.DEVICE / layout.INVITE}",
        f"--state={layout.DEVICE / layout.AGENT_STATE}",
        # Whoever runs a fleet of containers holds all of its rows anyway.
        "--min-rows=0",
    )
