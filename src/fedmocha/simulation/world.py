"""The links and devices that a simulated fleet runs on."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self


@dataclass(frozen=True)
class Link:
    down: float
    """Bits a second."""
    up: float
    round_trip: float
    """Seconds."""


NETWORKS = {
    "wifi": Link(30e6, 15e6, 0.002),
    "lte": Link(12e6, 12e6, 0.07),
    "3g": Link(1.6e6, 0.768e6, 0.3),
}


@dataclass(frozen=True)
class Sleep:
    """Each device is connected for `awake` seconds in `every`, at a phase of its own."""

    awake: float
    every: float
    periods: int = 365
    """The run ends after so many at most."""


@dataclass(frozen=True)
class World:
    """Whatever is random in it follows from the job's seed. Devices are named as in the fleet."""

    link: Link = NETWORKS["wifi"]
    links: Mapping[str, Link] = field(default_factory=dict)
    """For devices that are not on `link`."""
    speed: float = 1e9
    """Floating-point operations a second: about one core of a phone."""
    slowdown: Mapping[str, float] = field(default_factory=dict)
    """How many times slower than that a device is."""
    variability: float = 0.0
    """In each round a device loses a uniformly random share of its speed, up to this."""
    drop: float | Callable[[str, int], float] = 0.0
    """The chance that a result is lost: one for all, or by device and round."""
    late: Mapping[str, int] = field(default_factory=dict)
    """Rounds for which a device's results are held up."""
    patient: bool = False
    """Unless the job sets a deadline, every round waits for every device to finish."""
    true_theta: bool = False
    """Devices report their true θ in place of its bound, which takes solving each subproblem."""
    time_limit: float = math.inf
    """Simulated seconds after which the run is cut off."""
    sleep: Sleep | None = None

    @classmethod
    def instant(cls) -> Self:
        """For training on one machine, where only the result matters."""
        return cls(Link(math.inf, math.inf, 0.0), speed=1e12, patient=True)
