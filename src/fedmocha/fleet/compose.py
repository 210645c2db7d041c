"""The checkout's docker-compose.yml."""

from collections.abc import Mapping
from typing import Any

import yaml

from fedmocha.fleet import plan
from fedmocha.fleet.plan import Service
from fedmocha.fleet.profiles import assign, read_profiles

_HEADING = """\
# A coordinator and eight throttled devices that train on built-in data: see docs/containers.md.
# Written by `fedmocha fleet compose > docker-compose.yml`. To change it, edit deploy/profiles.toml
# or src/fedmocha/fleet/plan.py and run that again.
"""
_DEVICES = 8
_MIX = "laptop=2,phone=3,old-phone=1,wearable=2"
_JOB = ("--test-fraction=0.25",)


def compose_file() -> str:
    profiles = assign(_MIX, _DEVICES, read_profiles())
    described = plan.describe(
        plan.COMPOSE_FLEET,
        dict(zip(plan.service_names(profiles), profiles, strict=True)),
        _JOB,
        page_port=f"${{FEDMOCHA_PAGE_PORT:-{plan.PAGE_PORT}}}",
        shaping="${FEDMOCHA_SHAPING:-on}",
        built_in_rows=True,
    )
    services = {each.name: each for each in described}
    document = {
        "name": "fedmocha",
        "services": {name: _entry(each, services) for name, each in services.items()},
        "volumes": {name: {} for each in described for name in each.volumes},
    }
    return _HEADING + yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=90)


def _entry(service: Service, services: Mapping[str, Service]) -> dict[str, Any]:
    # The image is built once, by the first service, and never looked for in a registry.
    entry: dict[str, Any] = {"image": plan.IMAGE, "pull_policy": "never"}
    if service.after is None:
        entry["pull_policy"] = "build"
        entry["build"] = {
            "context": ".",
            "dockerfile": plan.DOCKERFILE,
            "args": {"BASE": f"${{FEDMOCHA_BASE_IMAGE:-{plan.BASE_IMAGE}}}"},
        }
    else:
        state = "healthy" if services[service.after].health else "completed_successfully"
        entry["depends_on"] = {service.after: {"condition": f"service_{state}"}}
    entry |= {
        "command": list(service.command),
        "environment": dict(service.environment),
        "volumes": [f"{name}:{path}" for name, path in service.volumes.items()],
        "ports": [f"127.0.0.1:{port}:{port}" for port in service.ports],
        **service.options,
    }
    if service.health:
        entry["restart"] = f"on-failure:{plan.RESTARTS}"
        entry["healthcheck"] = {
            "test": ["CMD", *service.health.command],
            "interval": f"{service.health.every}s",
            "start_period": f"{service.health.grace}s",
        }
    return {key: value for key, value in entry.items() if value}
