"""The built-in data: made-up wearables that tell walking from resting, and made-up meters."""

import numpy as np

from fedmocha.data.table import Table, Text

_SENSORS = ("accel_x", "accel_y", "accel_z", "gyro_x", "gyro_y", "gyro_z", "pulse", "skin_temp")
_STATISTICS = ("mean", "spread", "peak", "trend")
_PLACES = ("wrist", "pocket", "ankle")
_CLASSES = ("resting", "walking")


def demo_fleet(devices: int = 24, seed: int = 0) -> dict[str, Table]:
    """What walking looks like depends on where a device is worn, and a little on who wears it.

    One model for all is therefore wrong, and a device has too few rows to learn its own alone.
    """
    generator = np.random.default_rng(seed)
    names = tuple(f"{sensor}_{statistic}" for sensor in _SENSORS for statistic in _STATISTICS)
    by_place = generator.normal(size=(len(_PLACES), len(names)))
    by_place += 0.6 * generator.normal(size=len(names))
    units, offsets = np.exp(generator.normal(size=len(names))), generator.normal(size=len(names))
    fleet = {}
    for number in range(devices):
        place = number % len(_PLACES)
        direction = by_place[place] + 0.2 * generator.normal(size=len(names))
        rows = generator.normal(size=(generator.integers(50, 130), len(names)))
        evidence = rows @ direction / np.linalg.norm(direction)
        walking = evidence + 0.1 * generator.normal(size=len(rows)) > 0
        numbers = np.round((rows + offsets) * units, 4)
        name = f"{_PLACES[place]}-{number // len(_PLACES) + 1}"
        fleet[name] = Table(numbers, names, Text(_CLASSES, walking.astype(np.intp)), source=name)
    return fleet


def meters_fleet(devices: int = 12, days: int = 42, seed: int = 0) -> dict[str, Table]:
    """Homes' electricity by the hour. Each has peaks of its own, gets up later at weekends, and
    heats when the shared weather is cold."""
    generator, hours = np.random.default_rng(seed), np.arange(24 * days)
    stamps = np.datetime_as_string(
        np.datetime64("2025-01-06T00:00") + hours * np.timedelta64(1, "h")
    )
    clock = Text(tuple(each.replace("T", " ") for each in stamps.tolist()), hours)

    def lasting(life: float) -> np.ndarray:
        """Noise of variance 1 that fades to a third in so many hours."""
        fading = np.exp(-np.arange(5 * life) / life)
        shocks = generator.normal(size=len(hours) + len(fading) - 1)
        return np.asarray(np.convolve(shocks, fading, "valid") / np.linalg.norm(fading))

    outdoor = 6 + 4 * lasting(60) - 3 * np.cos(2 * np.pi * (hours - 4) / 24)
    fleet = {}
    for number in range(1, devices + 1):
        morning = generator.normal(7, 0.7) + 2 * (hours // 24 % 7 >= 5)
        peaks = 0.6 * np.exp(-((hours % 24 - morning) ** 2) / 3)
        peaks += np.exp(-((hours % 24 - generator.normal(19, 1)) ** 2) / 8)
        use = 0.25 + peaks + generator.uniform(0, 0.05) * np.maximum(15 - outdoor, 0)
        use *= np.exp(generator.normal(0, 0.5) + 0.15 * lasting(6) + 0.15 * lasting(1))
        name, weather = f"home-{number:02}", outdoor.round(1)[:, None]
        fleet[name] = Table(weather, ("outdoor",), use.round(3), {"time": clock}, name, label="kwh")
    return fleet
