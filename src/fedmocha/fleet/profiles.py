"""Kinds of device, and which device of a fleet is which kind."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from fedmocha.core.errors import InputError
from fedmocha.core.job import Option
from fedmocha.fleet.link import Shaping

BUILT_IN = Path(__file__).with_name("profiles.toml")
MAX_CONTAINERS = 1_000  # A Linux bridge has 1,023 ports.
_VERSION = 1
_RULES = {
    # The kernel's least quota is a millisecond of each 20 ms period.
    "cpu": Option(float, "", least=0.05, most=1024),
    "memory_mb": Option(int, "", least=64, most=2**24),
    "down_kbit": Option(float, "", least=1, most=1e7),
    "up_kbit": Option(float, "", least=1, most=1e7),
    "round_trip_ms": Option(float, "", least=0, most=60_000),
    "loss": Option(float, "", least=0, below=1),
    "mtu": Option(int, "", least=576, most=1500),
}
_REQUIRED = ["cpu", "memory_mb", *(key.name for key in fields(Shaping) if key.default is MISSING)]


@dataclass(frozen=True)
class Profile:
    name: str
    cpu: float
    memory_mb: int
    link: Shaping


def check_name(name: str, of: str) -> None:
    """Refuse what cannot be part of a container's name."""
    if not re.fullmatch(r"[a-z][a-z0-9-]{0,23}", name):
        raise InputError(
            f"a {of}'s name is a small letter and up to 23 more, digits or dashes, not {name!r}"
        )


def read_profiles(path: Path = BUILT_IN) -> dict[str, Profile]:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if tables.pop("version", None) != _VERSION:
            raise InputError(f"the first line must be `version = {_VERSION}`")
        if not tables:
            raise InputError("it has no profile")
        return {name: _profile(name, values) for name, values in tables.items()}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def _profile(name: str, values: Any) -> Profile:
    check_name(name, "profile")
    if not isinstance(values, dict):
        raise InputError(f"{name} must be a table, headed [{name}]")
    for key, value in values.items():
        if key not in _RULES:
            raise InputError(f"[{name}] has the unknown key {key}; known: {', '.join(_RULES)}")
        _RULES[key].check(f"{name}.{key}", value)
    if missing := [key for key in _REQUIRED if key not in values]:
        raise InputError(f"[{name}] lacks {', '.join(missing)}")
    return Profile(name, values.pop("cpu"), values.pop("memory_mb"), Shaping(**values))


def assign(mix: str | None, devices: int, profiles: Mapping[str, Profile]) -> list[Profile]:
    """A profile for each device, from counts such as `phone=20,wearable=10`.

    The profiles without a count (all of them, with no mix) take turns at the devices left over.
    """
    if devices > MAX_CONTAINERS:
        raise InputError(
            f"{devices} devices are past the limit of {MAX_CONTAINERS} containers: "
            "use `fedmocha run` or `fedmocha simulate`"
        )
    counted: list[tuple[Profile, int]] = []
    rest: list[Profile] = []
    for part in profiles if mix is None else mix.split(","):
        name, equals, count = (word.strip() for word in part.partition("="))
        if name not in profiles:
            raise InputError(f"there is no profile {name!r}; known: {', '.join(profiles)}")
        if not equals:
            rest.append(profiles[name])
        elif re.fullmatch(r"[0-9]{1,9}", count):
            counted.append((profiles[name], int(count)))
        else:
            raise InputError(f"the count for {name} must be a whole number, not {count!r}")
    total = sum(number for _, number in counted)
    if total > devices or (total < devices and not rest):
        raise InputError(f"the profiles add up to {total} devices, and the data has {devices}")
    chosen = [profile for profile, number in counted for _ in range(number)]
    return chosen + [rest[turn % len(rest)] for turn in range(devices - total)]
