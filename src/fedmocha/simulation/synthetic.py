"""The built-in data: made-up wearables that tell walking from resting."""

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
